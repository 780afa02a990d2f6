//! The work: two prompts, tools, a command, nested subagents, two workflows and a goal.

use std::collections::{BTreeSet, HashMap};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::sync::watch;
use troupe::messages::content::Role;
use troupe::messages::ids::SessionId;
use troupe::messages::llm::{Adapter, CallConfig, Chunk, Chunks, Failure, ModelInfo, Request};
use troupe::messages::tools::Effects;
use troupe::testing::{Reply, ScriptedModel};
use troupe::{AgentRef, Builder, Tool, Troupe};

use crate::support::Scratch;

pub(super) const ROOT: &str = "root";
/// Each is one agent's prompt.
pub(super) const TASKS: [&str; 10] =
    ["first", "second", "goal", "early", "late", "grandchild", "left", "right", "last", "background"];
pub(super) const EFFECTS: [&str; 7] = ["first", "shell", "second", "goal", "early", "grandchild", "left"];

const WORKFLOW: &str = "
    const both = await parallel([() => agent('left'), () => agent('right')]);
    return [...both, await agent('last')].join()";

fn reply(task: &str, step: usize) -> Reply {
    let child = |task: &str| json!({"description": task, "prompt": task});
    let meta = json!({"name": "flow", "description": "A test"});
    match (task, step) {
        ("first", 0) => Reply::call("look", json!({})).and_call("act", json!({"effect": task})),
        ("first", 1) => Reply::call("bash", json!({"description": "shell", "command": "echo shell >> effects"})),
        ("first", 2) => Reply::call("subagent", child("early")).and_call("subagent", child("late")),
        ("first", 3) => Reply::call("workflow", json!({"script": WORKFLOW, "meta": meta})),
        ("first", 4) => {
            let script = "return agent('background')";
            Reply::call("workflow", json!({"script": script, "meta": meta, "run_in_background": true}))
        }
        ("first", 5) => Reply::call("create_goal", json!({"objective": "More", "max_goal_rounds": 1})),
        ("late", 0) => Reply::call("subagent", child("grandchild")),
        (_, 0) if EFFECTS.contains(&task) => Reply::call("act", json!({"effect": task})),
        _ => Reply::say(format!("done {task}")),
    }
}

/// A reply that the model gave to its end, and so was paid for.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Paid {
    pub(super) agent: SessionId,
    /// How many replies came before it in that agent's history.
    pub(super) position: usize,
    pub(super) task: String,
    pub(super) step: usize,
}

/// What has happened outside the harness.
#[derive(Clone, Default)]
pub(super) struct Outside {
    pub(super) paid: Vec<Paid>,
    /// One line for each time that a tool had its effect.
    pub(super) effects: String,
}

type Pause = dyn Fn() -> BoxFuture<'static, ()> + Send + Sync;

/// The model and the tools. They call `pause` wherever a fault could strike.
#[derive(Clone)]
pub(super) struct Play {
    paid: watch::Sender<Vec<Paid>>,
    effects: PathBuf,
    /// The system prompts and tool lists that each agent has sent.
    pub(super) prefixes: Arc<Mutex<HashMap<SessionId, BTreeSet<String>>>>,
    pause: Arc<Pause>,
}

impl Play {
    pub(super) fn new(scratch: &Scratch, before: Outside, pause: Arc<Pause>) -> Result<Self> {
        let effects = scratch.workspace().join("effects");
        std::fs::write(&effects, before.effects)?;
        Ok(Self { paid: watch::Sender::new(before.paid), effects, prefixes: Arc::default(), pause })
    }

    pub(super) fn outside(&self) -> Outside {
        let effects = std::fs::read_to_string(&self.effects).expect("the file of effects stays");
        Outside { paid: self.paid.borrow().clone(), effects }
    }

    pub(super) fn builder(&self, scratch: &Scratch) -> Builder {
        let tools = [self.tool("act", Effects::Once), self.tool("look", Effects::None)];
        let builder = scratch.builder().adapter("play", self.clone()).model("play/model");
        builder.setup("tool-play", move |ctx| Ok(tools.iter().try_for_each(|tool| ctx.register(tool.clone()))?))
    }

    fn tool(&self, name: &str, effects: Effects) -> Tool {
        let play = self.clone();
        let body = move |arguments: Map<String, Value>, _| {
            let play = play.clone();
            async move {
                (play.pause)().await;
                if let Some(effect) = arguments.get("effect").and_then(Value::as_str) {
                    let file = std::fs::File::options().append(true).open(&play.effects);
                    file.and_then(|mut file| file.write_all(format!("{effect}\n").as_bytes())).expect("it is writable");
                }
                (play.pause)().await;
                Ok("ok")
            }
        };
        Tool::new(name, "A test tool.", body).effects(effects)
    }

    /// Two children outlast the root's own turns, so that it is idle while they work.
    async fn wait_for_cue(&self, task: &str) {
        let root_is_done = |paid: &Vec<Paid>| paid.iter().any(|paid| paid.task == "second" && paid.step == 1);
        if ["late", "background"].contains(&task) {
            let _ = self.paid.subscribe().wait_for(root_is_done).await;
        }
    }
}

impl Adapter for Play {
    fn resolve(&self, _: &mut CallConfig) -> Result<ModelInfo, Failure> {
        Ok(ModelInfo::default())
    }

    fn stream(&self, request: Request) -> Chunks {
        let agent = request.agent.as_ref().expect("only agents ask").id().clone();
        let (mut task, mut step, mut position) = (String::new(), 0, 0);
        for message in request.history.iter().map(|node| &node.message) {
            match &*message.source.kind {
                "user" => (task, step) = (message.text(), 0),
                "goal" => (task, step) = ("goal".to_owned(), 0),
                _ if message.role == Role::Assistant => (step, position) = (step + 1, position + 1),
                _ => {}
            }
        }
        let tools: Vec<_> = request.tools.specs.iter().map(|tool| &tool.name).collect();
        let prefix = format!("{tools:?} {:?}", request.system.as_ref().map(|system| system.text()));
        self.prefixes.lock().entry(agent.clone()).or_default().insert(prefix);

        let chunks = ScriptedModel::new([reply(&task, step)]).stream(request);
        let (play, paid) = (self.clone(), Paid { agent, position, task, step });
        let pass_on = move |chunk| {
            let (play, paid) = (play.clone(), paid.clone());
            async move {
                match &chunk {
                    Ok(Chunk::BlockStart { index: 0, .. }) => (play.pause)().await,
                    Ok(Chunk::Finish { .. }) => {
                        play.wait_for_cue(&paid.task).await;
                        (play.pause)().await;
                        play.paid.send_modify(|all| all.push(paid));
                    }
                    _ => {}
                }
                chunk
            }
        };
        chunks.then(pass_on).boxed()
    }
}

/// Makes the root, and returns once both of its prompts are acknowledged.
pub(super) async fn begin(troupe: &Troupe) -> Result<AgentRef> {
    let root = troupe.agent().id(ROOT).max_steps(1000).create().await?;
    root.prompt("first").await?;
    root.prompt("second").await?;
    Ok(root)
}

pub(super) async fn finish(root: &AgentRef) -> Result<()> {
    Ok(tokio::time::timeout(Duration::from_secs(45), root.quiet()).await.context("the work hangs")??)
}
