//! The tools `create_goal`, `get_goal` and `update_goal`.

use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::content::Role;
use troupe_messages::goal::{Blocker, GoalChanged};
use troupe_messages::session::{Durability, State};
use troupe_messages::tools::{Call, Effects, Tool, ToolError};

use super::status::{Change, GoalStatus};
use super::{Goals, status_of};
use crate::log::decide;

/// The tools `create_goal`, `get_goal` and `update_goal`.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct GoalTools {
    /// The first round in which the model may give up by itself.
    blocked_after_consecutive_rounds: u32,
}

impl Default for GoalTools {
    fn default() -> Self {
        Self { blocked_after_consecutive_rounds: 3 }
    }
}

#[derive(Deserialize, JsonSchema)]
struct Create {
    /// What has to be true at the end.
    objective: String,
    max_goal_rounds: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
struct Get {}

#[derive(Deserialize, JsonSchema)]
struct Update {
    goal_id: String,
    /// The goal's present revision.
    revision: u32,
    action: Action,
    /// For `edit`.
    objective: Option<String>,
    /// For `edit`.
    max_goal_rounds: Option<u32>,
    /// For `blocked`: what stands in the way.
    blocked_reason: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Action {
    Edit,
    Pause,
    Resume,
    Complete,
    Blocked,
}

impl Plugin for GoalTools {
    const NAME: &'static str = "tool-goal";
    const INJECT: &'static [&'static str] = &[Goals::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let default_rounds = ctx.service::<Goals>()?.default_max_goal_rounds;
        let about = "Set this session's goal, when the user asks for something that will take many turns. You then \
                     get round after round until you mark it complete. Not for work that fits in one turn.";
        let create = Tool::new("create_goal", about, move |Create { objective, max_goal_rounds }, call| {
            let rounds = max_goal_rounds.and_then(NonZeroU32::new).unwrap_or(default_rounds);
            apply(call, move |state| require_person(state).map(|()| Change::Create { objective, rounds }))
        });
        ctx.register(create.effects(Effects::Repeatable))?;

        let get =
            Tool::new("get_goal", "Show this session's goal, with its id and revision.", |Get {}, call| async move {
                Ok(view(status_of(&call.agent)))
            });
        ctx.register(get.effects(Effects::None))?;

        let about = format!(
            "Change this session's goal. Use `complete` only once you have checked that it is met, and `blocked` \
             only if the same obstacle has stood for {} rounds. `edit`, `pause` and `resume` are for when the user \
             asks; a disarmed goal needs `resume`.",
            self.blocked_after_consecutive_rounds
        );
        let update =
            Tool::new("update_goal", &about, move |update, call| apply(call, move |state| self.read(update, state)));
        Ok(ctx.register(update.effects(Effects::Repeatable))?)
    }
}

impl GoalTools {
    fn read(self, update: Update, state: &State) -> Result<Change, ToolError> {
        let GoalStatus { goal, rounds, .. } =
            GoalStatus::of(state).ok_or_else(|| ToolError::new("GOAL_NOT_FOUND", "there is no goal"))?;
        if (&update.goal_id, update.revision) != (&goal.id, goal.revision) {
            let reason = format!("the goal is now {} at revision {}; read it with get_goal", goal.id, goal.revision);
            return Err(ToolError::new("GOAL_STALE_REVISION", reason));
        }
        // Some models fill every optional field, with an empty value where they mean none.
        let given = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
        let objective = given(update.objective);
        let limit = update.max_goal_rounds.and_then(NonZeroU32::new);
        let invalid = |reason| Err(ToolError::new("INVALID_ARGS", reason));
        if (update.action == Action::Edit) != (objective.is_some() || limit.is_some()) {
            return invalid("`edit` needs objective or max_goal_rounds, and no other action takes them");
        }
        let person = require_person(state);
        let threshold = self.blocked_after_consecutive_rounds;
        match (update.action, given(update.blocked_reason)) {
            (Action::Edit, _) => person.map(|()| Change::Edit { objective, rounds: limit }),
            (Action::Pause, _) => person.map(|()| Change::Pause),
            (Action::Resume, _) => person.map(|()| Change::Resume),
            (Action::Complete, _) => Ok(Change::Complete),
            (Action::Blocked, None) => invalid("`blocked` needs blocked_reason"),
            (Action::Blocked, Some(_)) if person.is_err() && rounds < threshold => Err(ToolError::new(
                "GOAL_TOOL_BLOCK_THRESHOLD",
                format!("this is round {rounds}, and a goal can be given up from round {threshold}; try another way"),
            )),
            (Action::Blocked, Some(message)) => Ok(Change::Block(Blocker::new("model-reported", message))),
        }
    }
}

async fn apply(
    call: Call,
    change: impl FnOnce(&State) -> Result<Change, ToolError> + Send + 'static,
) -> Result<String, ToolError> {
    if call.agent.parent().is_some() {
        return Err(ToolError::new("GOAL_TOOL_AUTHORITY_REQUIRED", "a subagent has no goal; report to your parent"));
    }
    let id = Some(call.id.clone());
    let events = move |state: &State| {
        let is_repeat = state.own::<GoalChanged>().any(|changed| changed.call_id == id);
        if is_repeat { Ok(Vec::new()) } else { change(state)?.events(state, id) }
    };
    decide(&call.agent.session(), Durability::Synced, events).await?;
    Ok(view(status_of(&call.agent)))
}

/// Refuses unless the model is answering a person. Else a goal could extend or rewrite itself.
fn require_person(state: &State) -> Result<(), ToolError> {
    let messages = state.history.iter().rev().map(|node| &node.message);
    let this_turn = messages.take_while(|message| message.role != Role::Assistant || message.calls().next().is_some());
    match this_turn.map(|message| &*message.source.kind).find(|kind| matches!(*kind, "user" | "goal")) {
        Some("user") => Ok(()),
        _ => Err(ToolError::new("GOAL_TOOL_AUTHORITY_REQUIRED", "only a message from the user can ask for this")),
    }
}

pub(super) fn view(status: Option<GoalStatus>) -> String {
    let Some(GoalStatus { goal, rounds, armed_after, .. }) = status else { return json!({ "goal": null }).to_string() };
    let mut view = json!({ "goal": goal, "activation": if armed_after.is_some() { "armed" } else { "disarmed" } });
    view["goal"]["roundsStarted"] = rounds.into();
    view.to_string()
}
