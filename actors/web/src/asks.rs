//! The one queue of approvals and questions. It belongs to the server, so it outlives any connection.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};
use troupe_messages::frontend::Respondent;
use troupe_messages::ids::{MessageId, SessionId};
use troupe_messages::log::now;
use troupe_messages::policy::{Answer, ApprovalRequest, QuestionRequest, Verdict};
use troupe_messages::tools::Call;

use crate::error::{Problem, Result};
use crate::view::{self, Markdown};

#[derive(Default)]
pub(crate) struct Asks(watch::Sender<Vec<Arc<Ask>>>);

pub(crate) struct Ask {
    id: String,
    asked_at: u64,
    request: Request,
    reply: Mutex<Option<oneshot::Sender<Response>>>,
}

enum Request {
    Approval(Arc<ApprovalRequest>),
    Questions(Arc<QuestionRequest>),
}

/// What a person says: an outcome to an approval, or answers to questions.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Response {
    outcome: Option<Verdict>,
    answers: Option<Vec<Answer>>,
}

/// Takes an ask out of the queue, whether it was answered or withdrawn.
struct Queued<'a>(&'a Asks, String);

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|queue| queue.retain(|ask| ask.id != self.1));
    }
}

impl Respondent for Asks {
    async fn approval(&self, request: Arc<ApprovalRequest>) -> Option<Verdict> {
        self.ask(request.id.clone(), Request::Approval(request)).await?.outcome
    }

    async fn questions(&self, request: Arc<QuestionRequest>) -> Option<Vec<Answer>> {
        self.ask(MessageId::random().to_string(), Request::Questions(request)).await?.answers
    }
}

impl Asks {
    async fn ask(&self, id: String, request: Request) -> Option<Response> {
        let (reply, response) = oneshot::channel();
        let _queued = Queued(self, id.clone());
        let ask = Ask { id, asked_at: now(), request, reply: Mutex::new(Some(reply)) };
        self.0.send_modify(|queue| queue.push(Arc::new(ask)));
        response.await.ok()
    }

    /// Oldest first.
    pub(crate) fn pending(&self) -> Vec<Arc<Ask>> {
        self.0.borrow().clone()
    }

    pub(crate) fn watch(&self) -> watch::Receiver<Vec<Arc<Ask>>> {
        self.0.subscribe()
    }

    pub(crate) fn answer(&self, id: &str, response: Response) -> Result<()> {
        let gone = || Problem::not_found("that has been answered or withdrawn");
        let ask = self.0.borrow().iter().find(|ask| ask.id == id).cloned().ok_or_else(gone)?;
        ask.request.check(&response)?;
        let reply = ask.reply.lock().take().ok_or_else(gone)?;
        drop(Queued(self, ask.id.clone()));
        reply.send(response).map_err(|_| gone())
    }
}

impl Request {
    fn call(&self) -> &Call {
        match self {
            Self::Approval(request) => &request.call,
            Self::Questions(request) => &request.call,
        }
    }

    fn check(&self, response: &Response) -> Result<()> {
        match (self, response.outcome, &response.answers) {
            (Self::Approval(_), Some(Verdict::AllowedOnce | Verdict::Rejected), None) => Ok(()),
            (Self::Approval(_), ..) => Err(Problem::invalid("give an `outcome`: `allowed-once` or `rejected`")),
            (Self::Questions(request), None, Some(answers)) => {
                let is_asked = |answer: &Answer| request.questions.iter().any(|question| question.id == answer.id);
                let stray = answers.iter().find(|answer| !is_asked(answer));
                stray.map_or(Ok(()), |stray| Err(Problem::invalid(format!("no question has the id {:?}", stray.id))))
            }
            (Self::Questions(_), ..) => Err(Problem::invalid("give `answers`: a list of {id, selected, custom}")),
        }
    }
}

impl Ask {
    pub(crate) fn agent(&self) -> &SessionId {
        self.request.call().agent.id()
    }

    pub(crate) fn root(&self) -> &SessionId {
        self.request.call().agent.root().id()
    }

    /// Its form in the API. It renders Markdown, so it may be slow.
    pub(crate) fn describe(&self, markdown: &Markdown) -> Value {
        let call = self.request.call();
        let title = call.agent.root().session().state().latest::<troupe_messages::store::Title>();
        let mut ask = json!({
            "id": self.id,
            "askedAt": self.asked_at,
            "sessionId": self.root(),
            "sessionTitle": title.map(|title| title.title),
            "agentId": self.agent(),
            "agentLabel": call.agent.options().label,
            "cwd": call.agent.cwd().to_string_lossy(),
            "callId": call.id,
            "toolName": call.name(),
        });
        match &self.request {
            Request::Approval(request) => {
                ask["kind"] = "approval".into();
                ask["reason"] = json!(request.reason);
                ask["arguments"] = json!(call.arguments);
                // A child's reason starts with its name, which has a field of its own here.
                let name = format!("subagent {}: ", ask["agentLabel"]);
                let reason = request.reason.strip_prefix(&name).unwrap_or(&request.reason);
                ask["html"] = view::proposal(call.name(), &call.arguments, reason).into_string().into();
            }
            Request::Questions(request) => {
                ask["kind"] = "questions".into();
                ask["questions"] = json!(request.questions);
                for (index, question) in request.questions.iter().enumerate() {
                    let shown = &mut ask["questions"][index];
                    shown["html"] = markdown.render(&question.question).into_string().into();
                    // The tool's spelling is dsh's, and the API's is camel case.
                    if let Some(several) = shown.as_object_mut().and_then(|shown| shown.shift_remove("multi_select")) {
                        shown["multiSelect"] = several;
                    }
                }
            }
        }
        ask
    }
}
