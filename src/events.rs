//! Log events as a stream, for code outside the actor system.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::Stream;
use tokio::sync::mpsc;
use troupe_kernel::{Actor, Address, Ctx, OnLimit, Spec};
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

/// The last item of a stream whose reader was too slow, or whose source crashed. The log has all that it missed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the reader has missed events, as when it is {BACKLOG} behind; subscribe again, and read them from the log")]
#[non_exhaustive]
pub struct Lagged;

/// Events, in order within each session and without gaps. It ends at shutdown, or after a [`Lagged`].
#[must_use]
pub struct Events {
    receiver: mpsc::Receiver<Item>,
    hub: Address<Hub>,
    topic: Topic,
}

impl Events {
    pub(crate) fn subscribe(hub: &Address<Hub>, topic: Topic) -> Self {
        // The last place is kept for a `Lagged`.
        let (sender, receiver) = mpsc::channel(BACKLOG + 1);
        hub.tell(Message::Subscribe(topic.clone(), sender));
        Self { receiver, hub: hub.clone(), topic }
    }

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
        self.receiver.poll_recv(task)
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.receiver.close();
        self.hub.tell(Message::Unsubscribed(self.topic.take()));
    }
}

/// One session, or all.
type Topic = Option<SessionId>;
type Item = Result<SessionEvent, Lagged>;

pub(crate) enum Message {
    Subscribe(Topic, mpsc::Sender<Item>),
    Unsubscribed(Topic),
    Logged(SessionId, Arc<[Event]>),
}

/// One listener for all readers, so that an event costs the same however many watch other sessions.
#[derive(Default)]
pub(crate) struct Hub {
    readers: HashMap<Topic, Vec<mpsc::Sender<Item>>>,
}

impl Hub {
    pub(crate) fn spawn(root: &Ctx) -> Address<Self> {
        let spec = Spec::new("events").on_limit(OnLimit::Persist).drain();
        let hub = root.spawn(spec, |_| async { Ok(Self::default()) });
        let address = hub.clone();
        root.on(move |logged: &Logged| address.tell(Message::Logged(logged.session.clone(), logged.events.clone())));
        hub
    }

    fn retain(&mut self, topic: &Topic, keep: impl FnMut(&mpsc::Sender<Item>) -> bool) {
        let Some(readers) = self.readers.get_mut(topic) else { return };
        readers.retain(keep);
        if readers.is_empty() {
            self.readers.remove(topic);
        }
    }
}

impl Actor for Hub {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Subscribe(topic, reader) => self.readers.entry(topic).or_default().push(reader),
            Message::Unsubscribed(topic) => self.retain(&topic, |reader| !reader.is_closed()),
            Message::Logged(session, events) => {
                for topic in [None, Some(session.clone())] {
                    self.retain(&topic, |reader| events.iter().all(|event| deliver(reader, &session, event)));
                }
            }
        }
    }

    async fn stopped(mut self) {
        self.readers.clear();
    }
}

/// Any readers that are left have lost their hub to a crash, which must not look like a shutdown.
impl Drop for Hub {
    fn drop(&mut self) {
        for reader in self.readers.values().flatten() {
            let _ = reader.try_send(Err(Lagged));
        }
    }
}

/// False if this reader is to get no more.
fn deliver(reader: &mpsc::Sender<Item>, session: &SessionId, event: &Event) -> bool {
    if reader.capacity() <= 1 {
        let _ = reader.try_send(Err(Lagged));
        return false;
    }
    reader.try_send(Ok(SessionEvent { session: session.clone(), event: event.clone() })).is_ok()
}
