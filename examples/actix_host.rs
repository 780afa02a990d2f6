//! Embeds troupe in a program of actix actors. One of them is the agent's tool, and another hears the
//! agent's events and learns of its failures.

use actix::prelude::*;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;
use troupe::actor::{self, AgentActor, AgentFailed, Ask, FailureKind, Monitor, Prompt};
use troupe::messages::records::ToolCalled;
use troupe::testing::{self, Reply, ScriptedModel};
use troupe::{SessionEvent, ToolError};

/// Owns the stock, so no call needs a lock.
struct Warehouse {
    stock: u32,
}

#[derive(Deserialize, JsonSchema)]
struct Reserve {
    /// How many to set aside.
    count: u32,
}

impl Message for Reserve {
    type Result = Result<String, ToolError>;
}

impl Actor for Warehouse {
    type Context = Context<Self>;
}

impl Handler<Reserve> for Warehouse {
    type Result = Result<String, ToolError>;

    fn handle(&mut self, Reserve { count }: Reserve, _: &mut Context<Self>) -> Self::Result {
        self.stock = self.stock.checked_sub(count).ok_or("there are not that many")?;
        Ok(format!("{} are left", self.stock))
    }
}

/// Watches an agent, and reports the tools that it calls and its failures.
struct Auditor(mpsc::UnboundedSender<String>);

impl Actor for Auditor {
    type Context = Context<Self>;
}

impl Handler<SessionEvent> for Auditor {
    type Result = ();

    fn handle(&mut self, logged: SessionEvent, _: &mut Context<Self>) {
        if let Some(call) = logged.event.parse::<ToolCalled>() {
            let _ = self.0.send(format!("called {}", call.name));
        }
    }
}

impl Handler<AgentFailed> for Auditor {
    type Result = ();

    fn handle(&mut self, failed: AgentFailed, _: &mut Context<Self>) {
        if failed.kind != FailureKind::Restarted {
            let _ = self.0.send(format!("failed with {}", failed.cause));
        }
    }
}

fn main() -> anyhow::Result<()> {
    System::new().block_on(async {
        let model = ScriptedModel::new([
            Reply::call("reserve", json!({"count": 3})),
            Reply::say("Three are reserved."),
            Reply::fail("AUTH", "the key was revoked"),
        ]);
        let warehouse = Warehouse { stock: 10 }.start();
        let reserve = actor::tool("reserve", "Sets widgets aside", warehouse.clone().recipient::<Reserve>());
        let scratch = tempfile::tempdir()?;
        let troupe = testing::builder(scratch.path(), model).tool(reserve).start().await?;

        let (report, mut reports) = mpsc::unbounded_channel();
        let auditor = Auditor(report).start();
        let agent = troupe.agent().create().await?;
        actix::spawn(agent.events().forward(auditor.clone().recipient()));
        let agent = AgentActor::new(agent).start();
        agent.do_send(Monitor(auditor.recipient()));

        let answer = agent.send(Ask::new("Reserve three widgets")).await??;
        println!("{answer}");
        assert_eq!(reports.recv().await.as_deref(), Some("called reserve"));
        assert_eq!(warehouse.send(Reserve { count: 0 }).await?.as_deref(), Ok("7 are left"));

        // Nobody waits for this one, so only the monitor tells that it failed.
        agent.do_send(Prompt::new("And two more"));
        assert_eq!(reports.recv().await.as_deref(), Some("failed with AUTH: the key was revoked"));

        troupe.shutdown().await;
        Ok(())
    })
}
