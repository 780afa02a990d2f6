//! The actor that runs one agent's own plugins. It starts with those that the log says are on.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use troupe_kernel::{Actor, ActorCtx, Address, Cell, Ctx, Fault, Mounted, Plugin, Reply, Row};
use troupe_messages::agent::Agent;
use troupe_messages::ids::SessionId;
use troupe_messages::log::Record;

use crate::bridge::{self, Options};
use crate::script::Script;

const MAX_RUNNING: usize = 8;

/// From here on an agent's plugin runs with this approved text or, without one, is stopped.
#[derive(Serialize, Deserialize)]
struct Switched {
    name: String,
    source: Option<String>,
}

impl Record for Switched {
    const TYPE: &'static str = "extension/switched";
}

/// Starts the plugins that were on when the agent unloaded.
pub(super) async fn restore(agent: &Agent) -> Result<(), Fault> {
    if !switched_on(agent).is_empty() {
        address(agent).ask(Message::List).await?;
    }
    Ok(())
}

pub(super) async fn list(agent: &Agent) -> Result<Vec<Cell>, Fault> {
    Ok(address(agent).ask(Message::List).await?)
}

pub(super) async fn start(agent: &Agent, name: String, source: String) -> Result<(), Fault> {
    address(agent).ask(|reply| Message::Start { name, source, reply }).await?
}

/// Tells whether it was running.
pub(super) async fn stop(agent: &Agent, name: &str) -> Result<bool, Fault> {
    agent.session().append(Switched { name: name.to_owned(), source: None }).await?;
    Ok(address(agent).ask(|reply| Message::Stop(name.to_owned(), reply)).await?)
}

fn address(agent: &Agent) -> Address<OwnPlugins> {
    let owner = agent.clone();
    agent.ctx().find_or_spawn("own-plugins", move |ctx| OwnPlugins::from_log(ctx, owner.clone()))
}

/// The text of each plugin that is on, by name.
fn switched_on(agent: &Agent) -> Vec<(String, String)> {
    let latest: BTreeMap<_, _> =
        agent.session().state().own().map(|Switched { name, source }| (name, source)).collect();
    latest.into_iter().filter_map(|(name, source)| Some((name, source?))).collect()
}

enum Message {
    Start { name: String, source: String, reply: Reply<Result<(), Fault>> },
    Started { name: String, row: Result<Mounted, Fault>, reply: Reply<Result<(), Fault>> },
    Stop(String, Reply<bool>),
    List(Reply<Vec<Cell>>),
}

struct OwnPlugins {
    ctx: ActorCtx<Self>,
    agent: Agent,
    rows: BTreeMap<String, Mounted>,
}

impl Actor for OwnPlugins {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Start { reply, .. } if self.rows.len() >= MAX_RUNNING => {
                let _ = reply.send(Err(format!("at most {MAX_RUNNING} plugins may run; stop one first").into()));
            }
            Message::Start { name, source, reply } => {
                let started = switch_on(Ctx::clone(&self.ctx), self.agent.clone(), name.clone(), source);
                self.ctx.pipe(async move { Message::Started { name, row: started.await, reply } });
            }
            Message::Started { name, row, reply } => {
                let _ = reply.send(row.map(|row| drop(self.rows.insert(name, row))));
            }
            Message::Stop(name, reply) => {
                let row = self.rows.remove(&name);
                self.ctx.detach(async move {
                    if let Some(row) = &row {
                        row.unload().await;
                    }
                    let _ = reply.send(row.is_some());
                });
            }
            Message::List(reply) => drop(reply.send(self.rows.values().map(|row| row.cell().clone()).collect())),
        }
    }
}

impl OwnPlugins {
    async fn from_log(ctx: ActorCtx<Self>, agent: Agent) -> Result<Self, Fault> {
        let mut rows = BTreeMap::new();
        for (name, source) in switched_on(&agent) {
            match mount(&ctx, &agent, &name, source).await {
                Ok(row) => drop(rows.insert(name, row)),
                // Its tool's name may have been taken since, which must not lock the session.
                Err(fault) => {
                    tracing::warn!("the plugin `{name}` of agent {} did not start again: {fault}", agent.id())
                }
            }
        }
        Ok(Self { ctx, agent, rows })
    }
}

async fn switch_on(ctx: Ctx, agent: Agent, name: String, source: String) -> Result<Mounted, Fault> {
    let row = mount(&ctx, &agent, &name, source.clone()).await?;
    if let Err(error) = agent.session().append(Switched { name, source: Some(source) }).await {
        row.unload().await;
        return Err(error.into());
    }
    Ok(row)
}

async fn mount(ctx: &Ctx, agent: &Agent, name: &str, source: String) -> Result<Mounted, Fault> {
    let plugin = OwnPlugin { script: Script::new(format!("{name}.js"), source), author: agent.id().clone() };
    Ok(ctx.mount_all([Row::new(plugin).with_id(format!("plugin:{name}"))]).await?.remove(0))
}

#[derive(Clone)]
struct OwnPlugin {
    script: Script,
    author: SessionId,
}

impl Plugin for OwnPlugin {
    const NAME: &'static str = "own-plugin";
    const FOREIGN: bool = true;

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        bridge::connect(&ctx, self.script.run(&ctx)?, Options { config: Value::Null, author: Some(self.author) }).await
    }
}
