//! Subagents, budgets and goals.

mod budgets;
mod goals;
mod recovery;
mod trees;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use troupe::kernel::Cell;
use troupe::messages::agent::Agents;
use troupe::messages::content::Role;
use troupe::messages::llm::Request;
use troupe::messages::records::Ending;
use troupe::testing::{MemoryStore, Reply, ScriptedModel};
use troupe::{AgentRef, Error, Troupe};

use crate::support::Scratch;

/// What the model knows when it is asked.
pub(crate) struct Cue<'a> {
    /// The agent's label; `root` for one without.
    pub(crate) who: &'a str,
    /// How many replies its conversation holds.
    pub(crate) step: usize,
    request: &'a Request,
}

impl Cue<'_> {
    fn last_result(&self) -> String {
        let result = self.request.history.iter().rfind(|node| node.message.role == Role::Tool);
        result.map(|node| node.message.text()).unwrap_or_default()
    }

    /// The id of the first child that this agent started.
    fn first_child(&self) -> String {
        let mut texts = self.request.history.iter().map(|node| node.message.text());
        texts.find_map(|text| text.strip_prefix("started subagent ").map(String::from)).expect("a child was started")
    }
}

/// A model that answers by cue, and counts the requests of each label.
#[derive(Clone)]
pub(crate) struct Cast {
    pub(crate) model: ScriptedModel,
    asked: Arc<Mutex<HashMap<String, usize>>>,
}

impl Cast {
    pub(crate) fn new(respond: impl Fn(&Cue) -> Reply + Send + Sync + 'static) -> Self {
        let asked = Arc::<Mutex<HashMap<String, usize>>>::default();
        let counts = asked.clone();
        let model = ScriptedModel::from_fn(move |request| {
            let who = request.agent.as_ref().and_then(|agent| agent.options().label).unwrap_or("root".into());
            *counts.lock().expect("no panic under the lock").entry(who.clone()).or_default() += 1;
            let step = request.history.iter().filter(|node| node.message.role == Role::Assistant).count();
            respond(&Cue { who: &who, step, request })
        });
        Self { model, asked }
    }

    pub(crate) fn asked(&self, who: &str) -> usize {
        self.asked.lock().expect("no panic under the lock").get(who).copied().unwrap_or(0)
    }

    pub(crate) fn total(&self) -> usize {
        self.asked.lock().expect("no panic under the lock").values().sum()
    }

    pub(crate) async fn start(&self, scratch: &Scratch, patch: &str) -> troupe::Result<Troupe> {
        self.start_on(scratch, patch, MemoryStore::new()).await
    }

    async fn start_on(&self, scratch: &Scratch, patch: &str, store: MemoryStore) -> troupe::Result<Troupe> {
        scratch.builder().scripted(self.model.clone()).in_memory(store).patch(patch).start().await
    }
}

/// Starts `count` children that are all labelled `label`.
pub(crate) fn spawn(label: &str, count: usize) -> Reply {
    let one =
        |reply: Reply, n| reply.and_call("subagent", json!({"description": label, "prompt": format!("part {n}")}));
    (0..count).fold(Reply::default(), one)
}

/// Starts one child with more arguments.
fn spawn_with(label: &str, mut arguments: Value) -> Reply {
    (arguments["description"], arguments["prompt"]) = (label.into(), "work".into());
    Reply::call("subagent", arguments)
}

fn wait() -> Reply {
    Reply::call("wait_agents", json!({}))
}

pub(crate) fn slots(count: usize) -> String {
    format!("- {{id: subagent, config: {{maxActiveSubagents: {count}}}}}")
}

pub(crate) async fn data(agent: &AgentRef, kind: &str) -> troupe::Result<Vec<Value>> {
    let events = agent.log(0).await?.into_iter().filter(|event| event.kind == kind);
    Ok(events.map(|event| serde_json::from_str(event.data.get()).expect("a log holds JSON")).collect())
}

/// The text of each message from `source` that has entered the agent's inbox.
async fn received(agent: &AgentRef, source: &str) -> troupe::Result<Vec<String>> {
    let splices = data(agent, "agent/inbox/spliced").await?;
    let messages = splices.iter().flat_map(|splice| splice["inserted"].as_array()).flatten();
    let wanted = messages.filter(|message| message["source"]["kind"] == source);
    Ok(wanted.filter_map(|message| message["content"][0]["text"].as_str().map(String::from)).collect())
}

pub(crate) async fn notices(agent: &AgentRef) -> troupe::Result<Vec<String>> {
    received(agent, "subagent-settled").await
}

/// The code of each failed call.
async fn error_codes(agent: &AgentRef) -> troupe::Result<Vec<String>> {
    let results = data(agent, "tool/result").await?;
    Ok(results.iter().filter_map(|result| result["error"]["code"].as_str().map(String::from)).collect())
}

async fn loaded(troupe: &Troupe) -> troupe::Result<usize> {
    Ok(troupe.service::<dyn Agents>().await?.loaded().len())
}

/// Every actor, parents before their children.
fn cells(troupe: &Troupe) -> Vec<Cell> {
    let (mut all, mut next) = (vec![troupe.ctx().cell().clone()], 0);
    while let Some(cell) = all.get(next) {
        all.extend(cell.children());
        next += 1;
    }
    all
}

#[track_caller]
pub(crate) fn ending(result: troupe::Result<String>) -> Ending {
    match result {
        Err(Error::Unfinished { ending, .. }) => ending,
        other => panic!("the turn should not have completed: {other:?}"),
    }
}
