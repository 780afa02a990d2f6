//! A session's goal as its log gives it, and the changes that it allows.

use std::num::NonZeroU32;

use troupe_messages::goal::{Blocker, Goal, GoalActivation, GoalChanged, Phase};
use troupe_messages::ids::{CallId, MessageId};
use troupe_messages::log::{Draft, Record, now};
use troupe_messages::session::State;
use troupe_messages::tools::ToolError;

use crate::log::closed_turns;

/// The objective is repeated in each round.
const MAX_OBJECTIVE_BYTES: usize = 64 << 10;
const MAX_ROUNDS: u32 = 10_000;

pub(super) enum Change {
    Create { objective: String, rounds: NonZeroU32 },
    Edit { objective: Option<String>, rounds: Option<NonZeroU32> },
    Pause,
    Resume,
    Complete,
    Block(Blocker),
    Clear,
}

/// A goal, and how far it has come.
#[derive(Debug, Clone)]
pub(super) struct GoalStatus {
    pub(super) goal: Goal,
    pub(super) rounds: u32,
    /// If it is armed: how many turns had closed when it was.
    pub(super) armed_after: Option<u32>,
    created_at: u64,
}

impl GoalStatus {
    pub(super) fn of(state: &State) -> Option<Self> {
        let GoalChanged { goal, mut rounds_started, created_at, .. } = state.latest()?;
        let goal = goal?;
        // A round's message is its only record, so no crash can count one that was not sent.
        while state.seen.contains(&round_id(&goal, rounds_started + 1)) {
            rounds_started += 1;
        }
        let activation = state.own::<GoalActivation>().next_back();
        let armed_after = activation.filter(|it| it.armed && goal.phase == Phase::Active).map(|it| it.turns);
        Some(Self { goal, rounds: rounds_started, armed_after, created_at })
    }
}

pub(super) fn round_id(goal: &Goal, round: u32) -> MessageId {
    format!("{}-round-{round}", goal.id).into()
}

pub(super) fn phase_name(phase: Phase) -> String {
    format!("{phase:?}").to_lowercase()
}

impl Change {
    /// The events that make this change, or why it cannot be made.
    pub(super) fn events(self, state: &State, call_id: Option<CallId>) -> Result<Vec<Draft>, ToolError> {
        let arms = matches!(self, Self::Create { .. } | Self::Resume);
        let mut changed = GoalChanged::default();
        changed.kind = GoalChanged::TYPE.into();
        changed.version = 1;
        changed.operation = self.operation().into();
        changed.updated_at = now();
        changed.call_id = call_id;
        if let Some(status) = self.apply(GoalStatus::of(state))? {
            check_limits(&status.goal)?;
            changed.goal = Some(status.goal);
            changed.rounds_started = status.rounds;
            changed.created_at = status.created_at;
        }
        let activation = arms.then(|| GoalActivation::new(true, closed_turns(state)).into());
        Ok(std::iter::once(changed.into()).chain(activation).collect())
    }

    fn operation(&self) -> &'static str {
        match self {
            Self::Create { .. } => "create",
            Self::Edit { .. } => "edit",
            Self::Pause => "pause",
            Self::Resume => "resume",
            Self::Complete => "complete",
            Self::Block(_) => "block",
            Self::Clear => "clear",
        }
    }

    fn apply(self, current: Option<GoalStatus>) -> Result<Option<GoalStatus>, ToolError> {
        let refused = |reason: String| Err(ToolError::new("GOAL_INVALID_TRANSITION", reason));
        let (change, mut status) = match (self, current) {
            (Self::Create { .. }, Some(old)) if old.goal.phase != Phase::Complete => {
                let reason =
                    format!("there is a goal already, which is {}; edit or clear it", phase_name(old.goal.phase));
                return Err(ToolError::new("GOAL_ALREADY_EXISTS", reason));
            }
            (Self::Create { objective, rounds }, _) => {
                let goal = Goal::new(format!("goal-{}", uuid::Uuid::new_v4()), objective.trim().into(), rounds.get());
                return Ok(Some(GoalStatus { goal, rounds: 0, armed_after: None, created_at: now() }));
            }
            (_, None) => return Err(ToolError::new("GOAL_NOT_FOUND", "there is no goal")),
            (change, Some(status)) => (change, status),
        };
        let goal = &mut status.goal;
        goal.revision += 1;
        match (change, goal.phase) {
            (Self::Clear, _) => return Ok(None),
            (_, Phase::Complete) => return refused("the goal is complete; create a new one".into()),
            (Self::Edit { objective, rounds }, _) => {
                goal.objective = objective.as_deref().unwrap_or(&goal.objective).trim().to_owned();
                goal.max_goal_rounds = rounds.map_or(goal.max_goal_rounds, NonZeroU32::get);
            }
            (Self::Resume, _) if status.rounds >= goal.max_goal_rounds => {
                return refused(format!("the goal has had all its {} rounds; raise that limit first", status.rounds));
            }
            (Self::Resume, _) => enter(goal, Phase::Active, None),
            (Self::Complete, _) => enter(goal, Phase::Complete, None),
            (Self::Pause, Phase::Active) => enter(goal, Phase::Paused, None),
            (Self::Block(blocker), Phase::Active) => enter(goal, Phase::Blocked, Some(blocker)),
            (_, phase) => return refused(format!("the goal is {}, not active", phase_name(phase))),
        }
        Ok(Some(status))
    }
}

fn enter(goal: &mut Goal, phase: Phase, blocker: Option<Blocker>) {
    goal.phase = phase;
    goal.blocked_reason = blocker;
}

fn check_limits(goal: &Goal) -> Result<(), ToolError> {
    let reason = if goal.objective.is_empty() {
        "the objective is empty".to_owned()
    } else if goal.objective.len() > MAX_OBJECTIVE_BYTES {
        format!("the objective is over {MAX_OBJECTIVE_BYTES} bytes; put the details in a file and name that")
    } else if goal.max_goal_rounds > MAX_ROUNDS {
        format!("a goal can have at most {MAX_ROUNDS} rounds")
    } else {
        return Ok(());
    };
    Err(ToolError::new("INVALID_ARGS", reason))
}
