//! The tree of agents and what it has cost, read from the logs, so that no agent has to be loaded for it.

use std::collections::{BTreeMap, HashMap};

use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault};
use troupe_messages::agent::{Agent, Agents};
use troupe_messages::ids::SessionId;
use troupe_messages::llm::{CallConfig, Llm, Usage};
use troupe_messages::log::Event;
use troupe_messages::records::{ActorRestarted, EndSeed, Ending, RequestContext};
use troupe_messages::session::SessionError;
use troupe_messages::store::{Detail, Store};
use troupe_messages::subagent::Outcome;
use troupe_text::glimpse;

use crate::style::{Line, Tone};

const READS_AT_ONCE: usize = 4;

/// An agent of the tree, as the root's log lists it.
#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Member {
    pub(crate) child_id: SessionId,
    pub(crate) parent_id: Option<SessionId>,
    pub(crate) label: String,
}

/// The root and all below it, oldest first. An agent's place here is its number.
pub(crate) fn members(root: &Agent) -> Vec<Member> {
    let session = root.session();
    let state = session.state();
    let own = state.records.get("subagent/member").into_iter().flatten().filter(|event| event.seq >= state.own_from);
    let mut seen = std::collections::HashSet::new();
    let below = own.filter_map(data::<Member>).filter(|member| seen.insert(member.child_id.clone()));
    std::iter::once(Member { child_id: root.id().clone(), parent_id: None, label: "main".to_owned() })
        .chain(below)
        .collect()
}

fn data<T: serde::de::DeserializeOwned>(event: &Event) -> Option<T> {
    serde_json::from_str(event.data.get()).ok()
}

/// A stored log, which a child in the queue does not have yet.
pub(crate) async fn read(ctx: &Ctx, id: &SessionId, detail: Detail) -> Result<Vec<Event>, Fault> {
    if let Some(agent) = ctx.await_service::<dyn Agents>().await?.get(id) {
        // One that closes meanwhile has stored everything.
        let _ = agent.session().sync().await;
    }
    match ctx.await_service::<dyn Store>().await?.read(id, detail).await {
        Err(SessionError::NotFound(_)) => Ok(Vec::new()),
        stored => Ok(stored?.events),
    }
}

/// What one log says.
#[derive(Default)]
struct Tally {
    /// By provider and model.
    usage: BTreeMap<(String, String), Usage>,
    restarts: usize,
    /// How each child last ended; nothing while it has work left.
    children: HashMap<SessionId, Option<Ending>>,
}

impl Tally {
    fn of(events: &[Event]) -> Self {
        #[derive(Deserialize)]
        struct Paid {
            usage: Usage,
            provider: Option<String>,
            model: Option<String>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Child {
            child_id: SessionId,
            outcome: Option<Outcome>,
        }

        let (mut tally, mut current) = (Self::default(), Default::default());
        for event in events {
            if let Some(RequestContext { provider, model, .. }) = event.parse() {
                current = (provider, model);
            } else if event.parse::<EndSeed>().is_some_and(|seed| seed.inherited) {
                tally = Self::default();
            } else if event.is::<ActorRestarted>() {
                tally.restarts += 1;
            } else if matches!(&*event.kind, "assistant/message" | "assistant/attempt" | "compaction/summary")
                && let Some(Paid { usage, provider, model }) = data(event)
            {
                *tally.usage.entry(provider.zip(model).unwrap_or_else(|| current.clone())).or_default() += usage;
            } else if matches!(&*event.kind, "subagent/queued" | "subagent/settled")
                && let Some(Child { child_id, outcome }) = data(event)
            {
                tally.children.insert(child_id, outcome.map(|outcome| outcome.ending));
            }
        }
        tally
    }
}

/// The whole tree at one moment.
pub(crate) struct Survey {
    ctx: Ctx,
    members: Vec<Member>,
    tallies: Vec<Tally>,
}

impl Survey {
    pub(crate) async fn take(ctx: &Ctx, root: &Agent) -> Result<Self, Fault> {
        let members = members(root);
        let tally = |member: Member| async move {
            let events = read(ctx, &member.child_id, Detail::WithoutChunks).await?;
            Ok::<_, Fault>(tokio::task::spawn_blocking(move || Tally::of(&events)).await?)
        };
        let tallies = stream::iter(members.clone()).map(tally).buffered(READS_AT_ONCE).try_collect().await?;
        Ok(Self { ctx: root.ctx(), members, tallies })
    }

    /// A line for each agent, below its parent.
    pub(crate) fn agents(&self) -> Vec<Line> {
        let mut below: HashMap<_, Vec<_>> = HashMap::new();
        for (number, member) in self.members.iter().enumerate().rev() {
            below.entry(member.parent_id.as_ref()).or_default().push(number);
        }
        let registry = self.ctx.service::<dyn Agents>().ok();
        let (mut lines, mut pending) = (Vec::new(), vec![(0, 0, None::<usize>)]);
        while let Some((number, depth, parent)) = pending.pop() {
            let (Member { child_id: id, label, .. }, tally) = (&self.members[number], &self.tallies[number]);
            let loaded = registry.as_ref().and_then(|agents| agents.get(id));
            let (tone, state) =
                match parent.map(|parent| self.tallies[parent].children.get(id).and_then(Option::as_ref)) {
                    _ if loaded.as_ref().is_some_and(|agent| agent.is_running()) => (Tone::Accent, "running"),
                    None => (Tone::Plain, "idle"),
                    Some(None) => (Tone::Plain, if loaded.is_some() { "waiting" } else { "queued" }),
                    Some(Some(Ending::Completed)) => (Tone::Good, "done"),
                    Some(Some(Ending::Aborted { .. })) => (Tone::Warning, "stopped"),
                    Some(Some(other)) => (Tone::Bad, other.kind()),
                };
            let restarts = (tally.restarts > 0).then(|| format!(", {} restarts", tally.restarts));
            let line =
                Line::new(Tone::Faint, format!("{:>4} ", format!("#{number}"))).and(tone, format!("{state:<8} "));
            let line = line.and(Tone::Plain, format!("{}{}", "  ".repeat(depth), glimpse(label)));
            lines
                .push(line.and(Tone::Faint, format!("  {}{}", self.spent(&tally.usage), restarts.unwrap_or_default())));
            pending.extend(below.remove(&Some(id)).into_iter().flatten().map(|child| (child, depth + 1, Some(number))));
        }
        lines
    }

    /// A line for each model, and the total.
    pub(crate) fn cost(&self) -> Vec<Line> {
        let mut total: BTreeMap<_, Usage> = BTreeMap::new();
        for (model, usage) in self.tallies.iter().flat_map(|tally| &tally.usage) {
            *total.entry(model.clone()).or_default() += *usage;
        }
        let models = total.iter().map(|((provider, model), usage)| {
            let (input, cached) = (usage.input_tokens + usage.cache_write_tokens, usage.cache_read_tokens);
            Line::new(
                Tone::Plain,
                format!("{provider}/{model}: {input} in, {cached} cached, {} out", usage.output_tokens),
            )
        });
        let agents =
            if self.members.len() > 1 { format!(" over {} agents", self.members.len()) } else { String::new() };
        models.chain([Line::new(Tone::Strong, format!("Total{agents}: {}", self.spent(&total)))]).collect()
    }

    fn spent(&self, usage: &BTreeMap<(String, String), Usage>) -> String {
        let tokens: u64 = usage.values().map(|usage| usage.total_tokens).sum();
        let cost = |((provider, model), usage): (&(String, String), &Usage)| {
            let info = self.ctx.service::<dyn Llm>().ok()?.resolve(&self.ctx, &mut CallConfig::new(provider, model));
            usage.cost(info.ok().and_then(|info| info.price))
        };
        match usage.iter().map(cost).try_fold(0.0, |sum, cost| Some(sum + cost?)) {
            Some(dollars) => format!("{tokens} tokens, ${dollars:.4}"),
            None => format!("{tokens} tokens, price unknown"),
        }
    }
}
