//! The record of a retry.

use serde::{Deserialize, Deserializer, Serialize};

use super::Failure;
use crate::ids::MessageId;
use crate::log::Record;
use crate::records::At;

/// A retry is due after a delay.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RetryScheduled {
    /// The `llm/retry-started` at the end of the delay repeats it.
    pub retry_id: MessageId,
    /// The step whose request failed.
    #[serde(flatten)]
    pub at: At,
    /// The name of the route.
    pub provider: String,
    /// The mode of the retry policy.
    pub mode: RetryMode,
    /// The `provider/model` that failed.
    pub policy_key: String,
    /// Which retry of its step it is, from 1.
    pub retry: usize,
    /// Absent when time is the bound, or nothing is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_retries: Option<usize>,
    /// The delay.
    #[serde(deserialize_with = "rounded")]
    pub delay_ms: u64,
    /// What went wrong.
    pub failure: Failure,
}

impl Record for RetryScheduled {
    const TYPE: &'static str = "llm/retry";
}

/// Whether retries have a limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RetryMode {
    /// A count, or a deadline for an outage.
    #[default]
    Normal,
    /// No count and no deadline.
    Always,
}

/// dsh's logs have fractions of a millisecond.
fn rounded<'de, D: Deserializer<'de>>(number: D) -> Result<u64, D::Error> {
    Ok(f64::deserialize(number)?.round() as u64)
}
