//! The options of a script's `agent()` call.

use std::num::NonZeroU64;

use serde::Deserialize;
use serde_json::Value;
use troupe_messages::budget::Budget;
use troupe_messages::llm::Failure;

const MAX_RETRIES: u32 = 10;

#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct AgentOptions {
    pub(crate) label: Option<String>,
    pub(crate) phase: Option<String>,
    pub(crate) schema: Option<Value>,
    pub(crate) provider: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) preset: Option<String>,
    pub(crate) retries: u32,
    /// Milliseconds, for each attempt.
    pub(crate) timeout: Option<NonZeroU64>,
    /// For each attempt.
    pub(crate) budget: Option<Budget>,
    pub(crate) worktree: bool,
    /// Chooses the shape of the result, which is the prelude's business.
    #[serde(rename = "details")]
    _details: bool,
}

impl AgentOptions {
    pub(crate) fn parse(options: &Value) -> Result<Self, Failure> {
        let unsupported = |reason: String| Failure::new("UNSUPPORTED_OPTION", format!("agent() option {reason}"));
        let parsed: Self = serde_path_to_error::deserialize(options).map_err(|error| unsupported(error.to_string()))?;
        if parsed.retries > MAX_RETRIES {
            return Err(unsupported(format!("retries: at most {MAX_RETRIES}")));
        }
        if parsed.schema.as_ref().is_some_and(|schema| schema["type"] != "object") {
            return Err(Failure::new(
                "UNSUPPORTED_SCHEMA",
                "agent() option schema: its root must have type \"object\"",
            ));
        }
        Ok(parsed)
    }
}
