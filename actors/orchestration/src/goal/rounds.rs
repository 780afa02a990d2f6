//! Starts a round whenever an agent with an armed goal has nothing else to do.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::agent::{Agent, AgentError, Agents, Cancelled, Idle, Reason, Setup};
use troupe_messages::content::{Message, Source};
use troupe_messages::goal::{Blocker, GoalActivation};
use troupe_messages::records::Ending;
use troupe_messages::session::{Durability, State};

use super::status::{Change, GoalStatus, round_id};
use super::{Armed, Goals, change};
use crate::log::closed_turns;
use crate::subagents::{Children, Delegation};

/// Drives armed goals. Without it a goal is only state.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RoundDriver {}

impl Plugin for RoundDriver {
    const NAME: &'static str = "goal-round-driver";
    const INJECT: &'static [&'static str] = &[Goals::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.on_parallel(|setup: Arc<Setup>| async move {
            match setup.reason {
                Reason::Continued => drive(&setup.agent, ()),
                // Logged, because the agent may unload and wake before anyone has asked for more.
                Reason::Repaired if armed(&setup.agent.session().state()).is_some() => {
                    setup.agent.session().append(GoalActivation::new(false, 0)).await?;
                }
                _ => {}
            }
            Ok(())
        });
        ctx.on_parallel(|idle: Arc<Idle>| async move {
            drive(&idle.agent, ());
            Ok(())
        });
        ctx.on(|armed: &Armed| drive(&armed.agent, armed.busy.clone()));
        ctx.on(|cancelled: &Cancelled| {
            // Queued at once, so that it comes before the agent's next look at its goal.
            let pause = |state: &State| armed(state).and_then(|_| Change::Pause.events(state, None).ok());
            if armed(&cancelled.agent.session().state()).is_some() {
                let update = Box::new(move |state: &State| pause(state).unwrap_or_default());
                drop(cancelled.agent.session().update(Durability::Synced, update));
            }
        });
        // After a restart of this plugin, make up for the events that it missed.
        for agent in ctx.service::<dyn Agents>().map(|agents| agents.loaded()).unwrap_or_default() {
            drive(&agent, ());
        }
        Ok(())
    }
}

fn armed(state: &State) -> Option<GoalStatus> {
    GoalStatus::of(state).filter(|status| status.armed_after.is_some())
}

/// The goal, if it is due a round now. After a failed turn it waits for a resume or a prompt.
fn due(state: &State) -> Option<GoalStatus> {
    let status = armed(state)?;
    let sound = matches!(state.ending, None | Some(Ending::Completed | Ending::MaxTokens));
    (!state.has_work() && (sound || status.armed_after == Some(closed_turns(state)))).then_some(status)
}

/// Sends the next round if one is due. The agent stays busy meanwhile, so whoever waits for it to be
/// quiet waits for the whole goal.
fn drive(agent: &Agent, held: impl Send + 'static) {
    if due(&agent.session().state()).is_none() {
        return;
    }
    let busy = agent.busy();
    let agent = agent.clone();
    agent.ctx().detach(async move {
        if let Err(error) = send_round(&agent).await {
            tracing::warn!("the goal of agent {} got no further round: {error}", agent.id());
        }
        drop((busy, held));
    });
}

async fn send_round(agent: &Agent) -> Result<(), Fault> {
    // At a resume, the rest of the setup has to bring the children back first.
    agent.ctx().cell().wait_for(|status| status.state == troupe_kernel::State::Running).await;
    // A round while they work would only be told to wait, and their reports wake the agent anyway.
    if Children::exist(agent) {
        let all_ended = async { Delegation::children_of(agent).await?.wait_for_all().await };
        all_ended.await.map_err(|error| error.message)?;
    }
    agent.session().sync().await?;
    let Some(GoalStatus { goal, rounds, .. }) = due(&agent.session().state()) else { return Ok(()) };
    if rounds >= goal.max_goal_rounds {
        let message = format!("the goal was not met within its {rounds} rounds");
        let block = move |state: &State| due(state).map(|_| Change::Block(Blocker::new("round-limit", message)));
        return change(agent, block).await.map_err(|error| error.message.into());
    }
    let round = rounds + 1;
    let text = format!(
        "Round {round} of at most {} towards this session's goal (goal_id {}, revision {}):\n{}\n\n\
         Look at how things stand now, then do the next real piece of the work. Once you have checked that all \
         of the goal is met, call update_goal with `complete`. Otherwise just end your turn, and another round \
         follows.",
        goal.max_goal_rounds, goal.id, goal.revision, goal.objective
    );
    let source = Source::new("goal").with("goalId", &*goal.id).with("revision", goal.revision).with("round", round);
    match agent.followup(Message::notice(source, text).with_id(round_id(&goal, round))).await {
        Ok(_) | Err(AgentError::Closed(_)) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
