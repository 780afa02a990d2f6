//! A host's actor as a tool.

use std::time::Duration;

use actix::Recipient;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use troupe_messages::tools::{Call, Output, Tool, ToolError};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// A tool whose calls are messages to one of the host's actors. The message's type gives the tool's schema, as with
/// [`Tool::new`], and the handler's result is the call's.
///
/// A call fails if the actor has stopped, or stops before it answers. It may take 10 minutes, unless
/// [`Tool::timeout`] says otherwise.
pub fn tool<M, O, E>(name: &str, description: &str, recipient: Recipient<M>) -> Tool
where
    M: actix::Message<Result = Result<O, E>> + DeserializeOwned + JsonSchema + Send + 'static,
    O: Into<Output> + Send + 'static,
    E: Into<ToolError> + Send + 'static,
{
    Tool::new(name, description, move |message, call| send(recipient.clone(), message, call)).timeout(DEFAULT_TIMEOUT)
}

async fn send<M, O, E>(recipient: Recipient<M>, message: M, call: Call) -> Result<O, ToolError>
where
    M: actix::Message<Result = Result<O, E>> + Send + 'static,
    O: Send,
    E: Into<ToolError> + Send,
{
    let stopped = || ToolError::new("ACTOR_STOPPED", "the actor behind this tool stopped before it answered");
    tokio::select! {
        biased;
        result = recipient.send(message) => result.map_err(|_| stopped())?.map_err(Into::into),
        // actix can strand a message that is sent just as a mailbox closes.
        () = super::disconnected(&recipient) => Err(stopped()),
        () = call.cancel.cancelled() => Err(ToolError::new("ABORTED", "the call was cancelled; it may have taken effect")),
    }
}
