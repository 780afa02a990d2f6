//! A fleet of workers, as the plugins on one of them see it. On a single machine neither service exists.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use derive_new::new;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use troupe_kernel::{Fault, Service};

use crate::agent::{Agent, Guard};
use crate::content::Message;
use crate::ids::SessionId;
use crate::records::Cause;
use crate::store::WriteError;
use crate::subagent::WorktreeResult;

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

/// Where a new child will run.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Site {
    /// On its parent's worker, as on a single machine.
    Beside,
    /// On any worker, since all of them see its workspace.
    Anywhere,
    /// On any worker, in a checkout of its own at this path.
    Checkout(PathBuf),
}

/// What a placed child is told.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Order {
    /// A message, for its next step.
    Steer(Box<Message>),
    /// To go on with the turn that a budget cut short.
    Continue,
    /// To stop, with all below it.
    Cancel(Cause),
}

/// Work for a child whose session is stored and closed, or open on another worker.
#[derive(Debug, Clone, new)]
#[non_exhaustive]
pub struct Errand {
    /// Its session.
    pub child: SessionId,
    /// Each under a name of its own, so that a repeat has no effect.
    pub orders: Vec<(String, Order)>,
    /// Counted from when a worker takes it up.
    pub timeout: Option<Duration>,
}

/// What a placed child's log does not say of its end.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Returned {
    /// Why it was stopped, if it was.
    pub stopped: Option<Cause>,
    /// What it left in a [`Site::Checkout`].
    pub worktree: Option<WorktreeResult>,
}

/// Changes a note's text, which is empty if there is no note. It runs again if another writer came first.
pub type Amendment = Box<dyn FnMut(&mut String) -> Result<(), Fault> + Send>;

/// Places children on other workers, and keeps what a tree must agree on across them.
#[async_trait]
pub trait Fleet: Send + Sync {
    /// For a child that was placed on this worker, what takes the place of its parent: an agent that
    /// has the parent's header and settings, passes steering on, runs nothing and stores nothing.
    fn stand_in(&self, child: &SessionId) -> Option<Agent>;

    /// Whether `agent` is such a stand-in, or one above it.
    fn is_stand_in(&self, agent: &Agent) -> bool;

    /// Where a new child of `parent` will run, given whether it wants a worktree.
    fn site(&self, parent: &Agent, child: &SessionId, worktree: bool) -> Site;

    /// Has a worker take the child up, unless one has. It returns once the orders cannot be lost,
    /// with the wait for the child to be quiet. Dropping that does not stop the child.
    async fn send(&self, parent: &Agent, errand: Errand) -> Result<BoxFuture<'static, Result<Returned, Fault>>, Fault>;

    /// While the guard lives, `agent` waits for others and holds none of this worker's slots.
    fn step_aside(&self, agent: &Agent) -> Guard;

    /// Applies `change` to a note, outwaiting any outage. It is queued by this call, so changes to
    /// one note keep their order, and dropping the future does not undo it.
    fn amend_text(&self, key: NoteKey, change: Amendment) -> BoxFuture<'static, Result<(), Fault>>;
}

impl dyn Fleet {
    /// As [`Fleet::amend_text`], for a note that is a `T` in JSON. Gives what `change` last gave.
    pub fn amend<T, R>(
        &self,
        key: NoteKey,
        mut change: impl FnMut(&mut T) -> R + Send + 'static,
    ) -> BoxFuture<'static, Result<R, Fault>>
    where
        T: Default + Serialize + DeserializeOwned,
        R: Send + 'static,
    {
        let given = Arc::new(Mutex::new(None));
        let answer = given.clone();
        let amendment = move |text: &mut String| {
            let mut value = if text.is_empty() { T::default() } else { serde_json::from_str(text)? };
            *given.lock() = Some(change(&mut value));
            *text = serde_json::to_string(&value)?;
            Ok(())
        };
        let take = move |()| answer.lock().take().ok_or_else(|| "the change to a note was never applied".into());
        self.amend_text(key, Box::new(amendment)).map(|amended| amended.and_then(take)).boxed()
    }
}

impl Service for dyn Fleet {
    const KEY: &'static str = "fleet";
}
