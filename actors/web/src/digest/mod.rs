//! What a log says of its agent, in brief. Digests are kept current from live events, so that a tree
//! of a thousand agents is read from disk once.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use troupe_messages::agent::Options;
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::llm::{CallConfig, Usage};
use troupe_messages::log::{Event, Record, SurfaceOp};
use troupe_messages::records::{
    ActorRestarted, AssistantAttempt, AssistantChunk, AssistantMessage, EndSeed, Ending, InboxSpliced, Queue,
    RequestContext, StepStart, TurnEnd, TurnStart,
};
use troupe_messages::session::{Logged, SessionError};
use troupe_messages::store::{Detail, Store, Title};
use troupe_messages::subagent::Budget;

use self::runs::Runs;
use crate::error::Result;
use crate::hub::{Attached, Hub};

pub(crate) mod runs;

/// Past this many, all are forgotten. It is several of the largest trees that the defaults allow.
const MAX_KEPT: usize = 20_000;

#[derive(Clone, Default)]
pub(crate) struct Digest {
    next_seq: Seq,
    pub(crate) title: Option<String>,
    pub(crate) options: Options,
    pub(crate) context: Option<RequestContext>,
    /// The size of the latest request and its reply.
    pub(crate) context_tokens: u64,
    pub(crate) planning: bool,
    pub(crate) permission: Option<String>,
    pub(crate) in_turn: bool,
    pub(crate) ending: Option<Ending>,
    /// The text of each prompt that waits for a turn, and for a step. Other input has none.
    pub(crate) next_turn: Vec<Option<String>>,
    pub(crate) next_step: Vec<Option<String>>,
    pub(crate) attached: bool,
    pub(crate) own: Own,
}

/// What a fork does not inherit.
#[derive(Clone, Default)]
pub(crate) struct Own {
    pub(crate) steps: u64,
    /// By provider and model.
    pub(crate) usage: HashMap<(String, String), Usage>,
    pub(crate) restarts: u32,
    pub(crate) budget: Option<Budget>,
    /// Against that budget, with all the agents below.
    pub(crate) spent: Option<Value>,
    pub(crate) children: Vec<Child>,
    places: HashMap<SessionId, usize>,
    pub(crate) runs: Runs,
}

#[derive(Clone)]
pub(crate) struct Child {
    pub(crate) id: SessionId,
    pub(crate) label: String,
    queued: usize,
    settled: usize,
    pub(crate) ending: Option<Ending>,
}

impl Child {
    pub(crate) fn owes_work(&self) -> bool {
        self.queued > self.settled
    }
}

/// What we need of the `subagent/` events.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mention {
    child_id: SessionId,
    #[serde(default)]
    label: String,
    #[serde(default)]
    through: usize,
    outcome: Option<Outcome>,
}

#[derive(Deserialize)]
struct Outcome {
    ending: Ending,
}

/// The part of a reply, an attempt or a summary that costs money. Only a summary names its model.
#[derive(Deserialize)]
pub(crate) struct Charge {
    pub(crate) usage: Usage,
    provider: Option<String>,
    model: Option<String>,
}

impl Charge {
    pub(crate) fn of(event: &Event) -> Option<Self> {
        (ends_request(event) || event.kind == "compaction/summary").then(|| data(event))?
    }
}

/// Whether `event` is the outcome of a step's request.
pub(crate) fn ends_request(event: &Event) -> bool {
    event.is::<AssistantAttempt>() || (event.is::<AssistantMessage>() && event.surface_op == Some(SurfaceOp::Append))
}

/// The data of an event whose type belongs to another family.
pub(crate) fn data<'a, T: Deserialize<'a>>(event: &'a Event) -> Option<T> {
    serde_json::from_str(event.data.get()).ok()
}

impl Digest {
    /// The model that the next request goes to.
    pub(crate) fn model(&self) -> Option<CallConfig> {
        let used = || self.context.as_ref().map(|context| CallConfig::new(&context.provider, &context.model));
        self.options.model.clone().or_else(used)
    }

    fn advance(&mut self, event: &Event) {
        if event.seq >= self.next_seq && !event.is::<AssistantChunk>() {
            self.next_seq = event.seq + 1;
            self.fold(event);
        }
    }

    /// Gives nothing for an event that is malformed or of no concern.
    fn fold(&mut self, event: &Event) -> Option<()> {
        match &*event.kind {
            Title::TYPE => self.title = Some(event.parse::<Title>()?.title),
            Options::TYPE => self.options = event.parse()?,
            RequestContext::TYPE => self.context = event.parse(),
            TurnStart::TYPE => self.in_turn = true,
            TurnEnd::TYPE => (self.in_turn, self.ending) = (false, event.parse().map(|end: TurnEnd| end.reason)),
            StepStart::TYPE => self.own.steps += 1,
            InboxSpliced::TYPE => self.splice(&event.parse()?),
            ActorRestarted::TYPE => self.own.restarts += 1,
            Budget::TYPE => self.own.budget = event.parse(),
            Attached::TYPE => self.attached = true,
            EndSeed::TYPE if event.parse::<EndSeed>()?.inherited => {
                (self.own, self.next_turn, self.next_step, self.attached) = Default::default();
            }
            "budget/spent" => self.own.spent = data(event),
            "plan/mode" => self.planning = data::<Value>(event)?["active"] == true,
            "sandbox/mode" => self.permission = data::<Value>(event)?["mode"].as_str().map(String::from),
            "subagent/catalog" | "subagent/queued" | "subagent/settled" => self.own.mention(&event.kind, data(event)?),
            kind if kind.starts_with("tool-workflow/") => self.own.runs.fold(event)?,
            _ => self.charge(Charge::of(event)?, event),
        }
        Some(())
    }

    fn splice(&mut self, splice: &InboxSpliced) {
        let queue = if splice.target == Queue::NextTurn { &mut self.next_turn } else { &mut self.next_step };
        let start = splice.start.min(queue.len());
        let end = start.saturating_add(splice.removed_count).min(queue.len());
        let texts = splice.inserted.iter().map(|message| (message.source.kind == "user").then(|| message.text()));
        queue.splice(start..end, texts);
    }

    fn charge(&mut self, charge: Charge, event: &Event) {
        if event.is::<AssistantMessage>() {
            self.context_tokens = charge.usage.total_tokens;
        }
        let current = || self.context.as_ref().map(|context| (context.provider.clone(), context.model.clone()));
        let route = charge.provider.zip(charge.model).or_else(current).unwrap_or_default();
        *self.own.usage.entry(route).or_default() += charge.usage;
    }
}

impl Own {
    pub(crate) fn has_child(&self, id: &SessionId) -> bool {
        self.places.contains_key(id)
    }

    fn mention(&mut self, kind: &str, Mention { child_id: id, label, through, outcome }: Mention) {
        let place = *self.places.entry(id.clone()).or_insert(self.children.len());
        if place == self.children.len() {
            self.children.push(Child { id, label, queued: 0, settled: 0, ending: None });
        }
        let child = &mut self.children[place];
        child.queued += usize::from(kind == "subagent/queued");
        if let Some(outcome) = outcome {
            (child.settled, child.ending) = (through, Some(outcome.ending));
        }
    }
}

#[derive(Default)]
pub(crate) struct Digests(Mutex<HashMap<SessionId, Kept>>);

enum Kept {
    /// The log is being read, and these events came meanwhile.
    Loading(Vec<Event>),
    Ready(Arc<Digest>),
}

impl Digests {
    pub(crate) fn advance(&self, logged: &Logged) {
        match self.0.lock().get_mut(&logged.session) {
            Some(Kept::Ready(digest)) => logged.events.iter().for_each(|event| Arc::make_mut(digest).advance(event)),
            Some(Kept::Loading(missed)) => missed.extend_from_slice(&logged.events),
            None => {}
        }
    }

    /// Makes the next reader go to the store, which another process may have written to.
    pub(crate) fn forget(&self, id: &SessionId) {
        self.0.lock().remove(id);
    }

    /// The digest if it is kept. Otherwise live events are collected from now on.
    fn get_or_begin(&self, id: &SessionId) -> Option<Arc<Digest>> {
        let mut kept = self.0.lock();
        if kept.len() > MAX_KEPT {
            kept.clear();
        }
        match kept.entry(id.clone()).or_insert_with(|| Kept::Loading(Vec::new())) {
            Kept::Ready(digest) => Some(digest.clone()),
            Kept::Loading(_) => None,
        }
    }

    fn finish(&self, id: &SessionId, mut digest: Digest) -> Arc<Digest> {
        let mut all = self.0.lock();
        let Some(kept) = all.get_mut(id) else { return Arc::new(digest) };
        let digest = match kept {
            Kept::Ready(theirs) => theirs.clone(),
            Kept::Loading(missed) => {
                missed.iter().for_each(|event| digest.advance(event));
                Arc::new(digest)
            }
        };
        *kept = Kept::Ready(digest.clone());
        digest
    }
}

impl Hub {
    /// A session without a log, such as a queued subagent, has an empty digest.
    pub(crate) async fn digest(&self, id: &SessionId) -> Result<Arc<Digest>> {
        if let Some(digest) = self.digests.get_or_begin(id) {
            return if self.is_shared() { self.catch_up(id, digest).await } else { Ok(digest) };
        }
        let events = match self.ctx.await_service::<dyn Store>().await?.read(id, Detail::WithoutChunks).await {
            Ok(stored) => stored.events,
            Err(SessionError::NotFound(_)) => Vec::new(),
            Err(error) => {
                self.digests.forget(id);
                return Err(error.into());
            }
        };
        let mut digest = Digest::default();
        events.iter().for_each(|event| digest.advance(event));
        Ok(self.digests.finish(id, digest))
    }

    /// Adds what has been stored since, by whichever process.
    async fn catch_up(&self, id: &SessionId, mut digest: Arc<Digest>) -> Result<Arc<Digest>> {
        let events = match self.ctx.await_service::<dyn Store>().await?.read_from(id, digest.next_seq).await {
            Err(SessionError::NotFound(_)) => {
                self.digests.forget(id);
                return Ok(Arc::default());
            }
            read => read?.events,
        };
        events.iter().for_each(|event| Arc::make_mut(&mut digest).advance(event));
        self.digests.0.lock().insert(id.clone(), Kept::Ready(digest.clone()));
        Ok(digest)
    }
}
