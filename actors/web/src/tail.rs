//! Following one session's log: the stored events, then the live ones, with no gap and no repeat.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::broadcast;
use tokio::time::sleep;
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::log::Event;
use troupe_messages::session::SessionError;

use crate::backend::Backend;
use crate::error::Result;
use crate::hub::{Batch, Message};

/// How often a shared store is asked for what other machines have written.
const POLL: Duration = Duration::from_millis(300);

pub(crate) struct Tail {
    backend: Arc<Backend>,
    id: SessionId,
    next: Seq,
    /// Nothing at first, and again once it has missed a batch.
    live: Option<broadcast::Receiver<Batch>>,
}

impl Tail {
    pub(crate) fn new(backend: Arc<Backend>, id: SessionId, from: Seq) -> Self {
        Self { backend, id, next: from, live: None }
    }

    /// The next events. The first call gives all that are stored, which may be none.
    pub(crate) async fn next(&mut self) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        while let Some(live) = self.live.as_mut().filter(|live| events.is_empty() || !live.is_empty()) {
            tokio::select! {
                batch = live.recv() => self.take(batch.ok(), &mut events),
                () = sleep(POLL), if self.backend.client.is_store_shared() => events.extend(self.stored().await?),
            }
        }
        if events.is_empty() {
            // Following starts before the read, so there is no gap.
            self.live = Some(self.backend.hub.ask(|reply| Message::Follow(self.id.clone(), reply)).await?);
            self.backend.flush(&self.id).await;
            events = self.stored().await?;
        }
        Ok(events)
    }

    async fn stored(&mut self) -> Result<Vec<Event>> {
        let events = match self.backend.client.sessions().await?.read(&self.id, self.next).await {
            // A subagent has no log while it is queued.
            Err(SessionError::NotFound(_)) => Vec::new(),
            read => read?,
        };
        self.next = events.last().map_or(self.next, |event| event.seq + 1);
        Ok(events)
    }

    fn take(&mut self, batch: Option<Batch>, events: &mut Vec<Event>) {
        let Some(batch) = batch.filter(|batch| batch.first().is_none_or(|first| first.seq <= self.next)) else {
            self.live = None;
            return;
        };
        events.extend(batch.iter().filter(|event| event.seq >= self.next).cloned());
        self.next = events.last().map_or(self.next, |event| event.seq + 1);
    }
}
