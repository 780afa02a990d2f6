//! How requests fail.

use std::time::Duration;

use derive_new::new;
use serde::{Deserialize, Serialize};

/// Why a request or a turn failed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new, thiserror::Error)]
#[error("{code}: {message}")]
#[non_exhaustive]
pub struct Failure {
    /// One of [`code`], or a plugin's own.
    #[new(into)]
    pub code: String,
    /// The cause and, where there is one, the remedy, for a person.
    #[new(into)]
    pub message: String,
    /// The HTTP status, if there was one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub status: Option<u16>,
    /// How long the provider asked us to wait.
    #[serde(skip)]
    #[new(default)]
    pub retry_after: Option<Duration>,
}

/// The codes of a [`Failure`] that more than one plugin acts on.
pub mod code {
    /// The key was refused, or cannot be used.
    pub const AUTH: &str = "AUTH";
    /// The account has no credit left, so waiting will not help.
    pub const QUOTA: &str = "QUOTA";
    /// The provider wants fewer requests for now.
    pub const RATE_LIMIT: &str = "RATE_LIMIT";
    /// The provider failed or is overloaded.
    pub const SERVER: &str = "SERVER";
    /// The connection could not be made, or broke.
    pub const TRANSPORT: &str = "TRANSPORT";
    /// The provider was silent for too long.
    pub const TIMEOUT: &str = "TIMEOUT";
    /// The reply ended without a finish.
    pub const STREAM_CLOSED: &str = "STREAM_CLOSED";
    /// The reply finished without any content.
    pub const EMPTY_RESPONSE: &str = "EMPTY_RESPONSE";
    /// The same request would be refused again.
    pub const INVALID_REQUEST: &str = "INVALID_REQUEST";
    /// The request is too long for the model.
    pub const CONTEXT_WINDOW_EXCEEDED: &str = "CONTEXT_WINDOW_EXCEEDED";
    /// The request holds something that the log does not.
    pub const UNLOGGED_REQUEST: &str = "UNLOGGED_REQUEST";
    /// An actor crashed, or the process died, during the attempt.
    pub const CRASHED: &str = "CRASHED";
}
