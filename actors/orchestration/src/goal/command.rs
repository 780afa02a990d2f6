//! The `/goal` command.

use std::num::NonZeroU32;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::agent::Agent;
use troupe_messages::command::Command;
use troupe_messages::goal::Phase;

use super::status::{Change, GoalStatus, phase_name};
use super::{Armed, Goals, change, status_of};

const USAGE: &str = "/goal [OBJECTIVE | edit OBJECTIVE | pause | resume | clear]";

/// The `/goal` command.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct GoalCommand {}

impl Plugin for GoalCommand {
    const NAME: &'static str = "command-goal";
    const INJECT: &'static [&'static str] = &[Goals::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let rounds = ctx.service::<Goals>()?.default_max_goal_rounds;
        let about = format!("Show or change the session's goal: {USAGE}");
        Ok(ctx.register(Command::new("goal", &about, move |agent, line| run(agent, line, rounds)))?)
    }
}

async fn run(agent: Agent, line: String, rounds: NonZeroU32) -> Result<String, Fault> {
    let line = line.trim();
    let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let complete = status_of(&agent).is_some_and(|status| status.goal.phase == Phase::Complete);
    // A control word with more after it, such as `pause the cron job`, is an objective.
    let wanted = match (word.to_lowercase().as_str(), rest) {
        ("", _) => return Ok(describe(status_of(&agent))),
        ("pause", "") => Change::Pause,
        ("resume", "") => Change::Resume,
        ("clear", "") => Change::Clear,
        ("edit", "") => return Err(format!("say what the goal is to be: {USAGE}").into()),
        ("edit", _) if complete => Change::Create { objective: rest.into(), rounds },
        ("edit", _) => Change::Edit { objective: Some(rest.into()), rounds: None },
        _ => Change::Create { objective: line.into(), rounds },
    };
    let busy = Arc::new(agent.busy());
    change(&agent, |_| Some(wanted)).await.map_err(|error| error.message)?;
    let shown = describe(status_of(&agent));
    agent.ctx().emit(Armed { agent, busy });
    Ok(shown)
}

fn describe(status: Option<GoalStatus>) -> String {
    let Some(GoalStatus { goal, rounds, armed_after, .. }) = status else {
        return format!("There is no goal. Usage: {USAGE}");
    };
    let note = match (goal.phase, goal.blocked_reason) {
        (_, Some(blocker)) => format!(" ({}: {})", blocker.code, blocker.message),
        (Phase::Active, _) if armed_after.is_none() => " but disarmed (/goal resume goes on)".into(),
        _ => String::new(),
    };
    format!(
        "Goal: {}\nIt is {}{note}, after {rounds} of {} rounds.",
        goal.objective,
        phase_name(goal.phase),
        goal.max_goal_rounds
    )
}
