//! The summaries of logs, kept current from live events, so that a tree of a thousand agents is read from disk once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use troupe_client::Summary;
use troupe_kernel::Reply;
use troupe_messages::ids::SessionId;
use troupe_messages::log::Event;

use crate::error::Result;

/// Past this many, all are forgotten. It is several of the largest trees that the defaults allow.
const MAX_CACHED: usize = 20_000;

#[derive(Default)]
pub(super) struct Summaries {
    cached: HashMap<SessionId, Cached>,
    reads: HashMap<SessionId, Read>,
}

struct Cached {
    summary: Arc<Summary>,
    read_at: Instant,
}

/// A log that is being read.
#[derive(Default)]
struct Read {
    /// The events that came meanwhile.
    missed: Vec<Arc<[Event]>>,
    waiting: Vec<Reply<Result<Arc<Summary>>>>,
}

impl Summaries {
    /// The summary, if its log was read from the store less than `max_age` ago.
    pub(super) fn get(&self, id: &SessionId, max_age: Duration) -> Option<Arc<Summary>> {
        self.cached.get(id).filter(|cached| cached.read_at.elapsed() < max_age).map(|cached| cached.summary.clone())
    }

    pub(super) fn clear(&mut self) {
        self.cached.clear();
    }

    pub(super) fn apply(&mut self, id: &SessionId, events: Arc<[Event]>) {
        match self.cached.get_mut(id) {
            Some(cached) if cached.summary.is_followed_by(&events) => Arc::make_mut(&mut cached.summary).apply(&events),
            // Another process has written to the log, or made it anew.
            _ => drop(self.cached.remove(id)),
        }
        if let Some(read) = self.reads.get_mut(id) {
            read.missed.push(events);
        }
    }

    /// Answers `reply` when the log has been read. True if no read is under way, so the caller must start one.
    pub(super) fn wait_for_read(&mut self, id: SessionId, reply: Reply<Result<Arc<Summary>>>) -> bool {
        let read = self.reads.entry(id).or_default();
        read.waiting.push(reply);
        read.waiting.len() == 1
    }

    pub(super) fn finish_read(&mut self, id: SessionId, mut result: Result<Arc<Summary>>) {
        let Read { missed, waiting } = self.reads.remove(&id).unwrap_or_default();
        if let Ok(summary) = &mut result {
            for events in missed {
                Arc::make_mut(summary).apply(&events);
            }
            if self.cached.len() >= MAX_CACHED {
                self.cached.clear();
            }
            self.cached.insert(id, Cached { summary: summary.clone(), read_at: Instant::now() });
        }
        for reply in waiting {
            let _ = reply.send(result.clone());
        }
    }
}
