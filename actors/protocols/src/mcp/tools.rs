//! A server's tools as the model sees them: their names and their results.

use std::collections::BTreeMap;
use std::sync::Arc;

use rmcp::model::{CallToolRequestParams, CallToolResponse};
use serde_json::{Value, json};
use troupe_messages::attachments::Attachments;
use troupe_messages::content::Block;
use troupe_messages::llm::ToolSpec;
use troupe_messages::policy::{Approval, Mode, SandboxPolicy, Verdict};
use troupe_messages::tools::{Call, Effects, Output, Tool, ToolError};
use troupe_text::plain;

use super::link::Line;
use super::schema::{self, Renamed};
use crate::project::{digest, shorten};

/// The longest name that every provider takes.
const MAX_NAME: usize = 64;
const MAX_DESCRIPTION_CHARS: usize = 8000;
/// In one result.
const MAX_IMAGES: usize = 20;
/// Of one server's tools together. At about 130,000 tokens, more would leave few models room for a task.
const MAX_LISTING_BYTES: usize = 512 << 10;

/// What a server offers.
#[derive(Default, PartialEq)]
pub(super) struct Listing {
    tools: BTreeMap<String, Offered>,
    /// The tools that were left out, each with the reason.
    dropped: Vec<String>,
    pub(super) instructions: Option<String>,
    pub(super) has_resources: bool,
}

#[derive(PartialEq)]
struct Offered {
    /// The server's own name for it.
    name: Arc<str>,
    spec: Arc<ToolSpec>,
    renamed: Arc<Renamed>,
    read_only: bool,
    /// Its schema lists no names, where that of a tool without parameters has an empty list.
    takes_anything: bool,
}

impl Listing {
    pub(super) fn new(server: &str, listed: Vec<Value>, instructions: Option<&str>, has_resources: bool) -> Self {
        let instructions = instructions.map(str::trim).filter(|text| !text.is_empty());
        let instructions = instructions.map(|text| shorten(text, MAX_DESCRIPTION_CHARS));
        let mut listing = Self { instructions, has_resources, ..Self::default() };
        let mut room = MAX_LISTING_BYTES;
        for tool in listed {
            let why = match offered(server, &tool) {
                Ok(offered) if listing.tools.contains_key(&offered.spec.name) => "it is listed twice",
                Ok(offered) => {
                    let bytes = offered.spec.description.len() + offered.spec.parameters.to_string().len();
                    if let Some(left) = room.checked_sub(bytes) {
                        room = left;
                        listing.tools.insert(offered.spec.name.clone(), offered);
                        continue;
                    }
                    "the server's tools take more than 512 KiB"
                }
                Err(why) => why,
            };
            listing.dropped.push(format!("{} ({why})", shorten(&tool["name"].to_string(), MAX_NAME)));
        }
        listing
    }

    pub(super) fn len(&self) -> usize {
        self.tools.len()
    }

    pub(super) fn warn_of_dropped(&self, server: &str) {
        if !self.dropped.is_empty() {
            tracing::warn!("{}", plain(&format!("MCP server `{server}`: left out {}", self.dropped.join(", "))));
        }
    }

    pub(super) fn tools(&self, line: &Arc<Line>) -> impl Iterator<Item = Tool> {
        self.tools.values().map(|offered| {
            let (line, name, renamed) = (line.clone(), offered.name.clone(), offered.renamed.clone());
            let body = move |call| run(line.clone(), name.clone(), renamed.clone(), call);
            let mut tool = Tool::untyped(ToolSpec::new("", "", Value::Null), body);
            // One copy of the schema serves every agent.
            tool.spec = offered.spec.clone();
            tool.keeps_extras = offered.takes_anything;
            if offered.read_only { tool.effects(Effects::None).parallel() } else { tool }
        })
    }
}

fn offered(server: &str, tool: &Value) -> Result<Offered, &'static str> {
    let name = tool["name"].as_str().filter(|name| !name.is_empty()).ok_or("it has no name")?;
    let mut texts = ["description", "title"].into_iter().filter_map(|key| tool[key].as_str());
    let description = shorten(texts.find(|text| !text.trim().is_empty()).unwrap_or(name), MAX_DESCRIPTION_CHARS);
    let (parameters, renamed) = schema::mend(&tool["inputSchema"])?;
    let takes_anything = tool["inputSchema"].get("properties").is_none()
        && parameters["properties"].as_object().is_none_or(|names| names.is_empty())
        && parameters["additionalProperties"] != false;
    Ok(Offered {
        takes_anything,
        name: name.into(),
        spec: Arc::new(ToolSpec::new(public_name(server, name), description, parameters)),
        renamed: Arc::new(renamed),
        read_only: tool["annotations"]["readOnlyHint"] == true,
    })
}

/// `mcp__<server>__<tool>`. One that has to be changed gets a hash, so that no two become one.
fn public_name(server: &str, tool: &str) -> String {
    let name = format!("mcp__{server}__{tool}");
    if name.len() <= MAX_NAME && name.chars().all(fits) {
        return name;
    }
    format!("{}_{}", stem(&name), &digest(format!("{server}\0{tool}"))[..12])
}

fn fits(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '-')
}

/// What is left of a name that has to be changed.
fn stem(name: &str) -> String {
    name.chars().map(|letter| if fits(letter) { letter } else { '_' }).take(MAX_NAME - 13).collect()
}

/// The pattern for a tool as a user's list names it, where `mcp__<server>` stands for all of a server's tools.
pub(crate) fn tool_pattern(entry: &str) -> String {
    let Some(rest) = entry.strip_prefix("mcp__") else { return entry.to_owned() };
    match (entry.strip_suffix('*'), rest.split_once("__")) {
        (Some(start), _) => stem(start) + "*",
        (None, Some((server, tool))) => public_name(server, tool),
        (None, None) => stem(&format!("{entry}__")) + "*",
    }
}

async fn run(line: Arc<Line>, name: Arc<str>, renamed: Arc<Renamed>, call: Call) -> Result<Output, ToolError> {
    permit(&call).await?;
    let arguments = renamed.restore(&call.arguments);
    let params: CallToolRequestParams = serde_json::from_value(json!({"name": name, "arguments": arguments}))?;
    // Dropping the request tells the server to cancel it.
    let request = line.request(|peer| async move { peer.call_tool_once(params).await });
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
    let (mut texts, mut images, failed) = (Vec::new(), Vec::new(), result["isError"] == true);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_must_change_stay_distinct_and_within_the_limit() {
        let long = "x".repeat(80);
        let names =
            ["a_b", "a.b", "a/b", "é", &format!("{long}1"), &format!("{long}2")].map(|tool| public_name("s", tool));

        assert_eq!(names[0], "mcp__s__a_b");
        assert_eq!(names.iter().collect::<std::collections::BTreeSet<_>>().len(), names.len());
        assert!(names.iter().all(|name| name.len() <= MAX_NAME && name.is_ascii() && !name.contains(['.', '/'])));
    }

    #[test]
    fn tools_that_would_fill_the_window_are_left_out() {
        let tools = (0..100).map(|n| json!({"name": n.to_string(), "description": "x".repeat(8000)}));

        let listing = Listing::new("s", tools.collect(), None, false);

        assert_eq!((listing.len(), listing.dropped.len()), (65, 35));
    }
}
