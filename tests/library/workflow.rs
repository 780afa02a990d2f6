//! Workflows whose actors crash within the process.

use serde_json::json;
use troupe::kernel::Cell;
use troupe::messages::content::Role;
use troupe::messages::workflow::Workflow;
use troupe::testing::{Gate, Reply, ScriptedModel};

use crate::support::Scratch;

const SCRIPT: &str = "return await agent('first') + await agent('second') + await agent('third')";

/// The root calls the workflow and repeats its result. Children echo, and `second` waits at `gate`.
fn model(gate: &Gate) -> ScriptedModel {
    let gate = gate.clone();
    let model = ScriptedModel::from_fn(move |request| {
        let says = |word: &str| request.history.iter().any(|node| node.message.text().contains(word));
        match request.history.iter().find(|node| node.message.role == Role::Tool) {
            Some(result) => Reply::say(result.message.text()),
            None if says("orchestrate") => {
                Reply::call("workflow", json!({"script": SCRIPT, "meta": {"name": "three", "description": "Three"}}))
            }
            None if says("second") => Reply::say("2").held(&gate),
            None => Reply::say(if says("third") { "3" } else { "1" }),
        }
    });
    model.recording()
}

/// The oldest actor of that name that is nearest to `cell`.
fn find(cell: &Cell, name: &str) -> Cell {
    let mut level = vec![cell.clone()];
    while !level.is_empty() {
        if let Some(found) = level.iter().find(|cell| cell.name() == name) {
            return found.clone();
        }
        level = level.iter().flat_map(Cell::children).collect();
    }
    panic!("no actor is named {name}");
}

/// Crashes one actor while the second child works, and gives the run's value and the number of requests.
async fn crashing(name: &str, called_by_model: bool) -> anyhow::Result<(String, usize)> {
    let (scratch, gate) = (Scratch::new(), Gate::new());
    let model = model(&gate);
    let troupe = scratch.builder().scripted(model.clone()).start().await?;
    let agent = troupe.agent().create().await?;
    let work = async {
        match called_by_model {
            true => agent.ask("orchestrate").await,
            false => agent.run_workflow(Workflow::new("three", SCRIPT)).await.map(|report| report.value.to_string()),
        }
    };
    let sabotage = async {
        gate.holding(1).await;
        let actor = find(troupe.ctx().cell(), name);
        actor.crash("a test did it");
        actor.wait_for(|status| status.fault.is_some()).await;
        gate.release();
    };
    let (answer, ()) = tokio::join!(work, sabotage);
    troupe.shutdown().await;
    Ok((answer?.lines().last().unwrap_or_default().to_owned(), model.requests().len()))
}

#[tokio::test]
async fn a_called_run_outlives_each_of_its_actors() -> anyhow::Result<()> {
    for actor in ["tool:workflow", "driver", "scope", "session", "workflow-ptc", "tool-workflow", "subagent"] {
        assert_eq!(crashing(actor, true).await?, ("\"123\"".to_owned(), 5), "{actor}");
    }
    Ok(())
}

#[tokio::test]
async fn a_persons_run_outlives_each_of_its_actors() -> anyhow::Result<()> {
    for actor in ["run", "scope", "session", "workflow-ptc", "subagent"] {
        assert_eq!(crashing(actor, false).await?, ("\"123\"".to_owned(), 3), "{actor}");
    }
    Ok(())
}
