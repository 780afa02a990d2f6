//! `troupe sessions show --tree`: what an agent and each of its subagents spent.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use troupe::messages::agent::Options;
use troupe::messages::ids::SessionId;
use troupe::messages::llm::{CallConfig, Llm, Price, Usage};
use troupe::messages::log::Event;
use troupe::messages::records::{EndSeed, RequestHeader, StepStart, TurnEnd, TurnStart};
use troupe::messages::session::Summary;
use troupe::messages::store::{Detail, Stored};

use super::Archive;
use super::request::ends_one;
use super::text::{json_line, table};
use crate::cli::print;

/// Who owns whom.
pub(in crate::cli) struct Families(HashMap<SessionId, Vec<Summary>>);

impl Families {
    pub(super) fn of(mut all: Vec<Summary>) -> Self {
        all.sort_by_key(|summary| summary.header.created_at);
        let mut children = HashMap::<_, Vec<_>>::new();
        for summary in all {
            if let Some(owner) = summary.header.owner() {
                children.entry(owner.clone()).or_default().push(summary);
            }
        }
        Self(children)
    }

    /// Whether `id` is stored, and another agent's.
    pub(in crate::cli) fn is_child(&self, id: &SessionId) -> bool {
        self.0.values().flatten().any(|child| child.header.id == *id)
    }

    /// All agents below `root`, each after its owner and with its distance from `root`.
    pub(in crate::cli) fn below(&self, root: &SessionId) -> Vec<(usize, Summary)> {
        let children = |id, depth| self.0.get(id).into_iter().flatten().rev().map(move |child| (depth, child));
        let (mut stack, mut found): (Vec<_>, _) = (children(root, 1).collect(), Vec::new());
        // An id can be removed and used again, which may close a circle.
        let mut seen = HashSet::from([root]);
        while let Some((depth, child)) = stack.pop() {
            if seen.insert(&child.header.id) {
                stack.extend(children(&child.header.id, depth + 1));
                found.push((depth, child.clone()));
            }
        }
        found
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Spent {
    id: String,
    parent: Option<SessionId>,
    depth: usize,
    label: Option<String>,
    /// How its last turn ended, or `unfinished`.
    state: &'static str,
    steps: u64,
    usage: Usage,
    /// US dollars, for the models whose price is known.
    cost: f64,
    /// The models that it used whose price is not.
    unpriced: Vec<String>,
}

/// The part of a reply, an attempt or a summary that costs money. Only a summary names its model.
#[derive(Deserialize)]
struct Charge {
    usage: Usage,
    provider: Option<String>,
    model: Option<String>,
}

pub(super) async fn show(archive: &Archive, root: &SessionId, json: bool) -> anyhow::Result<()> {
    let (ctx, llm) = (archive.troupe.ctx(), archive.troupe.ctx().service::<dyn Llm>().ok());
    let price = |config: &CallConfig| {
        llm.as_ref()?.resolve(ctx, &mut CallConfig::new(&config.provider, &config.model)).ok()?.price
    };
    let below = archive.families().await?.below(root).into_iter().map(|(depth, child)| (depth, child.header.id));
    let mut agents = Vec::new();
    for (depth, id) in [(0, root.clone())].into_iter().chain(below) {
        agents.push(Spent { depth, ..Spent::by(&archive.read(&id, Detail::WithoutChunks).await?, price) });
    }
    if json {
        return print(agents.iter().map(json_line).collect::<Result<String, _>>()?);
    }

    let mut total = Spent { id: "total".into(), ..Spent::default() };
    for agent in &agents {
        (total.steps, total.cost) = (total.steps + agent.steps, total.cost + agent.cost);
        total.usage += agent.usage;
        total.unpriced.extend_from_slice(&agent.unpriced);
    }
    total.unpriced.sort();
    total.unpriced.dedup();
    let heading = ["AGENT", "STATE", "STEPS", "INPUT", "CACHED", "OUTPUT", "COST", "LABEL"];
    print(table(heading, agents.iter().chain([&total]).map(Spent::row)))?;
    total.unpriced.iter().try_for_each(|model| {
        let model = super::text::one_line(model);
        print(format_args!("+? leaves out {model}, whose price is not known; a patch can set one\n"))
    })
}

impl Spent {
    fn by(stored: &Stored, price: impl Fn(&CallConfig) -> Option<Price>) -> Self {
        let (id, parent) = (stored.header.id.to_string(), stored.header.owner().cloned());
        let fresh = || Self { id: id.clone(), parent: parent.clone(), state: "new", ..Self::default() };
        let (mut spent, mut model) = (fresh(), CallConfig::new("unknown", "unknown"));
        for event in &stored.events {
            if let Some(request) = event.parse::<RequestHeader>() {
                model = request.header.config;
            } else if event.parse::<EndSeed>().is_some_and(|seed| seed.inherited) {
                spent = fresh(); // The session that it was forked from paid for all that.
            } else if let Some(options) = event.parse::<Options>() {
                spent.label = options.label;
            } else if let Some(end) = event.parse::<TurnEnd>() {
                spent.state = end.reason.kind();
            } else if event.is::<TurnStart>() {
                spent.state = "unfinished";
            } else if let Some(Charge { usage, provider, model: own }) = charge(event) {
                let model =
                    provider.zip(own).map_or_else(|| model.clone(), |(provider, own)| CallConfig::new(provider, own));
                spent.charge(usage, &model, price(&model));
            }
            spent.steps += u64::from(event.is::<StepStart>());
        }
        spent
    }

    fn charge(&mut self, usage: Usage, model: &CallConfig, price: Option<Price>) {
        self.usage += usage;
        let name = format!("{}/{}", model.provider, model.model);
        match usage.cost(price.map(|price| price.for_prompt(usage.prompt_tokens()))) {
            Some(cost) => self.cost += cost,
            None if self.unpriced.contains(&name) => {}
            None => self.unpriced.push(name),
        }
    }

    fn row(&self) -> [String; 8] {
        let Usage { input_tokens, cache_write_tokens, cache_read_tokens, output_tokens, .. } = self.usage;
        [
            format!("{}{}", "  ".repeat(self.depth), self.id),
            self.state.to_owned(),
            self.steps.to_string(),
            input_tokens.saturating_add(cache_write_tokens).to_string(),
            cache_read_tokens.to_string(),
            output_tokens.to_string(),
            format!("${:.4}{}", self.cost, if self.unpriced.is_empty() { "" } else { "+?" }),
            self.label.clone().unwrap_or_default(),
        ]
    }
}

fn charge(event: &Event) -> Option<Charge> {
    (ends_one(event) || event.kind == "compaction/summary").then(|| serde_json::from_str(event.data.get()).ok())?
}
