//! Plan mode, in which an agent may only look.

use derive_new::new;
use serde::{Deserialize, Serialize};

use crate::ids::CallId;
use crate::log::required;

/// Plan mode starts or ends.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct PlanModeSet {
    /// Whether it is on from here.
    pub active: bool,
    /// The call whose plan was approved, which a crash may repeat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call_id: Option<CallId>,
}
required!(PlanModeSet, "plan/mode");
