//! The messages that a plugin sends.

use serde::Deserialize;
use serde_json::Value;
use troupe_kernel::{Fault, Reply};

#[derive(Deserialize)]
pub(super) struct Incoming {
    pub(super) id: Option<Value>,
    pub(super) method: Option<String>,
    #[serde(default)]
    pub(super) params: Value,
    #[serde(default)]
    pub(super) result: Value,
    pub(super) error: Option<RpcError>,
}

/// An error that the plugin answered with.
#[derive(Debug, Deserialize, thiserror::Error)]
#[error("{message}")]
pub(super) struct RpcError {
    message: String,
    #[serde(default)]
    data: Value,
}

impl RpcError {
    pub(super) fn new(message: String) -> Self {
        Self { message, data: Value::Null }
    }

    /// The code that the plugin gave it.
    pub(super) fn code(&self) -> Option<&str> {
        self.data["code"].as_str()
    }
}

/// A request or a notification from the plugin. A request that is dropped is answered as cancelled.
pub(super) struct Callback {
    pub(super) method: String,
    pub(super) params: Value,
    pub(super) reply: Option<Reply<Result<Value, Fault>>>,
}

impl Callback {
    pub(super) fn answer(self, answer: Result<Value, Fault>) {
        match (self.reply, answer) {
            (Some(reply), answer) => drop(reply.send(answer)),
            (None, Err(fault)) => tracing::warn!("a plugin's `{}` failed: {fault}", self.method),
            (None, Ok(_)) => {}
        }
    }

    pub(super) fn refuse(self) {
        let message = format!("there is no method `{}` here", self.method);
        self.answer(Err(message.into()));
    }
}

/// What a plugin does next about one of troupe's requests.
pub(super) enum Step {
    Callback(Callback),
    Done(Result<Value, RpcError>),
}
