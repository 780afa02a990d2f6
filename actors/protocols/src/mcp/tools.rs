//! Calling a server's tools, and their results as the model sees them.

use std::sync::Arc;

use rmcp::model::{CallToolRequestParams, CallToolResponse};
use serde_json::{Value, json};
use troupe_messages::attachments::Attachments;
use troupe_messages::content::Block;
use troupe_messages::llm::ToolSpec;
use troupe_messages::policy::{Approval, Mode, SandboxPolicy, Verdict};
use troupe_messages::tools::{Call, Effects, Output, Tool, ToolError};

use super::connection::Connection;
use super::listing::{ListedTool, Listing};

/// In one result.
const MAX_IMAGES: usize = 20;

/// The tools in a listing of `server`.
pub(super) fn of<'a>(server: &'a Connection, listing: &'a Listing) -> impl Iterator<Item = Tool> + 'a {
    listing.tools.values().map(|listed| {
        let server = server.clone();
        let called = listed.clone();
        let body = move |call| run(server.clone(), called.clone(), call);
        let mut tool = Tool::untyped(ToolSpec::new("", "", Value::Null), body);
        // One copy of the schema serves every agent.
        tool.spec = listed.spec.clone();
        tool.keeps_extras = listed.takes_anything;
        if listed.read_only { tool.effects(Effects::None).parallel() } else { tool }
    })
}

async fn run(server: Connection, tool: Arc<ListedTool>, call: Call) -> Result<Output, ToolError> {
    permit(&call).await?;
    let arguments = tool.renamed.restore(&call.arguments);
    let params: CallToolRequestParams = serde_json::from_value(json!({"name": tool.name, "arguments": arguments}))?;
    // Dropping the request tells the server to cancel it.
    let request = server.request(|peer| async move { peer.call_tool_once(params).await });
    let cancelled = || ToolError::new("ABORTED", "the call was cancelled; the server may have acted on it");
    match call.cancel.run_until_cancelled(request).await.ok_or_else(cancelled)?? {
        CallToolResponse::Complete(result) => render(&call, &serde_json::to_value(result)?).await,
        _ => Err(ToolError::new("MCP_ERROR", "the tool needs tasks or input from the user, which are not supported")),
    }
}

/// Servers are outside the sandbox, so they must not be a way round a read-only mode.
async fn permit(call: &Call) -> Result<(), ToolError> {
    if call.tool.effects == Effects::None
        || call.ctx.await_service::<dyn SandboxPolicy>().await?.mode(&call.agent) != Mode::ReadOnly
    {
        return Ok(());
    }
    let reason = "the agent is read-only, and the server does not mark this tool as such";
    match call.ctx.service::<dyn Approval>() {
        Ok(approval) if approval.request(call, reason).await == Verdict::AllowedOnce => Ok(()),
        _ => Err(ToolError::new("APPROVAL_DENIED", format!("{reason}; the call was not approved"))),
    }
}

async fn render(call: &Call, result: &Value) -> Result<Output, ToolError> {
    let mut texts = Vec::new();
    let mut images = Vec::new();
    let failed = result["isError"] == true;
    for part in result["content"].as_array().into_iter().flatten() {
        if part["type"] != "image" || failed || images.len() == MAX_IMAGES {
            texts.push(block(part));
            continue;
        }
        match store(call, part).await {
            Ok(stored) => images.extend(stored),
            Err(error) => texts.push(format!("[an image that cannot be shown: {}]", error.message)),
        }
    }
    if texts.is_empty() && !result["structuredContent"].is_null() {
        texts.push(result["structuredContent"].to_string());
    }
    if failed {
        return Err(ToolError::new("MCP_ERROR", texts.join("\n")));
    }
    let mut output = Output::from(texts.join("\n"));
    output.content.extend(images);
    Ok(output)
}

async fn store(call: &Call, image: &Value) -> Result<Vec<Block>, ToolError> {
    let inline = serde_json::from_value(json!({"type": "image", "data": image["data"]}))?;
    call.ctx.service::<dyn Attachments>()?.admit(vec![inline]).await
}

fn block(block: &Value) -> String {
    let field = |name: &str| block[name].as_str().unwrap_or_default();
    match field("type") {
        "text" => field("text").to_owned(),
        "resource" => resource(&block["resource"]),
        "resource_link" => format!("[resource {}: {}]", field("name"), field("uri")),
        kind => format!("[{kind} {}, {} bytes, not shown]", field("mimeType"), field("data").len() / 4 * 3),
    }
}

/// The contents of a resource, under its address.
pub(super) fn resource(contents: &Value) -> String {
    let field = |name: &str| contents[name].as_str().unwrap_or_default();
    match contents["text"].as_str() {
        Some(text) => format!("[resource {}]\n{text}", field("uri")),
        None => {
            format!(
                "[resource {}: {}, {} bytes, not shown]",
                field("uri"),
                field("mimeType"),
                field("blob").len() / 4 * 3
            )
        }
    }
}
