//! The log events that say what an agent may do, and who allowed more.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_messages::ids::CallId;
use troupe_messages::log::Record;
use troupe_messages::policy::{Mode, Verdict};

/// Who made a setting. Without one, it is the profile's.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Origin {
    Delegation,
    User,
    #[serde(other)]
    Other,
}

/// Whether a person is asked for approval.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Asking {
    Ask,
    /// What needs approval is rejected.
    Never,
}

impl Asking {
    /// What goes with a mode unless a setting says otherwise.
    pub(super) fn usual_for(mode: Mode) -> Self {
        if mode == Mode::DangerFullAccess { Self::Never } else { Self::Ask }
    }
}

/// The permission preset, from here on.
#[derive(Serialize, Deserialize)]
pub(super) struct PresetChosen {
    pub(super) preset: String,
}

/// The sandbox's mode, from here on.
#[derive(Serialize, Deserialize)]
pub(super) struct ModeSet {
    pub(super) mode: Mode,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) source: Option<Origin>,
}

/// Whether approvals are asked for, from here on.
#[derive(Serialize, Deserialize)]
pub(super) struct AskingSet {
    pub(super) policy: Asking,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) source: Option<Origin>,
}

/// A call waits for approval.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Asked {
    pub(super) id: String,
    pub(super) tool_name: String,
    pub(super) call_id: CallId,
    pub(super) reason: String,
}

/// The outcome of a request for approval.
#[derive(Serialize, Deserialize)]
pub(super) struct Decided {
    pub(super) id: String,
    pub(super) outcome: Verdict,
}

impl Record for PresetChosen {
    const TYPE: &'static str = "permission/preset";
}

impl Record for ModeSet {
    const TYPE: &'static str = "sandbox/mode";
}

impl Record for AskingSet {
    const TYPE: &'static str = "approval/policy";
}

impl Record for Asked {
    const TYPE: &'static str = "approval/asked";
}

impl Record for Decided {
    const TYPE: &'static str = "approval/decided";
}
