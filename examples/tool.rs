//! Gives agents a tool: an async function with a typed argument.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use troupe::messages::tools::Effects;
use troupe::testing::{self, Reply, ScriptedModel};
use troupe::{Call, Tool, ToolError};

#[derive(Deserialize, JsonSchema)]
struct Lookup {
    /// The order's number. (The model reads this comment.)
    order: u32,
}

async fn order_status(Lookup { order }: Lookup, _: Call) -> Result<String, ToolError> {
    match order {
        7 => Ok("shipped on Tuesday".to_owned()),
        _ => Err(ToolError::new("NO_SUCH_ORDER", format!("there is no order {order}"))),
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    // It only looks, so calls may overlap, and one that a crash cut short may be repeated.
    let tool = Tool::new("order_status", "Look up an order.", order_status).effects(Effects::None).parallel();

    let calls = Reply::call("order_status", json!({"order": 7}))
        .and_call("order_status", json!({"order": 8}))
        .and_call("order_status", json!({"order": "seven"}));
    let model = ScriptedModel::new([calls, Reply::say("Order 7 has shipped.")]).recording();
    let scratch = tempfile::tempdir()?;
    let troupe = testing::builder(scratch.path(), model.clone()).tool(tool).start().await?;
    println!("{}", troupe.agent().create().await?.ask("Where are my orders?").await?);
    troupe.shutdown().await;

    let history = &model.requests()[1].history;
    let results = history.iter().filter(|node| node.message.tool_call_id.is_some());
    let results: Vec<_> = results.map(|node| node.message.text()).collect();
    println!("{results:#?}");
    assert_eq!(results[..2], ["shipped on Tuesday", "Error: there is no order 8"]);
    assert!(results[2].starts_with("Error: invalid arguments"), "such a call never reaches the function");
    Ok(())
}
