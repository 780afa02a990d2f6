//! Telling an agent which children it has: on request, and after a compaction.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::agent::{Agent, Agents};
use troupe_messages::subagent::Subagents;
use troupe_messages::tools::{Call, Effects, Tool, ToolError};

use super::child::{Child, Phase};
use super::records::Member;
use super::{Delegation, Roster};
use crate::local;

/// A reminder is paid for at every later step, so it names no more children than this.
const MAX_RECALLED: usize = 100;

/// The tool `list_agents`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ListTool {}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// Default: `children`.
    scope: Option<Reach>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Reach {
    Children,
    Descendants,
}

impl Plugin for ListTool {
    const NAME: &'static str = "tool-subagent-control/list-agents";
    const INJECT: &'static [&'static str] = &[<dyn Subagents>::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let about = "List your subagents, and whether each is queued, running or inactive.";
        Ok(ctx.register(Tool::new("list_agents", about, list).effects(Effects::None))?)
    }
}

async fn list(Arguments { scope }: Arguments, call: Call) -> Result<String, ToolError> {
    let lines: Vec<_> = match scope {
        Some(Reach::Descendants) => descendants(&*call.ctx.await_service::<dyn Agents>().await?, &call.agent),
        Some(Reach::Children) | None => {
            let roster = call.ctx.await_service::<Delegation>().await?.roster(&call.agent);
            roster.all().iter().map(|child| line(child)).collect()
        }
    };
    Ok(if lines.is_empty() { "(no subagents)".into() } else { lines.join("\n") })
}

/// Reads the root's record of the whole tree, so that no finished agent has to be loaded.
fn descendants(agents: &dyn Agents, top: &Agent) -> Vec<String> {
    let members: Vec<Member> = top.root().session().state().own().collect();
    let mut depths = HashMap::from([(top.id().clone(), 0)]);
    let mut lines = Vec::new();
    for Member { child_id, parent_id, label } in members {
        let Some(depth) = depths.get(&parent_id).map(|depth| depth + 1) else { continue };
        let child = agents.get(&parent_id).and_then(|parent| local::get::<Roster>(&parent)?.get(&child_id));
        let phase = word(child.map_or(Phase::Inactive, |child| child.phase()));
        if depths.insert(child_id.clone(), depth).is_none() {
            lines.push(format!("{child_id} [{phase}] parent={parent_id} depth={depth} — {label}"));
        }
    }
    lines
}

pub(super) fn line(child: &Child) -> String {
    format!("{} [{}] — {}", child.id, word(child.phase()), child.label)
}

fn word(phase: Phase) -> &'static str {
    match phase {
        Phase::Inactive => "inactive",
        Phase::Queued => "queued",
        Phase::Running => "running",
    }
}

pub(super) fn live_children(agent: &Agent) -> Option<String> {
    let live = local::get::<Roster>(agent)?.active();
    let mut lines: Vec<_> = live.iter().take(MAX_RECALLED).map(|child| line(child)).collect();
    if live.len() > MAX_RECALLED {
        lines.push(format!("and {} more; list_agents shows all", live.len() - MAX_RECALLED));
    }
    (!live.is_empty()).then(|| format!("These subagents of yours have not reported yet:\n{}", lines.join("\n")))
}
