//! The errors of the protocol.

use serde::Serialize;
use troupe_kernel::describe;
use troupe_messages::agent::AgentError;
use troupe_messages::session::SessionError;

/// JSON-RPC's own codes, then ours.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(into = "i32")]
pub(super) enum Code {
    Parse = -32700,
    InvalidRequest = -32600,
    UnknownMethod = -32601,
    InvalidParams = -32602,
    Internal = -32603,
    NotInitialized = -32000,
    NotFound = -32001,
    Exists = -32002,
    AlreadyOpen = -32003,
    InUse = -32004,
    Unreadable = -32005,
    Refused = -32006,
    TooLarge = -32007,
    NotOpen = -32008,
    Unavailable = -32009,
}

impl From<Code> for i32 {
    fn from(code: Code) -> Self {
        code as Self
    }
}

impl Code {
    pub(super) fn because(self, message: impl Into<String>) -> RpcError {
        RpcError { code: self, message: message.into() }
    }
}

/// The `error` of a response.
#[derive(Debug, PartialEq, Serialize)]
pub(super) struct RpcError {
    pub(super) code: Code,
    pub(super) message: String,
}

pub(super) type Result<T> = std::result::Result<T, RpcError>;

impl From<SessionError> for RpcError {
    fn from(error: SessionError) -> Self {
        let code = match error {
            SessionError::NotFound(_) => Code::NotFound,
            SessionError::Exists(id) => {
                return Code::Exists
                    .because(format!("session {id} already exists; use `session/resume`, or choose another id"));
            }
            SessionError::InUse { .. } => Code::InUse,
            SessionError::Invalid(_) => Code::InvalidParams,
            SessionError::Unreadable { .. } => Code::Unreadable,
            _ => Code::Internal,
        };
        code.because(describe(&error))
    }
}

impl From<AgentError> for RpcError {
    fn from(error: AgentError) -> Self {
        let code = match error {
            AgentError::Session(error) => return error.into(),
            AgentError::AlreadyOpen(_) => Code::AlreadyOpen,
            AgentError::Closed(_) => Code::NotOpen,
            AgentError::Refused(_) => Code::Refused,
            _ => Code::Internal,
        };
        code.because(describe(&error))
    }
}

impl From<troupe_kernel::Error> for RpcError {
    fn from(error: troupe_kernel::Error) -> Self {
        let absent = matches!(error, troupe_kernel::Error::NoService { .. });
        (if absent { Code::Unavailable } else { Code::Internal }).because(describe(&error))
    }
}

impl From<troupe_client::Error> for RpcError {
    fn from(error: troupe_client::Error) -> Self {
        match error {
            troupe_client::Error::Invalid(message) => Code::InvalidParams.because(message),
            troupe_client::Error::Agent(error) => error.into(),
            troupe_client::Error::Kernel(error) => error.into(),
        }
    }
}
