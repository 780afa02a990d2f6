//! Telling a parent that a child has ended. The notice's id comes from that end, so it arrives once.

use troupe_kernel::Fault;
use troupe_messages::agent::{Agent, Delivery};
use troupe_messages::content::{Message, Source, text_of};
use troupe_messages::ids::MessageId;
use troupe_messages::records::{Cause, Ending};

use super::child::Child;
use super::records::Settled;
use crate::text::cut;

/// The most of a child's words, or of its value, that goes into a report.
const MAX_REPORT_CHARS: usize = 50_000;

pub(super) fn id(end: &Settled) -> MessageId {
    troupe_messages::subagent::notice_id(&end.child_id, end.through)
}

pub(super) fn is_owed(parent: &Agent, end: &Settled) -> bool {
    end.notify && !parent.session().state().seen.contains(&id(end))
}

/// Sends the notice of `end` if it is owed. Either way the parent's log is on disk afterwards.
pub(super) async fn deliver(parent: &Agent, child: &Child, end: Option<&Settled>, wakes: bool) -> Result<(), Fault> {
    let Some(end) = end.filter(|end| is_owed(parent, end)) else { return Ok(parent.session().sync().await.map(drop)?) };
    // Neither a parent that was cancelled nor one that has nothing left to spend may start a turn.
    let cancelled = end.outcome.ending == Ending::Aborted { reason: Cause::parent() };
    let spent = {
        let session = parent.session();
        let state = session.state();
        end.lacked_shared_budget() && state.open.is_none() && matches!(state.ending, Some(Ending::Budget { .. }))
    };
    let delivery = if wakes && !cancelled && !spent { Delivery::Steer } else { Delivery::Inject };
    let source = Source::new("subagent-settled")
        .with("form", "notice")
        .with("summary", headline(child, end))
        .with("senderSessionId", child.id.as_str());
    match parent.send(delivery, Message::notice(source, report(child, end)).with_id(id(end))).await {
        // The parent is unloading, and the notice stays owed in its log.
        Err(troupe_messages::agent::AgentError::Closed(_)) => std::future::pending().await,
        sent => Ok(sent.map(drop)?),
    }
}

/// What became of a child, as the rest of a sentence about it.
pub(super) fn fate(ending: &Ending) -> String {
    match ending {
        Ending::Completed => "finished".into(),
        Ending::MaxTokens => "failed: its reply was cut off at the model's output limit".into(),
        Ending::Aborted { reason } if reason.kind == "timeout" => "was stopped: it ran past its timeout".into(),
        Ending::Aborted { reason } => format!("was stopped by its {}", reason.kind),
        Ending::Budget { error } => format!("ran out of budget: {}", error.message),
        other => format!("failed: {other}"),
    }
}

fn headline(child: &Child, end: &Settled) -> String {
    format!("Subagent {} ({}) {}.", child.id, child.label, fate(&end.outcome.ending).trim_end_matches('.'))
}

pub(super) fn report(child: &Child, end: &Settled) -> String {
    let (outcome, mut parts) = (&end.outcome, vec![headline(child, end)]);
    let (words, completed) = (text_of(&outcome.content), outcome.ending == Ending::Completed);
    if !words.is_empty() {
        let title = if completed { "Its last message" } else { "Its last message, which may be unfinished work" };
        parts.push(format!("{title}:\n{}", cut(&words, MAX_REPORT_CHARS)));
    }
    match &outcome.structured {
        Some(value) => parts.push(format!("Its result:\n{}", cut(&value.to_string(), MAX_REPORT_CHARS))),
        None if child.terms.schema.is_some() => parts.push("It gave no result that fits its schema.".into()),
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
