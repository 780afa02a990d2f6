//! Approvals and questions from anywhere in a tree, as `session/request_permission` in its root's session.

use std::sync::Arc;

use agent_client_protocol::v1::schema::{
    PermissionOption, PermissionOptionKind as Kind, RequestPermissionOutcome as Outcome, RequestPermissionRequest,
    SessionUpdate, ToolCallContent, ToolCallStatus, ToolCallUpdate, ToolCallUpdateFields,
};
use troupe_messages::frontend::Respondent;
use troupe_messages::policy::{Answer, ApprovalRequest, QuestionRequest, Verdict};
use troupe_messages::tools::Call;

use super::feed::Feed;
use super::updates::View;

const ALLOW: &str = "allow-once";

impl Respondent for Feed {
    async fn approval(&self, request: Arc<ApprovalRequest>) -> Option<Verdict> {
        approval(self, &request).await
    }

    async fn questions(&self, request: Arc<QuestionRequest>) -> Option<Vec<Answer>> {
        answers(self, &request).await
    }
}

async fn approval(feed: &Feed, ApprovalRequest { call, reason, .. }: &ApprovalRequest) -> Option<Verdict> {
    let options = vec![
        PermissionOption::new(ALLOW, "Allow once", Kind::AllowOnce),
        PermissionOption::new("reject-once", "Reject", Kind::RejectOnce),
    ];
    // The title has room for only the start of a command.
    let command = call.arguments["command"].as_str().map(|command| command.lines().map(|line| format!("    {line}\n")));
    let command = command.map(|lines| lines.collect::<String>().into());
    let content = [Some(reason.clone().into()), command, View::of(&call.agent).proposal(&call.arguments)];
    Some(match ask(feed, call, content.into_iter().flatten().collect(), options).await? {
        Outcome::Selected(chosen) if &*chosen.option_id.0 == ALLOW => Verdict::AllowedOnce,
        Outcome::Cancelled => Verdict::Cancelled,
        _ => Verdict::Rejected,
    })
}

/// A permission request can offer choices, such as a plan's, but takes no text.
async fn answers(feed: &Feed, QuestionRequest { call, questions, .. }: &QuestionRequest) -> Option<Vec<Answer>> {
    if questions.iter().any(|question| question.options.is_empty()) {
        return None;
    }
    let mut answers = Vec::new();
    for question in questions {
        let options = question.options.iter().enumerate().map(|(index, choice)| {
            PermissionOption::new(
                index.to_string(),
                &choice.label,
                if index == 0 { Kind::AllowOnce } else { Kind::RejectOnce },
            )
        });
        let Outcome::Selected(chosen) =
            ask(feed, call, vec![question.question.clone().into()], options.collect()).await?
        else {
            return None;
        };
        let choice = question.options.get(chosen.option_id.0.parse::<usize>().ok()?)?;
        answers.push(Answer::new(&question.id, vec![choice.label.clone()]));
    }
    Some(answers)
}

/// Gives nothing, which denies, if the client fails to answer. Dropping the future withdraws the request.
async fn ask(
    feed: &Feed,
    call: &Call,
    content: Vec<ToolCallContent>,
    options: Vec<PermissionOption>,
) -> Option<Outcome> {
    let view = Some(View::of(&call.agent)).filter(|view| feed.follows(&view.root))?;
    let shown =
        view.call(&call.id, call.name(), (*call.arguments).clone()).status(ToolCallStatus::Pending).content(content);
    // The client must hear of the call before it is asked about it.
    call.agent.session().sync().await.ok()?;
    feed.ctx.drain().await;
    let id = shown.tool_call_id.clone();
    let request = RequestPermissionRequest::new(view.root.to_string(), shown.into(), options);
    let response = feed.client.send_request(request).block_task().await;
    let running = ToolCallUpdate::new(id, ToolCallUpdateFields::new().status(ToolCallStatus::InProgress));
    feed.send(&view.root, SessionUpdate::ToolCallUpdate(running));
    response
        .inspect_err(|error| tracing::warn!("the client's answer counts as none: {error}"))
        .ok()
        .map(|response| response.outcome)
}
