//! A service with state of its own: an actor that is built anew from the log, and a tool that uses it.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use troupe::kernel::{Actor, ActorCtx, Reply, Service};
use troupe::messages::agent::Agent;
use troupe::messages::log::Record;
use troupe::testing::{self, ScriptedModel};
use troupe::{Call, Ctx, Fault, Plugin, Tool, ToolError};

/// Hands out each agent's ticket numbers.
#[async_trait]
trait Tickets: Send + Sync {
    async fn issue(&self, agent: &Agent) -> Result<u32, Fault>;
}

impl Service for dyn Tickets {
    const KEY: &'static str = "tickets";
}

#[derive(Serialize, Deserialize)]
struct Issued {
    number: u32,
}

impl Record for Issued {
    const TYPE: &'static str = "ticket/issued";
}

struct Counter {
    ctx: ActorCtx<Self>,
    agent: Agent,
    last: u32,
}

enum Message {
    Issue(Reply<Result<u32, Fault>>),
}

impl Counter {
    /// Runs on first use and after each crash.
    async fn start(ctx: ActorCtx<Self>, agent: Agent) -> Result<Self, Fault> {
        // What the last life appended may still be on its way.
        agent.session().sync().await?;
        let last = agent.session().state().latest::<Issued>().map_or(0, |issued| issued.number);
        Ok(Self { ctx, agent, last })
    }
}

impl Actor for Counter {
    type Message = Message;

    fn handle(&mut self, Message::Issue(reply): Message) {
        self.last += 1;
        let number = self.last;
        let stored = self.agent.session().commit(Issued { number });
        // A handler never awaits. The caller hears once the number is on disk.
        self.ctx.reply_with(reply, async move { stored.await.map(|_| number).map_err(Fault::from) });
    }
}

/// The service itself has no state. It finds the agent's actor, and asks.
struct TicketService {
    plugin: Ctx,
}

#[async_trait]
impl Tickets for TicketService {
    async fn issue(&self, agent: &Agent) -> Result<u32, Fault> {
        let (owner, plugin) = (agent.clone(), self.plugin.clone());
        let counter = agent.ctx().find_or_spawn("tickets", move |ctx: ActorCtx<Counter>| {
            ctx.stop_with(&plugin);
            Counter::start(ctx, owner.clone())
        });
        counter.ask(Message::Issue).await?
    }
}

#[derive(Deserialize, JsonSchema)]
struct OpenTicket {
    /// What the ticket is about.
    title: String,
}

async fn open_ticket(OpenTicket { title }: OpenTicket, call: Call) -> Result<String, ToolError> {
    let tickets = call.ctx.await_service::<dyn Tickets>().await?;
    let number = tickets.issue(&call.agent).await?;
    Ok(format!("Opened #{number}: {title}"))
}

/// Gives the model `open_ticket`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct ToolTickets {}

impl Plugin for ToolTickets {
    const NAME: &'static str = "tool-tickets";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.provide::<dyn Tickets>(Arc::new(TicketService { plugin: ctx.clone() }))?;
        ctx.register(Tool::new("open_ticket", "Open a ticket.", open_ticket))?;
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let open = |title| testing::Reply::call("open_ticket", json!({"title": title}));
    let done = || testing::Reply::say("Opened.");
    let model = ScriptedModel::new([open("first"), done(), open("second"), done()]).recording();
    let scratch = tempfile::tempdir()?;
    let troupe = testing::builder(scratch.path(), model.clone()).plugin(ToolTickets {}).start().await?;
    let agent = troupe.agent().create().await?;
    agent.ask("Open a ticket").await?;

    let counter = troupe.ctx().cell().find("scope/tickets").expect("the first call has started it");
    counter.crash("to see it come back");
    counter.wait_for(|status| status.restarts == 1).await;
    agent.ask("Open another").await?;
    troupe.shutdown().await;

    let history = &model.requests()[3].history;
    let results = history.iter().filter(|node| node.message.tool_call_id.is_some());
    let results: Vec<_> = results.map(|node| node.message.text()).collect();
    println!("{results:#?}");
    assert_eq!(results, ["Opened #1: first", "Opened #2: second"]);
    Ok(())
}
