//! The `sessions` service: the rules of a log, over whichever store is provided.

use std::sync::Arc;

use async_trait::async_trait;
use dashmap::DashMap;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::runtime::Handle;
use troupe_kernel::{Address, Ctx, Entries, Fault, Plugin};
use troupe_messages::content::{Message, Source};
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::log::{Draft, Event, Header, RecordType};
use troupe_messages::records::{EndSeed, InboxSpliced, Queue, ToolCalled, TurnEnd, TurnStart};
use troupe_messages::session::{Durability, Query, Session, SessionError, Sessions, State, Summary};
use troupe_messages::store::{Batch, Detail, Salvaged, Store, Stored};

use crate::actor::{self, SessionActor};
use crate::fold::{Fold, Types, standing};
use crate::import;

/// Provides [`Sessions`].
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SessionPlugin {}

impl Plugin for SessionPlugin {
    const NAME: &'static str = "session";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let directory = Directory { ctx: ctx.clone(), runtime: Handle::current(), open: DashMap::new() };
        Ok(ctx.provide::<dyn Sessions>(Arc::new(Service(Arc::new(directory))))?)
    }
}

pub(crate) struct Directory {
    ctx: Ctx,
    runtime: Handle,
    /// The sessions that are open here, whose latest events the store may not have yet.
    pub(crate) open: DashMap<SessionId, Address<SessionActor>>,
}

impl Directory {
    /// Looked up at each use and not injected, so that a restart of the store unloads nothing else.
    pub(crate) async fn store(&self) -> Result<Arc<dyn Store>, SessionError> {
        Ok(self.ctx.await_service::<dyn Store>().await?)
    }

    /// Folds off the arbiters. With `registered`, types that nobody knows are refused.
    pub(crate) async fn fold(
        &self,
        stored: Stored,
        through: Option<Seq>,
        registered: Option<Entries<RecordType>>,
    ) -> Result<(Fold, State), SessionError> {
        let fold = move || Fold::load(&stored, through, registered.as_ref().map_or(Types::Any, Types::With));
        self.runtime.spawn_blocking(fold).await.map_err(|error| SessionError::Store(error.into()))?
    }

    /// Without a seq to start from, chunks may be left out.
    async fn read(&self, id: &SessionId, from: Option<Seq>) -> Result<Stored, SessionError> {
        let actor = self.open.get(id).map(|actor| actor.clone());
        if let Some(actor) = actor {
            let _ = actor.ask(actor::Message::Flush).await;
        }
        let store = self.store().await?;
        let stored = match from {
            Some(from) => store.read_from(id, from).await?,
            None => store.read(id, Detail::WithoutChunks).await?,
        };
        if let Some(damage) = &stored.damage {
            tracing::warn!("the log of session {id} is damaged: {damage}");
        }
        Ok(stored)
    }
}

struct Service(Arc<Directory>);

#[async_trait]
impl Sessions for Service {
    async fn create(&self, owner: &Ctx, header: Header) -> Result<Session, SessionError> {
        check(&header)?;
        let writer = self.0.store().await?.create(header.clone()).await?;
        Ok(Session::new(Arc::new(actor::spawn(&self.0, owner, header, Default::default(), writer))))
    }

    async fn open(&self, owner: &Ctx, id: &SessionId) -> Result<Session, SessionError> {
        let (stored, writer) = self.0.store().await?.open(id).await?;
        let (header, salvaged) = (stored.header.clone(), stored.events.last().is_some_and(Event::is::<Salvaged>));
        let folded = self.0.fold(stored, None, Some(owner.entries())).await?;
        let session = Session::new(Arc::new(actor::spawn(&self.0, owner, header, folded, writer)));
        if salvaged {
            session.update(Durability::Buffered, Box::new(after_salvage)).await?;
        }
        Ok(session)
    }

    async fn fork(&self, from: &SessionId, turn: Option<u32>, mut header: Header) -> Result<(), SessionError> {
        check(&header)?;
        header.is_seeded = true;
        header.parent_session.get_or_insert_with(|| from.clone());
        let mut stored = self.0.read(from, None).await?;
        let inherited = closed_prefix(&stored, turn)?;
        stored.next_seq = inherited;
        let (mut fold, mut state) = self.0.fold(stored, None, None).await?;

        let queues = [(Queue::NextTurn, state.next_turn.len()), (Queue::NextStep, state.next_step.len())];
        let emptied = queues.into_iter().filter(|(_, queued)| *queued > 0);
        let emptied = emptied.map(|(queue, queued)| InboxSpliced::new(queue, 0, queued, Vec::new()).into());
        let own = fold.admit(emptied.chain([EndSeed::new(true).into()]).collect(), Types::Shipped)?.apply(&mut state);
        let own = Batch::new(vec![own.into()], standing(&state), Durability::Synced);
        self.0.store().await?.fork(from, inherited, header, own).await
    }

    async fn header(&self, id: &SessionId) -> Result<Header, SessionError> {
        self.0.store().await?.header(id).await
    }

    async fn read(&self, id: &SessionId, from: Seq) -> Result<Vec<Event>, SessionError> {
        Ok(self.0.read(id, Some(from)).await?.events)
    }

    async fn inspect(&self, id: &SessionId, through: Option<Seq>) -> Result<State, SessionError> {
        let stored = self.0.read(id, None).await?;
        Ok(self.0.fold(stored, through, None).await?.1)
    }

    async fn list(&self, query: Query) -> Result<Vec<Summary>, SessionError> {
        self.0.store().await?.list(query).await
    }

    async fn remove(&self, id: &SessionId) -> Result<(), SessionError> {
        self.0.store().await?.remove(id).await
    }

    async fn import(&self, logs: Vec<Stored>) -> Result<Vec<u64>, SessionError> {
        let checked = self.0.runtime.spawn_blocking(|| import::check_all(logs)).await;
        let checked = checked.map_err(|error| SessionError::Store(error.into()))??;
        import::store_all(&*self.0.store().await?, checked).await
    }
}

pub(crate) fn check(header: &Header) -> Result<(), SessionError> {
    if header.id.as_str().is_empty() {
        return Err(SessionError::Invalid("a session id must not be empty".into()));
    }
    match header.cwd.to_str() {
        Some(_) => Ok(()),
        None => Err(SessionError::Invalid(format!("the workspace {:?} needs a name in UTF-8", header.cwd))),
    }
}

/// How many events a fork inherits: all before the first turn that is open or comes after `last`.
/// What follows a turn's end, such as a compaction or a stricter permission, is included.
fn closed_prefix(stored: &Stored, last: Option<u32>) -> Result<Seq, SessionError> {
    let closed = stored.events.iter().rev().find_map(Event::parse::<TurnStart>).map_or(0, |latest| {
        let mut marks = stored.events.iter().rev().filter(|event| event.is::<TurnStart>() || event.is::<TurnEnd>());
        latest.turn.saturating_sub(marks.next().is_some_and(Event::is::<TurnStart>).into())
    });
    let last = last.unwrap_or(closed);
    if last > closed {
        let id = &stored.header.id;
        return Err(SessionError::Invalid(format!(
            "session {id} has {closed} closed turns, so no turn {last} to fork"
        )));
    }
    let later = stored.events.iter().find(|event| event.parse::<TurnStart>().is_some_and(|start| start.turn > last));
    Ok(later.map_or(stored.next_seq, |event| event.seq))
}

/// What was dropped may have had effects. So every unanswered call counts as started, which keeps it
/// from being run a second time, and the model is told.
fn after_salvage(state: &State) -> Vec<Draft> {
    let unstarted = state.open.iter().flat_map(|open| &open.unanswered).filter(|call| call.started.is_none());
    let started = unstarted.map(|unanswered| {
        let call = unanswered.call.clone();
        ToolCalled::new(state.at.turn, state.at.step, call.id, call.name, call.arguments).into()
    });
    let text = "The record of this session was damaged, and its latest part may be missing. \
                Work may have been done that you cannot see above, so check before repeating anything.";
    let notice = Arc::new(Message::notice(Source::new("session-salvaged"), text));
    let mut told = InboxSpliced::new(Queue::NextStep, state.next_step.len(), 0, vec![notice]);
    told.quiet = true;
    started.chain([told.into()]).collect()
}
