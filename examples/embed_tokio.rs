//! Embeds troupe in a plain tokio program: streams an answer, then asks for a typed one.
//!
//! For a real model, start from `Troupe::builder()` and set `DEEPSEEK_API_KEY`.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use troupe::messages::llm::Chunk;
use troupe::messages::records::{AssistantChunk, TurnEnd};
use troupe::testing::{self, Reply, ScriptedModel};

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Estimate {
    hours: u32,
    risky: bool,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = ScriptedModel::new([
        Reply::say("Add the index first, then move the readers.").chunks(8),
        Reply::call("structured_output", json!({"hours": 6, "risky": false})),
    ]);
    let scratch = tempfile::tempdir()?;
    let troupe = testing::builder(scratch.path(), model).start().await?;
    let agent = troupe.agent().create().await?;

    // Subscribe before prompting, so that nothing is missed.
    let mut events = agent.events();
    agent.prompt("How should we migrate the orders table?").await?;
    let mut streamed = String::new();
    while let Some(logged) = events.recv().await {
        let event = logged?.event;
        if let Some(AssistantChunk { chunk: Chunk::TextDelta { text, .. }, .. }) = event.parse() {
            print!("{text}");
            streamed += &text;
        } else if event.is::<TurnEnd>() {
            break;
        }
    }
    assert_eq!(streamed, agent.reply().await?);

    let estimate: Estimate = agent.ask_for("Estimate that work.").await?;
    println!("\n{estimate:?}");
    assert_eq!(estimate, Estimate { hours: 6, risky: false });

    troupe.shutdown().await;
    Ok(())
}
