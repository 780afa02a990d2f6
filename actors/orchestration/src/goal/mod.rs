//! Goals: one lasting objective for a session, worked at in rounds until it is met.

mod command;
mod rounds;
mod status;
mod tools;

use std::num::NonZeroU32;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Emit, Fault, Plugin, Service};
use troupe_messages::agent::{Agent, Guard};
use troupe_messages::compaction::Restore;
use troupe_messages::goal::Phase;
use troupe_messages::session::{Durability, State};
use troupe_messages::tools::ToolError;

pub(crate) use self::command::GoalCommand;
pub(crate) use self::rounds::RoundDriver;
use self::status::{Change, GoalStatus};
pub(crate) use self::tools::GoalTools;
use crate::log::decide;

/// The defaults of new goals.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct Goals {
    /// The rounds of a goal that names no limit.
    default_max_goal_rounds: NonZeroU32,
}

impl Default for Goals {
    fn default() -> Self {
        Self { default_max_goal_rounds: const { NonZeroU32::new(256).unwrap() } }
    }
}

impl Service for Goals {
    const KEY: &'static str = "goals";
}

/// A person has armed a goal, whose agent may be idle. The guard keeps it busy until a round is sent.
struct Armed {
    agent: Agent,
    busy: Arc<Guard>,
}

impl Emit for Armed {
    const NAME: &'static str = "goal/armed";
}

impl Plugin for Goals {
    const NAME: &'static str = "goal";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.register(Restore::text("live-goal", |agent| {
            let status = status_of(agent).filter(|status| status.goal.phase != Phase::Complete)?;
            agent.parent().is_none().then(|| format!("This session's goal: {}", tools::view(Some(status))))
        }))?;
        Ok(ctx.provide(Arc::new(self))?)
    }
}

fn status_of(agent: &Agent) -> Option<GoalStatus> {
    GoalStatus::of(&agent.session().state())
}

/// Logs the change that `choose` picks from the state at that moment, if any.
async fn change(
    agent: &Agent,
    choose: impl FnOnce(&State) -> Option<Change> + Send + 'static,
) -> Result<(), ToolError> {
    let events = |state: &State| choose(state).map_or(Ok(Vec::new()), |change| change.events(state, None));
    decide(&agent.session(), Durability::Synced, events).await
}
