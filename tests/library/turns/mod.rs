//! The loop, the tool pipeline and the agents around them.

mod calls;
mod faults;
mod inbox;
mod order;
mod prompt;

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use tokio::sync::watch;
use troupe::messages::log::Record;
use troupe::messages::records::{Ending, ToolResult, TurnEnd};
use troupe::testing::{Reply, ScriptedModel};
use troupe::{AgentRef, Builder, Call, Tool, ToolError, Troupe};

use crate::support::Scratch;

/// A runtime with one agent on a scripted model.
pub(crate) struct Stage {
    pub(crate) troupe: Troupe,
    pub(crate) agent: AgentRef,
    pub(crate) model: ScriptedModel,
    _scratch: Scratch,
}

impl Stage {
    pub(crate) async fn new(
        replies: impl IntoIterator<Item = Reply>,
        extend: impl FnOnce(Builder) -> Builder,
    ) -> Result<Self> {
        let (scratch, model) = (Scratch::new(), ScriptedModel::new(replies).recording());
        let troupe = extend(scratch.builder().plugin(model.clone()).model(ScriptedModel::MODEL)).start().await?;
        let agent = troupe.agent().create().await?;
        Ok(Self { troupe, agent, model, _scratch: scratch })
    }

    pub(crate) async fn records<R: Record>(&self) -> Result<Vec<R>> {
        Ok(self.agent.log(0).await?.iter().filter_map(|event| event.parse()).collect())
    }

    pub(crate) async fn endings(&self) -> Result<Vec<Ending>> {
        Ok(self.records::<TurnEnd>().await?.into_iter().map(|end| end.reason).collect())
    }

    /// For each call, its error code or else its text.
    pub(crate) async fn results(&self) -> Result<Vec<String>> {
        let results = self.records::<ToolResult>().await?.into_iter();
        Ok(results.map(|result| result.error.map_or_else(|| result.message.text(), |error| error.code)).collect())
    }

    /// What a person said in each request, leaving out the harness's own notices.
    pub(crate) fn heard(&self) -> Vec<Vec<String>> {
        let said = |request: troupe::messages::llm::Request| {
            let own = request.history.iter().filter(|node| node.message.source.kind == "user");
            own.map(|node| node.message.text()).collect()
        };
        self.model.requests().into_iter().map(said).collect()
    }
}

pub(crate) fn call(tool: &str) -> Reply {
    Reply::call(tool, json!({}))
}

/// A tool that notes each start, and returns its argument `n` once that call is released.
#[derive(Clone, Default)]
pub(crate) struct Probe {
    started: Arc<watch::Sender<Vec<u64>>>,
    released: Arc<watch::Sender<Vec<u64>>>,
}

impl Probe {
    pub(crate) fn tool(&self, name: &str) -> Tool {
        let probe = self.clone();
        Tool::new(name, "A test tool.", move |arguments: serde_json::Map<String, Value>, call: Call| {
            let (probe, n) = (probe.clone(), arguments.get("n").and_then(Value::as_u64).unwrap_or_default());
            async move {
                probe.started.send_modify(|started| started.push(n));
                let mut released = probe.released.subscribe();
                tokio::select! {
                    _ = released.wait_for(|released| released.contains(&n)) => Ok(n.to_string()),
                    () = call.cancel.cancelled() => Err(ToolError::new("ABORTED", "cancelled")),
                }
            }
        })
    }

    pub(crate) fn release(&self, n: u64) {
        self.released.send_modify(|released| released.push(n));
    }

    /// Waits for `count` starts, and gives all so far.
    pub(crate) async fn starts(&self, count: usize) -> Vec<u64> {
        let mut started = self.started.subscribe();
        started.wait_for(|started| started.len() >= count).await.expect("the probe lives").clone()
    }
}

pub(crate) fn fixed<F: Future<Output = Result<troupe::messages::tools::Output, ToolError>> + Send + 'static>(
    name: &str,
    body: impl Fn() -> F + Send + Sync + 'static,
) -> Tool {
    Tool::new(name, "A test tool.", move |_: serde_json::Map<String, Value>, _| body())
}
