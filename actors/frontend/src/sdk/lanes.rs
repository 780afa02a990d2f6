//! Keeps the requests for one session in order, while those for different sessions go on at once.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

/// For each session with requests in flight: the newest ticket's number, and news of its end.
type Tails = HashMap<String, (u64, oneshot::Receiver<()>)>;

#[derive(Default)]
pub(super) struct Lanes {
    tails: Arc<Mutex<Tails>>,
    issued: u64,
    /// Each request that is running holds a receiver.
    running: watch::Sender<()>,
}

/// A place in a lane. The next one's turn comes when it is dropped.
pub(super) struct Ticket {
    tails: Arc<Mutex<Tails>>,
    session: String,
    number: u64,
    ahead: Option<oneshot::Receiver<()>>,
    _done: oneshot::Sender<()>,
}

impl Lanes {
    /// Counts a request as running until the result is dropped.
    pub(super) fn enter(&self) -> watch::Receiver<()> {
        self.running.subscribe()
    }

    /// Waits until no request is running.
    pub(super) async fn drained(&self) {
        self.running.closed().await;
    }

    /// Joins the end of a session's lane.
    pub(super) fn join(&mut self, session: &str) -> Ticket {
        self.issued += 1;
        let (done, ended) = oneshot::channel();
        let ahead = self.tails.lock().insert(session.to_owned(), (self.issued, ended)).map(|(_, ended)| ended);
        Ticket { tails: self.tails.clone(), session: session.to_owned(), number: self.issued, ahead, _done: done }
    }
}

impl Ticket {
    /// Waits until the ticket ahead is dropped.
    pub(super) async fn turn(&mut self) {
        if let Some(ahead) = self.ahead.take() {
            let _ = ahead.await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut tails = self.tails.lock();
        if tails.get(&self.session).is_some_and(|(newest, _)| *newest == self.number) {
            tails.remove(&self.session);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_lane_holds_up_only_its_own_session_and_leaves_nothing_behind() {
        let mut lanes = Lanes::default();
        let (first, mut second, mut other) = (lanes.join("a"), lanes.join("a"), lanes.join("b"));
        assert!(other.turn().now_or_never().is_some());
        {
            let mut waiting = std::pin::pin!(second.turn());
            assert!(waiting.as_mut().now_or_never().is_none());
            drop(first);
            assert!(waiting.now_or_never().is_some());
        }
        drop((second, other));
        assert!(lanes.tails.lock().is_empty());
    }
}
