//! Telling a parent that a child has ended. The notice's id comes from that end, so it arrives once.

use troupe_messages::agent::{Agent, AgentError, Delivery};
use troupe_messages::content::{Message, Source, text_of};
use troupe_messages::ids::MessageId;
use troupe_messages::records::{Cause, Ending};
use troupe_messages::subagent::{ChildSettled, notice_id};

use super::child::{Child, lacked_shared_budget};
use crate::text::cut;

/// The most of a child's words, or of its value, that goes into a report.
const MAX_REPORT_CHARS: usize = 50_000;

pub(super) fn id(end: &ChildSettled) -> MessageId {
    notice_id(&end.child_id, end.through)
}

pub(super) fn is_due(parent: &Agent, end: &ChildSettled) -> bool {
    end.notify && !parent.session().state().seen.contains(&id(end))
}

/// Sends the notice of the child's last end if it is due. Either way the parent's log is on disk afterwards.
pub(super) async fn deliver(parent: &Agent, child: &Child, may_wake: bool) -> Result<(), AgentError> {
    let Some(end) = child.last.as_deref().filter(|end| is_due(parent, end)) else {
        parent.session().sync().await?;
        return Ok(());
    };
    // Neither a parent that was cancelled nor one that has nothing left to spend may start a turn.
    let cancelled = end.outcome.ending == Ending::Aborted { reason: Cause::parent() };
    let spent = {
        let session = parent.session();
        let state = session.state();
        lacked_shared_budget(end) && state.open.is_none() && matches!(state.ending, Some(Ending::Budget { .. }))
    };
    let delivery = if may_wake && !cancelled && !spent { Delivery::Steer } else { Delivery::Inject };
    let source = Source::new("subagent-settled")
        .with("form", "notice")
        .with("summary", headline(child, end))
        .with("senderSessionId", child.id.as_str());
    match parent.send(delivery, Message::notice(source, report(child, end)).with_id(id(end))).await {
        // The parent is unloading, and the notice stays due in its log.
        Err(AgentError::Closed(_)) => std::future::pending().await,
        sent => sent.map(drop),
    }
}

/// What became of a child, as the rest of a sentence about it.
pub(super) fn describe_ending(ending: &Ending) -> String {
    match ending {
        Ending::Completed => "finished".into(),
        Ending::MaxTokens => "failed: its reply was cut off at the model's output limit".into(),
        Ending::Aborted { reason } if reason.kind == "timeout" => "was stopped: it ran past its timeout".into(),
        Ending::Aborted { reason } => format!("was stopped by its {}", reason.kind),
        Ending::Budget { error } => format!("ran out of budget: {}", error.message),
        other => format!("failed: {other}"),
    }
}

fn headline(child: &Child, end: &ChildSettled) -> String {
    format!("Subagent {} ({}) {}.", child.id, child.label, describe_ending(&end.outcome.ending).trim_end_matches('.'))
}

pub(super) fn report(child: &Child, end: &ChildSettled) -> String {
    let outcome = &end.outcome;
    let mut parts = vec![headline(child, end)];
    let words = text_of(&outcome.content);
    if !words.is_empty() {
        let completed = outcome.ending == Ending::Completed;
        let title = if completed { "Its last message" } else { "Its last message, which may be unfinished work" };
        parts.push(format!("{title}:\n{}", cut(&words, MAX_REPORT_CHARS)));
    }
    match &outcome.structured {
        Some(value) => parts.push(format!("Its result:\n{}", cut(&value.to_string(), MAX_REPORT_CHARS))),
        None if child.spec.schema.is_some() => parts.push("It gave no result that fits its schema.".into()),
        None => {}
    }
    match outcome.worktree.as_ref().map(|worktree| (worktree, &worktree.path)) {
        Some((worktree, Some(path))) => parts.push(format!(
            "Its changes are on the branch {}, checked out at {}:\n{}",
            worktree.branch,
            path.display(),
            worktree.diff
        )),
        Some((worktree, None)) if !worktree.diff.is_empty() => {
            parts.push(format!("Its changes are on the branch {}:\n{}", worktree.branch, worktree.diff));
        }
        Some((_, None)) => parts.push("It changed nothing in its worktree, which has been removed.".into()),
        None => {}
    }
    parts.join("\n\n")
}
