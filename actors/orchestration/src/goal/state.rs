//! A session's goal as its log gives it, and the changes that it allows.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};
use troupe_messages::ids::{CallId, MessageId};
use troupe_messages::log::{Draft, Record, now};
use troupe_messages::session::State;
use troupe_messages::tools::ToolError;

use crate::local::closed_turns;

/// The objective is repeated in each round.
const MAX_OBJECTIVE_BYTES: usize = 64 << 10;
const MAX_ROUNDS: u32 = 10_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Goal {
    pub(super) id: String,
    pub(super) revision: u32,
    pub(super) objective: String,
    pub(super) phase: Phase,
    pub(super) max_goal_rounds: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) blocked_reason: Option<Blocker>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Phase {
    Active,
    Paused,
    Blocked,
    Complete,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Blocker {
    pub(super) code: String,
    pub(super) message: String,
}

/// The goal after a change, whole; none after a clear.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Changed {
    kind: String,
    version: u32,
    operation: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    goal: Option<Goal>,
    rounds_started: u32,
    created_at: u64,
    updated_at: u64,
    /// The call that made it, which a crash may repeat.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) call_id: Option<CallId>,
}

/// Whether an active goal starts rounds by itself. A fork and a plain resume leave it disarmed.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Activation {
    pub(super) armed: bool,
    /// How many turns had closed. How those ended does not hold the goal back.
    pub(super) turns: u32,
}

impl Record for Changed {
    const TYPE: &'static str = "goal/change";
}

impl Record for Activation {
    const TYPE: &'static str = "goal/activation";
}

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
pub(super) struct Standing {
    pub(super) goal: Goal,
    pub(super) rounds: u32,
    /// If it is armed: how many turns had closed when it was.
    pub(super) armed_after: Option<u32>,
    created_at: u64,
}

impl Standing {
    pub(super) fn of(state: &State) -> Option<Self> {
        let Changed { goal, mut rounds_started, created_at, .. } = state.latest()?;
        let goal = goal?;
        // A round's message is its only record, so no crash can count one that was not sent.
        while state.seen.contains(&goal.round_id(rounds_started + 1)) {
            rounds_started += 1;
        }
        let activation = state.own::<Activation>().next_back();
        let armed_after = activation.filter(|it| it.armed && goal.phase == Phase::Active).map(|it| it.turns);
        Some(Self { goal, rounds: rounds_started, armed_after, created_at })
    }
}

impl Goal {
    pub(super) fn round_id(&self, round: u32) -> MessageId {
        format!("{}-round-{round}", self.id).into()
    }
}

impl Phase {
    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Paused => "paused",
            Self::Blocked => "blocked",
            Self::Complete => "complete",
        }
    }
}

impl Change {
    /// The events that make this change, or why it cannot be made.
    pub(super) fn events(self, state: &State, call_id: Option<CallId>) -> Result<Vec<Draft>, ToolError> {
        let (operation, arms) = (self.operation(), matches!(self, Self::Create { .. } | Self::Resume));
        let (kind, updated_at) = (Changed::TYPE.into(), now());
        let mut changed =
            Changed { kind, version: 1, operation: operation.into(), updated_at, call_id, ..Changed::default() };
        if let Some(Standing { goal, rounds, created_at, .. }) = self.apply(Standing::of(state))? {
            check_limits(&goal)?;
            (changed.goal, changed.rounds_started, changed.created_at) = (Some(goal), rounds, created_at);
        }
        let activation = arms.then(|| Activation { armed: true, turns: closed_turns(state) }.into());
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

    fn apply(self, current: Option<Standing>) -> Result<Option<Standing>, ToolError> {
        let refused = |reason: String| Err(ToolError::new("GOAL_INVALID_TRANSITION", reason));
        let (change, mut standing) = match (self, current) {
            (Self::Create { .. }, Some(old)) if old.goal.phase != Phase::Complete => {
                let reason = format!("there is a goal already, which is {}; edit or clear it", old.goal.phase.word());
                return Err(ToolError::new("GOAL_ALREADY_EXISTS", reason));
            }
            (Self::Create { objective, rounds }, _) => {
                let (id, objective) = (format!("goal-{}", uuid::Uuid::new_v4()), objective.trim().to_owned());
                let (phase, max_goal_rounds) = (Phase::Active, rounds.get());
                let goal = Goal { id, revision: 1, objective, phase, max_goal_rounds, blocked_reason: None };
                return Ok(Some(Standing { goal, rounds: 0, armed_after: None, created_at: now() }));
            }
            (_, None) => return Err(ToolError::new("GOAL_NOT_FOUND", "there is no goal")),
            (change, Some(standing)) => (change, standing),
        };
        let goal = &mut standing.goal;
        goal.revision += 1;
        match (change, goal.phase) {
            (Self::Clear, _) => return Ok(None),
            (_, Phase::Complete) => return refused("the goal is complete; create a new one".into()),
            (Self::Edit { objective, rounds }, _) => {
                goal.objective = objective.as_deref().unwrap_or(&goal.objective).trim().to_owned();
                goal.max_goal_rounds = rounds.map_or(goal.max_goal_rounds, NonZeroU32::get);
            }
            (Self::Resume, _) if standing.rounds >= goal.max_goal_rounds => {
                return refused(format!("the goal has had all its {} rounds; raise that limit first", standing.rounds));
            }
            (Self::Resume, _) => (goal.phase, goal.blocked_reason) = (Phase::Active, None),
            (Self::Complete, _) => (goal.phase, goal.blocked_reason) = (Phase::Complete, None),
            (Self::Pause, Phase::Active) => goal.phase = Phase::Paused,
            (Self::Block(blocker), Phase::Active) => {
                (goal.phase, goal.blocked_reason) = (Phase::Blocked, Some(blocker))
            }
            (_, phase) => return refused(format!("the goal is {}, not active", phase.word())),
        }
        Ok(Some(standing))
    }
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
