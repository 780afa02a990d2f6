//! The tools that act on children that exist: `send_message`, `interrupt_agent` and `wait_agents`.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, select_all};
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::agent::Agent;
use troupe_messages::content::{Message, Source};
use troupe_messages::ids::SessionId;
use troupe_messages::records::Cause;
use troupe_messages::subagent::Subagents;
use troupe_messages::tools::{Call, Effects, Tool, ToolError};

use super::child::{Child, Phase};
use super::records::{Queued, Work};
use super::{Delegation, Roster, listing, notice};

/// The tools `send_message`, `interrupt_agent` and `wait_agents`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ControlTools {}

#[derive(Deserialize, JsonSchema)]
struct Send {
    /// One of your subagents, or your parent.
    agent_id: String,
    message: String,
}

#[derive(Deserialize, JsonSchema)]
struct Interrupt {
    agent_id: String,
}

#[derive(Deserialize, JsonSchema)]
struct Wait {
    /// Default: all of your subagents that are queued or running.
    #[serde(default)]
    agent_ids: Vec<String>,
    /// Return as soon as one has ended.
    #[serde(default)]
    any: bool,
    /// Stop waiting after so many milliseconds; the subagents go on.
    timeout_ms: Option<u64>,
}

impl Plugin for ControlTools {
    const NAME: &'static str = "tool-subagent-control";
    const INJECT: &'static [&'static str] = &[<dyn Subagents>::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let about = "Send a message to one of your subagents or to your parent. A running agent reads it at its \
                     next step; a subagent that has ended starts again with all that it knew.";
        ctx.register(Tool::new("send_message", about, send).effects(Effects::Repeatable))?;
        let about = "Stop one of your subagents, queued or running, and all below it.";
        ctx.register(Tool::new("interrupt_agent", about, interrupt).effects(Effects::Repeatable))?;
        let about = "Wait for your subagents to end, and get their reports. Use it instead of polling.";
        Ok(ctx.register(Tool::new("wait_agents", about, wait).effects(Effects::None))?)
    }
}

async fn roster(call: &Call) -> Result<Arc<Roster>, ToolError> {
    Ok(call.ctx.await_service::<Delegation>().await?.roster(&call.agent))
}

fn find(roster: &Roster, id: &str) -> Result<Arc<Child>, ToolError> {
    let unknown = || ToolError::new("NOT_RESUMABLE", format!("you have no subagent {id}; list_agents shows yours"));
    roster.get(&SessionId::from(id.trim())).ok_or_else(unknown)
}

async fn send(Send { agent_id, message }: Send, call: Call) -> Result<String, ToolError> {
    let sender = call.agent.id();
    let source = Source::new("agent-message").with("senderSessionId", sender.as_str());
    let message = Message::notice(source, format!("Message from agent {sender}:\n{message}"))
        .with_id(format!("message-{sender}-{}", call.id));
    if let Some(parent) = call.agent.parent().filter(|parent| parent.id().as_str() == agent_id.trim()) {
        parent.steer(message).await?;
        return Ok(format!("message delivered to agent {}", parent.id()));
    }
    let roster = roster(&call).await?;
    let child = find(&roster, &agent_id)?;
    let is_this = |queued: Queued| matches!(queued.work, Work::Message { message: sent } if sent.id == message.id);
    let repeated = call.agent.session().state().own::<Queued>().rev().any(is_this);
    if !repeated {
        roster.queue(&child, Work::Message { message: message.into() }, true).await?;
    }
    Ok(format!("message delivered to subagent {}", child.id))
}

async fn interrupt(Interrupt { agent_id }: Interrupt, call: Call) -> Result<String, ToolError> {
    let roster = roster(&call).await?;
    let child = find(&roster, &agent_id)?;
    if !roster.stop(&child, Cause::parent()) {
        return Ok(format!("subagent {} had already ended", child.id));
    }
    // The stop is durable once the child's end is logged, so only then is it acknowledged.
    child.inactive().await;
    Ok(format!("stopped subagent {}", child.id))
}

async fn wait(Wait { agent_ids, any, timeout_ms }: Wait, call: Call) -> Result<String, ToolError> {
    let roster = roster(&call).await?;
    roster.revive();
    let children: Vec<_> = match agent_ids.is_empty() {
        true => {
            let is_news = |child: &Arc<Child>| child.phase() != Phase::Inactive || notice_waits(&call.agent, child);
            roster.all().into_iter().filter(is_news).collect()
        }
        false => agent_ids.iter().map(|id| find(&roster, id)).collect::<Result<_, _>>()?,
    };
    if children.is_empty() {
        return Ok("no subagent is queued or running".into());
    }
    let _holds_no_slot = Roster::step_aside(&call.agent);
    let ends = children.iter().map(|child| Box::pin(child.inactive()));
    let ended = async {
        match any {
            true => drop(select_all(ends).await),
            false => drop(join_all(ends).await),
        }
    };
    let limit = timeout_ms.filter(|ms| *ms > 0).map_or(Duration::MAX, Duration::from_millis);
    let timed_out = tokio::time::timeout(limit, ended).await.is_err();

    let describe = |child: &Arc<Child>| match child.end().filter(|_| child.phase() == Phase::Inactive) {
        // The notice comes with this very result, and two copies would be paid for at every step.
        Some(end) if notice_waits(&call.agent, child) => {
            format!("{} ({}) {}; its report follows", child.id, child.label, notice::fate(&end.outcome.ending))
        }
        Some(end) => notice::report(child, &end),
        None => listing::line(child),
    };
    let lines = timed_out.then(|| "The wait timed out.".to_owned()).into_iter().chain(children.iter().map(describe));
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

/// Whether the notice of the child's end is in the parent's inbox.
fn notice_waits(parent: &Agent, child: &Child) -> bool {
    let Some(id) = child.end().map(|end| notice::id(&end)) else { return false };
    parent.session().state().next_step.iter().any(|queued| queued.message.id == id)
}
