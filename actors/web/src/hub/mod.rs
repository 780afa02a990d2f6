//! The actor that owns all of the server's changing state.
//!
//! A new one starts empty. Summaries are read from the logs again, asks are put again by those who wait for them,
//! and streams catch up from the store. Metrics count from zero, as after a restart of the server.

mod metrics;
mod respondent;
mod summaries;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{broadcast, watch};
use troupe_client::{Client, Summary, take_asks};
use troupe_kernel::{Actor, ActorCtx, Address, Ctx, Reply, Restarted};
use troupe_messages::agent::StatusChanged;
use troupe_messages::ids::SessionId;
use troupe_messages::log::Event;
use troupe_messages::records::AssistantChunk;
use troupe_messages::session::Logged;
use troupe_messages::store::Paused;

use self::metrics::Metrics;
use self::respondent::Asks;
use self::summaries::Summaries;
use crate::asks::{Ask, Response};
use crate::error::{Problem, Result};

/// A stream that is more batches behind than this catches up from the store, so it costs no memory.
const BACKLOG: usize = 1024;
/// A file store can only be read whole, which is too much for every refresh of a page.
const REREAD_AFTER: Duration = Duration::from_secs(2);

pub(crate) type Batch = Arc<[Event]>;

/// Where a summary must come from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    /// The cache will do.
    Any,
    /// A recent read of the store, since another process may have written to it.
    Store,
}

pub(crate) enum Message {
    Logged(SessionId, Batch),
    /// A list, a meter or a tree may have changed.
    Changed,
    /// Some actor was restarted.
    Restarted,
    /// A session's log cannot be written, for this reason; or it can again.
    Paused(SessionId, Option<String>),
    /// A tree was deleted, and its ids may be used again.
    Removed,
    GetMetrics(Reply<Metrics>),
    GetSummary(SessionId, Source, Reply<Result<Arc<Summary>>>),
    SummaryRead(SessionId, Result<Arc<Summary>>),
    Follow(SessionId, Reply<broadcast::Receiver<Batch>>),
    Ask(Arc<Ask>, Reply<Response>),
    Answer(String, Response, Reply<Result<()>>),
    Withdraw(String),
}

/// What the hub alone publishes. The channels outlive its restarts, so that open streams do.
#[derive(Clone, Default)]
pub(crate) struct Published {
    /// Oldest first.
    pub(crate) asks: watch::Sender<Vec<Arc<Ask>>>,
    /// The listener sends to these itself, so that a chunk does not pass through the mailbox.
    pub(crate) followers: watch::Sender<HashMap<SessionId, broadcast::Sender<Batch>>>,
    /// The sessions whose logs cannot be written, and why. No log can tell that, so a new hub starts from this.
    pub(crate) paused: watch::Sender<HashMap<SessionId, String>>,
    pub(crate) changed: watch::Sender<()>,
}

pub(crate) struct Hub {
    ctx: ActorCtx<Self>,
    client: Client,
    published: Published,
    summaries: Summaries,
    asks: Vec<(Arc<Ask>, Reply<Response>)>,
    followers: HashMap<SessionId, broadcast::Sender<Batch>>,
    metrics: Metrics,
}

impl Actor for Hub {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Logged(id, events) => {
                self.metrics.count(&events);
                // Where other machines write too, the events heard here have gaps.
                if !self.client.is_store_shared() {
                    self.summaries.apply(&id, events);
                }
                self.publish_change();
            }
            Message::Changed => self.publish_change(),
            Message::Restarted => {
                self.metrics.count_restart();
                self.publish_change();
            }
            Message::Paused(id, cause) => {
                let mut paused = self.published.paused.borrow().clone();
                match cause {
                    Some(cause) => paused.insert(id, cause),
                    None => paused.remove(&id),
                };
                self.published.paused.send_replace(paused);
                self.publish_change();
            }
            Message::Removed => {
                self.summaries.clear();
                self.publish_change();
            }
            Message::GetMetrics(reply) => drop(reply.send(self.metrics.clone())),
            Message::GetSummary(id, source, reply) => self.get_summary(id, source, reply),
            Message::SummaryRead(id, result) => self.summaries.finish_read(id, result),
            Message::Follow(id, reply) => drop(reply.send(self.follow(id))),
            Message::Ask(ask, reply) => {
                let place = self.asks.partition_point(|(other, _)| other.asked_at <= ask.asked_at);
                self.asks.insert(place, (ask, reply));
                self.publish_asks();
            }
            Message::Answer(id, response, reply) => drop(reply.send(self.answer(&id, response))),
            Message::Withdraw(id) => {
                self.asks.retain(|(ask, _)| ask.id != id);
                self.publish_asks();
            }
        }
    }
}

impl Hub {
    /// The listeners are `ctx`'s own, so what they hear while the hub restarts waits in its mailbox.
    pub(crate) fn start(ctx: &Ctx, published: Published) -> Address<Self> {
        let followers = published.followers.subscribe();
        let address = ctx.spawn_actor("hub", move |ctx| std::future::ready(Ok(Self::new(ctx, published.clone()))));

        let hub = address.clone();
        ctx.on(move |Logged { session, events, .. }: &Logged| {
            if let Some(followers) = followers.borrow().get(session) {
                let _ = followers.send(events.clone());
            }
            if !events.iter().all(|event| event.is::<AssistantChunk>()) {
                hub.tell(Message::Logged(session.clone(), events.clone()));
            }
        });
        let hub = address.clone();
        ctx.on(move |_: &StatusChanged| hub.tell(Message::Changed));
        let hub = address.clone();
        ctx.on(move |_: &Restarted| hub.tell(Message::Restarted));
        let hub = address.clone();
        ctx.on(move |paused: &Paused| hub.tell(Message::Paused(paused.session.clone(), paused.cause.clone())));

        take_asks(ctx, &Arc::new(Asks(address.clone())));
        address
    }

    fn new(ctx: ActorCtx<Self>, published: Published) -> Self {
        published.asks.send_replace(Vec::new());
        published.followers.send_replace(HashMap::new());
        published.changed.send_replace(());
        Self {
            client: Client::new(&ctx),
            ctx,
            published,
            summaries: Summaries::default(),
            asks: Vec::new(),
            followers: HashMap::new(),
            metrics: Metrics::default(),
        }
    }

    fn get_summary(&mut self, id: SessionId, source: Source, reply: Reply<Result<Arc<Summary>>>) {
        let max_age = match source {
            _ if self.client.is_store_shared() => Duration::ZERO,
            Source::Store => REREAD_AFTER,
            Source::Any => Duration::MAX,
        };
        if let Some(summary) = self.summaries.get(&id, max_age) {
            let _ = reply.send(Ok(summary));
        } else if self.summaries.wait_for_read(id.clone(), reply) {
            let client = self.client.clone();
            let cached = self.summaries.get(&id, Duration::MAX);
            self.ctx.pipe(async move {
                let result = client.summary(&id, cached).await;
                Message::SummaryRead(id, result.map_err(Problem::from))
            });
        }
    }

    fn follow(&mut self, id: SessionId) -> broadcast::Receiver<Batch> {
        self.followers.retain(|_, followers| followers.receiver_count() > 0);
        let batches = self.followers.entry(id).or_insert_with(|| broadcast::Sender::new(BACKLOG)).subscribe();
        self.published.followers.send_replace(self.followers.clone());
        batches
    }

    fn answer(&mut self, id: &str, response: Response) -> Result<()> {
        let gone = || Problem::not_found("that has been answered or withdrawn");
        let place = self.asks.iter().position(|(ask, _)| ask.id == id).ok_or_else(gone)?;
        self.asks[place].0.check(&response)?;
        let (_, reply) = self.asks.remove(place);
        self.publish_asks();
        reply.send(response).map_err(|_| gone())
    }

    fn publish_asks(&self) {
        self.published.asks.send_replace(self.asks.iter().map(|(ask, _)| ask.clone()).collect());
    }

    fn publish_change(&self) {
        self.published.changed.send_replace(());
    }
}
