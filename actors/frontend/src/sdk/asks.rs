//! Approvals and questions, as requests to a client that has opted in.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use troupe_kernel::Ctx;
use troupe_messages::frontend::{Respondent, take_asks};
use troupe_messages::ids::MessageId;
use troupe_messages::policy::{Answer, ApprovalRequest, QuestionRequest, Verdict};
use troupe_messages::tools::Call;

use super::feed::Feed;

/// What a client says that it can answer.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default)]
pub(super) struct Capabilities {
    approvals: bool,
    questions: bool,
}

pub(super) struct Asks {
    feed: Arc<Feed>,
    capabilities: Mutex<Capabilities>,
    pending: Mutex<HashMap<String, oneshot::Sender<Value>>>,
}

#[derive(Deserialize)]
struct Decision {
    outcome: Verdict,
}

#[derive(Deserialize)]
struct Answers {
    answers: Vec<Answer>,
}

impl Asks {
    pub(super) fn start(ctx: &Ctx, feed: Arc<Feed>) -> Arc<Self> {
        let asks = Arc::new(Self { feed, capabilities: Mutex::default(), pending: Mutex::default() });
        take_asks(ctx, &asks);
        asks
    }

    pub(super) fn offer(&self, capabilities: Capabilities) {
        *self.capabilities.lock() = capabilities;
    }

    /// No more answers will come, so what is asked now or later goes unanswered.
    pub(super) fn hang_up(&self) {
        self.offer(Capabilities::default());
        self.pending.lock().clear();
    }

    /// Takes the client's response. One to a request that was withdrawn is dropped.
    pub(super) fn answered(&self, id: &Value, result: Option<Value>) {
        let waiting = id.as_str().and_then(|id| self.pending.lock().remove(id));
        if let (Some(waiting), Some(result)) = (waiting, result) {
            let _ = waiting.send(result);
        }
    }

    /// Gives nothing if the client has not opted in, or for an error or a malformed result, which therefore denies.
    async fn ask<T: DeserializeOwned>(
        &self,
        can: fn(&Capabilities) -> bool,
        method: &str,
        call: &Call,
        mut params: Value,
    ) -> Option<T> {
        params["sessionId"] = json!(call.agent.root().id());
        params["agentId"] = json!(call.agent.id());
        params["agentLabel"] = json!(call.agent.options().label);
        params["callId"] = json!(call.id);
        let (reply, result) = oneshot::channel();
        let pending = Pending { asks: self, id: MessageId::random().to_string() };
        // Under one lock, so that no request slips in after a hang-up.
        can(&self.capabilities.lock()).then(|| self.pending.lock().insert(pending.id.clone(), reply))?;
        self.feed.outbox.push_json(&json!({"jsonrpc": "2.0", "id": pending.id, "method": method, "params": params}));
        let parsed = serde_json::from_value(result.await.ok()?);
        parsed.inspect_err(|error| tracing::warn!("the client's answer to {method} counts as none: {error}")).ok()
    }
}

impl Respondent for Asks {
    async fn approval(&self, request: Arc<ApprovalRequest>) -> Option<Verdict> {
        let ApprovalRequest { id, call, reason, .. } = &*request;
        let params = json!({"approvalId": id, "toolName": call.name(), "arguments": call.arguments, "reason": reason});
        self.ask(|client| client.approvals, "approval/request", call, params).await.map(|Decision { outcome }| outcome)
    }

    async fn questions(&self, request: Arc<QuestionRequest>) -> Option<Vec<Answer>> {
        let params = json!({"questions": request.questions});
        self.ask(|client| client.questions, "question/request", &request.call, params)
            .await
            .map(|Answers { answers }| answers)
    }
}

/// Tells the client if its answer is no longer wanted.
struct Pending<'a> {
    asks: &'a Asks,
    id: String,
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if self.asks.pending.lock().remove(&self.id).is_some() {
            let withdrawn = json!({"jsonrpc": "2.0", "method": "request.withdrawn", "params": {"id": self.id}});
            self.asks.feed.outbox.push_json(&withdrawn);
        }
    }
}
