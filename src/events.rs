//! Log events as a stream, for code outside the actor system.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::task::{Context, Poll, ready};

use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, error::TrySendError};
use troupe_kernel::Ctx;
use troupe_messages::ids::SessionId;
use troupe_messages::log::Event;
use troupe_messages::session::Logged;

/// How many events may wait for one reader. Room is allocated only as they come.
const BACKLOG: usize = 16_384;

/// One line of one session's log. It is also an actix message.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct SessionEvent {
    /// Whose log it is in.
    pub session: SessionId,
    /// The line. [`Event::parse`] gives it a type.
    pub event: Event,
}

impl actix::Message for SessionEvent {
    type Result = ();
}

/// The last item of a stream whose reader was too slow. The log has all that it missed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the reader fell {BACKLOG} events behind; subscribe again, and read what it missed from the log")]
#[non_exhaustive]
pub struct Lagged;

/// Events, in order within each session and without gaps. It ends at shutdown, or after a [`Lagged`].
#[must_use]
pub struct Events {
    receiver: mpsc::Receiver<SessionEvent>,
    lagged: Arc<AtomicBool>,
    hub: Arc<Hub>,
    topic: Topic,
}

impl Events {
    /// The next event. The same as the `Stream` gives, without the import.
    pub async fn recv(&mut self) -> Option<Result<SessionEvent, Lagged>> {
        futures::StreamExt::next(self).await
    }

    /// Hands each event to an actor of the host's own actix system, until either side ends.
    pub async fn forward(mut self, recipient: actix::Recipient<SessionEvent>) -> Result<(), Lagged> {
        while let Some(event) = self.recv().await {
            if recipient.send(event?).await.is_err() {
                break;
            }
        }
        Ok(())
    }
}

impl Stream for Events {
    type Item = Result<SessionEvent, Lagged>;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let event = ready!(self.receiver.poll_recv(task));
        Poll::Ready(event.map(Ok).or_else(|| self.lagged.swap(false, Ordering::Relaxed).then_some(Err(Lagged))))
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.receiver.close();
        self.hub.retain(&self.topic, |reader| !reader.sender.is_closed());
    }
}

/// One session, or all.
type Topic = Option<SessionId>;

/// One listener for all readers, so that an event costs the same however many watch other sessions.
pub(crate) struct Hub {
    listening: Once,
    /// Nothing once the runtime has stopped.
    readers: Mutex<Option<HashMap<Topic, Vec<Reader>>>>,
}

struct Reader {
    sender: mpsc::Sender<SessionEvent>,
    lagged: Arc<AtomicBool>,
}

impl Default for Hub {
    fn default() -> Self {
        Self { listening: Once::new(), readers: Mutex::new(Some(HashMap::new())) }
    }
}

impl Hub {
    pub(crate) fn subscribe(self: &Arc<Self>, root: &Ctx, topic: Topic) -> Events {
        struct EndStreams(Arc<Hub>);

        impl Drop for EndStreams {
            fn drop(&mut self) {
                self.0.readers.lock().take();
            }
        }

        self.listening.call_once(|| {
            let hub = self.clone();
            root.keep(EndStreams(hub.clone()));
            root.on(move |logged: &Logged| {
                for topic in [None, Some(logged.session.clone())] {
                    hub.retain(&topic, |reader| reader.take(logged));
                }
            });
        });
        let (sender, receiver) = mpsc::channel(BACKLOG);
        let lagged = Arc::new(AtomicBool::new(false));
        if let Some(readers) = &mut *self.readers.lock() {
            readers.entry(topic.clone()).or_default().push(Reader { sender, lagged: lagged.clone() });
        }
        Events { receiver, lagged, hub: self.clone(), topic }
    }

    fn retain(&self, topic: &Topic, keep: impl FnMut(&Reader) -> bool) {
        if let Some(topics) = &mut *self.readers.lock()
            && let Some(readers) = topics.get_mut(topic)
        {
            readers.retain(keep);
            if readers.is_empty() {
                topics.remove(topic);
            }
        }
    }
}

impl Reader {
    /// False if this reader is to get no more.
    fn take(&self, logged: &Logged) -> bool {
        logged.events.iter().all(|event| {
            let sent = self.sender.try_send(SessionEvent { session: logged.session.clone(), event: event.clone() });
            self.lagged.store(matches!(sent, Err(TrySendError::Full(_))), Ordering::Relaxed);
            sent.is_ok()
        })
    }
}
