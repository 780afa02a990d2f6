//! How a request fails.

use std::fmt;

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, ResponseError};
use serde_json::json;
use troupe_kernel::describe;
use troupe_messages::agent::AgentError;
use troupe_messages::session::SessionError;

pub(crate) type Result<T> = std::result::Result<T, Problem>;

/// A status, a code for programs and a message for people.
#[derive(Debug, Clone)]
pub(crate) struct Problem {
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl Problem {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl fmt::Display) -> Self {
        Self { status, code, message: message.to_string() }
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "INVALID", message)
    }

    pub(crate) fn not_found(message: impl fmt::Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, "NOT_FOUND", message)
    }

    pub(crate) fn conflict(message: impl fmt::Display) -> Self {
        Self::new(StatusCode::CONFLICT, "CONFLICT", message)
    }

    pub(crate) fn internal(message: impl fmt::Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL", message)
    }

    pub(crate) fn is_internal(&self) -> bool {
        self.status == StatusCode::INTERNAL_SERVER_ERROR
    }

    pub(crate) fn body(&self) -> serde_json::Value {
        json!({"error": {"code": self.code, "message": self.message}})
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Problem {}

impl ResponseError for Problem {
    fn status_code(&self) -> StatusCode {
        self.status
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status);
        if self.status == StatusCode::UNAUTHORIZED {
            response.insert_header(("www-authenticate", "Bearer"));
        }
        response.json(self.body())
    }
}

impl From<troupe_kernel::Error> for Problem {
    fn from(error: troupe_kernel::Error) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "UNAVAILABLE", error)
    }
}

impl From<SessionError> for Problem {
    fn from(error: SessionError) -> Self {
        match error {
            SessionError::NotFound(id) => Self::not_found(format!("there is no session {id}")),
            SessionError::Exists(_) | SessionError::InUse { .. } => Self::conflict(error),
            SessionError::Invalid(_) => Self::invalid(error),
            SessionError::Gone(error) => error.into(),
            _ => Self::internal(describe(&error)),
        }
    }
}

impl From<AgentError> for Problem {
    fn from(error: AgentError) -> Self {
        match error {
            AgentError::Session(error) => error.into(),
            AgentError::AlreadyOpen(_) | AgentError::Closed(_) | AgentError::Refused(_) => Self::conflict(error),
            _ => Self::internal(describe(&error)),
        }
    }
}

impl From<troupe_client::Error> for Problem {
    fn from(error: troupe_client::Error) -> Self {
        match error {
            troupe_client::Error::Invalid(reason) => Self::invalid(reason),
            troupe_client::Error::Agent(error) => error.into(),
            troupe_client::Error::Kernel(error) => error.into(),
        }
    }
}

impl From<actix_web::error::BlockingError> for Problem {
    fn from(error: actix_web::error::BlockingError) -> Self {
        Self::internal(error)
    }
}
