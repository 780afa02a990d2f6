//! An open session: the actor that orders its appends, and the handle that outlives its restarts.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use tokio::sync::oneshot;
use troupe_kernel::{Actor, Address, Ctx, Error, Fault, Reply};
use troupe_messages::ids::Seq;
use troupe_messages::log::{Event, Header, RecordType};
use troupe_messages::session::{Durability, SessionError, SessionLog, State, Update};
use troupe_messages::store::{Detail, Standing, Title, Writer};

use crate::fold::{Fold, Owed, Types, is_unfinished, standing};
use crate::outbox::{Ack, Outbox};
use crate::service::Directory;

/// What the handle and each life of the actor share.
struct Shared {
    header: Header,
    state: RwLock<State>,
    outbox: Arc<Outbox>,
    /// Appends wait here and not in the mailbox, which a stop would drop. Nothing once it has stopped.
    appends: Mutex<Option<VecDeque<Append>>>,
}

struct Append {
    update: Update,
    durability: Durability,
    ack: Ack,
}

pub(crate) enum Message {
    /// An append is waiting.
    Append,
    /// Write what is buffered, for a reader of the store.
    Flush(Reply<()>),
}

pub(crate) struct SessionActor {
    ctx: Ctx,
    shared: Arc<Shared>,
    fold: Fold,
    owed: Option<Box<Owed>>,
}

pub(crate) struct Handle {
    shared: Arc<Shared>,
    actor: Address<SessionActor>,
}

/// Dropped when the actor's cell ends for good, however it does.
struct Lease {
    shared: Arc<Shared>,
    directory: Arc<Directory>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.directory.open.remove(&self.shared.header.id);
        let unanswered = self.shared.appends.lock().take();
        drop(unanswered);
        self.shared.outbox.close();
    }
}

/// Starts the actor of a session whose log has been folded, as a child of `owner`.
pub(crate) fn spawn(
    directory: &Arc<Directory>,
    owner: &Ctx,
    header: Header,
    (fold, state): (Fold, State),
    writer: Box<dyn Writer>,
) -> Handle {
    let outbox = Outbox::new(header.id.clone(), owner.clone(), writer, standing(&state));
    let shared = Arc::new(Shared { header, state: RwLock::new(state), outbox, appends: Mutex::new(Some([].into())) });
    let lease = Lease { shared: shared.clone(), directory: directory.clone() };
    let mut first = Some(Box::new(fold));
    let actor = owner.spawn("session", move |ctx| {
        let lease = &lease;
        let (first, shared, directory) = (first.take(), lease.shared.clone(), lease.directory.clone());
        async move {
            let fold = match first {
                Some(fold) => *fold,
                None => Box::pin(rebuild(&shared, &directory)).await?,
            };
            Ok(SessionActor { ctx, shared, fold, owed: None })
        }
    });
    let id = &shared.header.id;
    directory.open.insert(id.clone(), actor.clone());
    if shared.appends.lock().is_none() {
        directory.open.remove(id); // The owner had ended, and the actor with it.
    }
    Handle { shared, actor }
}

/// A crash may have left the state half changed, so it is derived anew from what the store holds.
async fn rebuild(shared: &Shared, directory: &Directory) -> Result<Fold, Fault> {
    shared.outbox.flush(Durability::Buffered).await?;
    let mut stored = directory.store().await?.read(&shared.header.id, Detail::WithoutChunks).await?;
    if let Some(damage) = stored.damage.take() {
        return Err(SessionError::Unreadable { id: stored.header.id, reason: damage }.into());
    }
    let (fold, state) = directory.fold(stored, None, None).await?;
    *shared.state.write() = state;
    Ok(fold)
}

impl SessionActor {
    /// Handles the oldest waiting append, if there is one.
    fn append_next(&mut self) -> Option<()> {
        let Append { update, durability, ack } = self.shared.appends.lock().as_mut()?.pop_front()?;
        let Shared { state, outbox, .. } = &*self.shared;
        let (first, drafts) = {
            let state = state.read();
            (state.next_seq, update(&state))
        };
        let admitted = match outbox.failure() {
            Some(failure) => Err(failure),
            None => self.fold.admit(drafts, Types::With(&self.ctx.entries::<RecordType>())),
        };
        match admitted {
            Ok(admitted) => {
                let events = admitted.apply(&mut state.write());
                let title = events.iter().rev().find_map(Event::parse::<Title>);
                let unfinished = is_unfinished(&state.read(), &mut self.owed);
                let restand = |standing: &mut Standing| {
                    standing.unfinished = unfinished;
                    standing.title = title.map(|title| title.title.into()).or(standing.title.take());
                };
                outbox.push(events, restand, durability, (ack, first));
            }
            Err(error) => drop(ack.send(Err(error))),
        }
        Some(())
    }
}

/// Writes what is buffered, but does not wait for a full disk.
async fn try_flush(outbox: Arc<Outbox>, durability: Durability) {
    tokio::select! {
        biased;
        _ = outbox.flush(durability) => {}
        () = outbox.paused() => {}
    }
}

impl Actor for SessionActor {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Append => _ = self.append_next(),
            Message::Flush(reply) => {
                self.ctx.reply_with(reply, try_flush(self.shared.outbox.clone(), Durability::Buffered));
            }
        }
    }

    async fn stopped(mut self) {
        while self.append_next().is_some() {}
        try_flush(self.shared.outbox.clone(), Durability::Synced).await;
    }
}

impl SessionLog for Handle {
    fn header(&self) -> &Header {
        &self.shared.header
    }

    fn state(&self) -> RwLockReadGuard<'_, State> {
        // Recursive, so that a reader that calls another cannot deadlock with a waiting append.
        self.shared.state.read_recursive()
    }

    fn update(&self, durability: Durability, update: Update) -> BoxFuture<'static, Result<Seq, SessionError>> {
        let (ack, answer) = oneshot::channel();
        if let Some(appends) = &mut *self.shared.appends.lock() {
            appends.push_back(Append { update, durability, ack });
        }
        self.actor.tell(Message::Append);
        let cell = self.actor.cell().clone();
        answer.map(move |answer| answer.unwrap_or_else(|_| Err(Error::Gone { actor: cell.path() }.into()))).boxed()
    }
}
