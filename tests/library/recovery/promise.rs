//! What must hold once the work is over, whatever happened on the way.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, ensure};
use troupe::Troupe;
use troupe::messages::log::Event;
use troupe::messages::records::{Ending, ToolCalled, ToolResult, TurnEnd};
use troupe::messages::session::{Query, Sessions};

use super::play::{EFFECTS, Paid, Play, ROOT, TASKS};

/// What the root must have been told exactly once, by the kind of its source.
const REPORTS: [(&str, &str); 4] = [
    ("tool", "done left,done right,done last"),
    ("tool-workflow", "done background"),
    ("subagent-settled", "done early"),
    ("subagent-settled", "done late"),
];

/// `unlogged` are the replies that were lost with a process, and may be asked for once more.
pub(super) async fn check(troupe: &Troupe, play: &Play, unlogged: &[Paid]) -> Result<()> {
    let (outside, sessions) = (play.outside(), troupe.service::<dyn Sessions>().await?);
    let mut everyone = Query::default();
    everyone.children = true;
    let mut in_doubt = Vec::new();
    for summary in sessions.list(everyone).await? {
        in_doubt.extend(calls_in_doubt(&sessions.read(&summary.header.id, 0).await?)?);
        let state = sessions.inspect(&summary.header.id, None).await?;
        ensure!(!state.has_work(), "session {} has work left", summary.header.id);
    }

    for effect in EFFECTS {
        let count = outside.effects.lines().filter(|line| *line == effect).count();
        let told = in_doubt.iter().any(|arguments| arguments.contains(&format!("\"{effect}\"")));
        ensure!(count == 1 || (count == 0 && told), "the effect `{effect}` happened {count} times");
    }
    for paid in &outside.paid {
        let same = |other: &&Paid| (&other.agent, other.position) == (&paid.agent, paid.position);
        let allowed = 1 + unlogged.iter().filter(same).count();
        ensure!(outside.paid.iter().filter(same).count() <= allowed, "paid twice for {paid:?}");
    }
    for task in TASKS {
        let agents: BTreeSet<_> = outside.paid.iter().filter(|paid| paid.task == task).map(|it| &it.agent).collect();
        ensure!(agents.len() == 1, "the task `{task}` was done by {} agents", agents.len());
    }
    let history = sessions.inspect(&ROOT.into(), None).await?.history;
    for (source, words) in REPORTS {
        let messages = history.iter().map(|node| &node.message);
        let count = messages.filter(|message| message.source.kind == source && message.text().contains(words)).count();
        ensure!(count == 1, "the root heard `{words}` {count} times");
    }
    let changed = play.prefixes.lock().values().find(|prefixes| prefixes.len() > 1).cloned();
    ensure!(changed.is_none(), "the fault showed in the tools or the system prompt: {changed:#?}");
    Ok(())
}

/// Requires that every turn completed and every call succeeded, but for those that must not be
/// repeated and were caught in flight. Gives the arguments of these.
fn calls_in_doubt(log: &[Event]) -> Result<Vec<String>> {
    for end in log.iter().filter_map(Event::parse::<TurnEnd>) {
        ensure!(end.reason == Ending::Completed, "a turn ended as {}", end.reason);
    }
    let calls = log.iter().filter_map(Event::parse::<ToolCalled>);
    let calls: HashMap<_, _> = calls.map(|call| (call.call_id.clone(), call)).collect();
    let mut in_doubt = Vec::new();
    for result in log.iter().filter_map(Event::parse::<ToolResult>) {
        let Some(error) = &result.error else { continue };
        let call = result.message.tool_call_id.as_ref().and_then(|id| calls.get(id));
        let call = call.filter(|call| ["act", "bash"].contains(&&*call.name));
        match (call, &*error.code) {
            (Some(call), "TOOL_OUTCOME_UNKNOWN" | "TOOL_CRASHED") => in_doubt.push(call.arguments.clone()),
            (_, code) => anyhow::bail!("a call failed with {code}: {}", result.message.text()),
        }
    }
    Ok(in_doubt)
}
