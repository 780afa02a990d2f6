//! Following one session's log: the stored events, then the live ones, with no gap and no repeat.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::broadcast;
use tokio::time::sleep;
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::log::Event;
use troupe_messages::session::{Logged, SessionError};

use crate::error::Result;
use crate::hub::Hub;

/// A reader that is more batches behind than this catches up from the store, so it costs no memory.
const BACKLOG: usize = 1024;
/// How often a shared store is asked for what other machines have written.
const POLL: Duration = Duration::from_millis(300);

type Batch = Arc<[Event]>;

#[derive(Default)]
pub(crate) struct Followers(Mutex<HashMap<SessionId, broadcast::Sender<Batch>>>);

impl Followers {
    pub(crate) fn pass_on(&self, logged: &Logged) {
        if let Some(followers) = self.0.lock().get(&logged.session) {
            let _ = followers.send(logged.events.clone());
        }
    }

    fn join(&self, id: &SessionId) -> broadcast::Receiver<Batch> {
        let mut followed = self.0.lock();
        followed.retain(|_, followers| followers.receiver_count() > 0);
        followed.entry(id.clone()).or_insert_with(|| broadcast::Sender::new(BACKLOG)).subscribe()
    }
}

pub(crate) struct Tail {
    hub: Arc<Hub>,
    id: SessionId,
    next: Seq,
    live: broadcast::Receiver<Batch>,
    behind: bool,
}

impl Tail {
    pub(crate) fn new(hub: Arc<Hub>, id: SessionId, from: Seq) -> Self {
        Self { live: hub.followers.join(&id), hub, id, next: from, behind: true }
    }

    /// The next events. The first call gives all that are stored, which may be none. It is cancel safe.
    pub(crate) async fn next(&mut self) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        while !self.behind && events.is_empty() {
            let first = tokio::select! {
                first = self.live.recv() => first.ok(),
                () = sleep(POLL), if self.hub.is_shared() => {
                    events = self.stored().await?;
                    continue;
                }
            };
            self.take(first, &mut events);
            while !self.behind && !self.live.is_empty() {
                let more = self.live.try_recv().ok();
                self.take(more, &mut events);
            }
        }
        if events.is_empty() {
            self.hub.settle(&self.id).await?;
            events = self.stored().await?;
            self.behind = false;
        }
        Ok(events)
    }

    async fn stored(&mut self) -> Result<Vec<Event>> {
        let events = match self.hub.sessions().await?.read(&self.id, self.next).await {
            // A subagent has no log while it is queued.
            Err(SessionError::NotFound(_)) => Vec::new(),
            read => read?,
        };
        self.next = events.last().map_or(self.next, |event| event.seq + 1);
        Ok(events)
    }

    fn take(&mut self, batch: Option<Batch>, events: &mut Vec<Event>) {
        let Some(batch) = batch.filter(|batch| batch.first().is_none_or(|first| first.seq <= self.next)) else {
            self.behind = true;
            return;
        };
        events.extend(batch.iter().filter(|event| event.seq >= self.next).cloned());
        self.next = events.last().map_or(self.next, |event| event.seq + 1);
    }
}
