//! Small values beside the logs of a store that several processes share.

use async_trait::async_trait;
use derive_new::new;
use troupe_kernel::Service;

use crate::ids::SessionId;
use crate::store::WriteError;

/// Names a note.
#[derive(Debug, Clone, PartialEq, Eq, Hash, new)]
#[non_exhaustive]
pub struct NoteKey {
    /// The stored session that it belongs to, and is removed with. Without one it belongs to the whole store.
    pub session: Option<SessionId>,
    /// Tells it from that session's other notes.
    #[new(into)]
    pub name: String,
}

/// A note as it is stored.
#[derive(Debug, Clone, PartialEq, Eq, new)]
#[non_exhaustive]
pub struct Note {
    /// 1 at first, and one more with each change.
    pub version: u64,
    /// What it says.
    pub text: String,
}

/// Texts beside the logs that any process may change, where a log has one writer. Each call is one
/// statement and holds no lock afterwards, so a frozen process holds up no other.
#[async_trait]
pub trait Notes: Send + Sync {
    /// The note, if there is one.
    async fn read(&self, key: &NoteKey) -> Result<Option<Note>, WriteError>;

    /// Stores `text` if the note is still at `version`, where 0 means that there is none. Tells whether it was.
    async fn replace(&self, key: &NoteKey, version: u64, text: &str) -> Result<bool, WriteError>;

    /// Deletes the note, if there is one.
    async fn remove(&self, key: &NoteKey) -> Result<(), WriteError>;
}

impl Service for dyn Notes {
    const KEY: &'static str = "notes";
}
