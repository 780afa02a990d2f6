//! Goals: one lasting objective for a session, as its log holds it.

use derive_new::new;
use serde::{Deserialize, Serialize};

use crate::ids::CallId;
use crate::log::Record;

/// An objective that an agent works at in rounds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Goal {
    /// A new goal gets a new one.
    pub id: String,
    /// 1 at first, and one more with each change.
    #[new(value = "1")]
    pub revision: u32,
    /// What has to be true at the end.
    pub objective: String,
    /// How far it has come.
    #[new(value = "Phase::Active")]
    pub phase: Phase,
    /// The most rounds that it gets.
    pub max_goal_rounds: u32,
    /// Set while it is blocked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub blocked_reason: Option<Blocker>,
}

/// How far a goal has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Phase {
    /// It gets rounds, while it is armed.
    Active,
    /// It waits for a resume.
    Paused,
    /// It was given up.
    Blocked,
    /// It is met.
    Complete,
}

/// What stands in a goal's way.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Blocker {
    /// Such as `round-limit`.
    #[new(into)]
    pub code: String,
    /// In words.
    pub message: String,
}

/// The goal after a change, whole; none after a clear.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct GoalChanged {
    /// The record's type again, as in dsh's logs.
    pub kind: String,
    /// Of this record's layout.
    pub version: u32,
    /// Such as `create` or `pause`.
    pub operation: String,
    /// As it is now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub goal: Option<Goal>,
    /// How many rounds it had had.
    pub rounds_started: u32,
    /// When the goal was made, in the unit of [`crate::log::now`].
    pub created_at: u64,
    /// When this change was made.
    pub updated_at: u64,
    /// The call that made it, which a crash may repeat.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call_id: Option<CallId>,
}

impl Record for GoalChanged {
    const TYPE: &'static str = "goal/change";
}

/// Whether an active goal starts rounds by itself. A fork and a plain resume leave it disarmed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct GoalActivation {
    /// It starts them.
    pub armed: bool,
    /// How many turns had closed. How those ended does not hold the goal back.
    pub turns: u32,
}

impl Record for GoalActivation {
    const TYPE: &'static str = "goal/activation";
}
