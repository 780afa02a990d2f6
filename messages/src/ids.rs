//! Identifiers. Each is a string that is cheap to clone.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            /// A new id: a random UUID.
            pub fn random() -> Self {
                Self(uuid::Uuid::new_v4().hyphenated().encode_lower(&mut uuid::Uuid::encode_buffer())[..].into())
            }

            /// The id as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(id: &str) -> Self {
                Self(id.into())
            }
        }

        impl From<String> for $name {
            fn from(id: String) -> Self {
                Self(id.into())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

id!(
    /// Names a session, and the agent that runs it.
    SessionId
);
id!(
    /// Names a message. An inbox takes each id once, so a derived id makes a resend harmless.
    MessageId
);
id!(
    /// Pairs a tool call with its result. Unique within a session.
    CallId
);
id!(
    /// Names one run of a workflow.
    RunId
);

/// An event's position in its log, gapless from 0.
pub type Seq = u64;
