//! The log's records of hooks. They also say what has fired already, so the listeners keep no state.

use serde::{Deserialize, Serialize};
use troupe_messages::ids::MessageId;
use troupe_messages::log::{Event, Record};
use troupe_messages::session::State;

use super::settings::Point;

/// A hook starts.
#[derive(Serialize, Deserialize)]
pub(super) struct HookInvoked {
    pub(super) dialect: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) matcher: Option<String>,
    #[serde(flatten)]
    pub(super) run: HookRun,
}

impl Record for HookInvoked {
    const TYPE: &'static str = "hook/invoked";
}

/// A hook has ended, with this decision and exit code.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct HookResult {
    pub(super) decision: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) stderr_summary: Option<String>,
    pub(super) duration_ms: u64,
    #[serde(flatten)]
    pub(super) run: HookRun,
}

impl Record for HookResult {
    const TYPE: &'static str = "hook/result";
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct HookRun {
    pub(super) turn: u32,
    pub(super) point: Point,
    pub(super) handler_id: MessageId,
}

/// Whether a SessionStart or SubagentStart hook is among the newest invocations, those that are `recent`.
pub(super) fn has_started(state: &State, recent: impl Fn(&Event) -> bool) -> bool {
    let invoked = state.events::<HookInvoked>().iter().rev().take_while(|event| recent(event));
    let mut points = invoked.filter_map(Event::parse).map(|invoked: HookInvoked| invoked.run.point);
    points.any(|point| matches!(point, Point::SessionStart | Point::SubagentStart))
}

/// How often hooks at `point` have kept this turn from ending.
pub(super) fn continuations(state: &State, point: Point, turn: u32) -> usize {
    let results = state.events::<HookResult>().iter().rev().filter_map(|event| Some((event.seq, event.parse()?)));
    let blocks = results
        .take_while(|(_, result): &(_, HookResult)| result.run.turn == turn)
        .filter(|(_, result)| result.run.point == point && result.decision == "block");
    // Hooks that run side by side count once: the same invocations precede each of their results.
    let invoked = state.events::<HookInvoked>();
    let mut rounds: Vec<_> = blocks.map(|(seq, _)| invoked.partition_point(|event| event.seq < seq)).collect();
    rounds.dedup();
    rounds.len()
}
