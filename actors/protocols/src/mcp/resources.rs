//! The three tools that reach servers' resources.

use std::sync::{Arc, OnceLock};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use troupe_kernel::{Ctx, Entry, Fault, Plugin};
use troupe_messages::agent::Agent;
use troupe_messages::tools::{Call, Effects, Tool, ToolError};

use super::connection::{Connection, ask};
use super::tools::resource;

/// Lets agents list and read resources. An agent gets the tools once one of its servers has any.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct McpResources {}

impl Plugin for McpResources {
    const NAME: &'static str = "mcp-resources";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.register(ResourceTools::default())?)
    }
}

#[derive(Default)]
struct ResourceTools(OnceLock<[Tool; 3]>);

impl Entry for ResourceTools {
    fn name(&self) -> &str {
        McpResources::NAME
    }
}

/// Gives the agent those of the tools that it lacks and may have.
pub(super) fn offer(agent: &Agent) {
    let ctx = agent.ctx();
    let kits = ctx.entries::<ResourceTools>();
    let present = ctx.entries::<Tool>();
    for tool in kits.iter().flat_map(|kit| kit.0.get_or_init(tools)) {
        if present.named(tool.name()).is_none() && ctx.scope().admits(tool) {
            let _ = ctx.register(tool.clone());
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct List {
    /// The server's name. Default: the first page of each server.
    server: Option<String>,
    /// The `nextCursor` of that server's previous page.
    cursor: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct Read {
    /// The server's name.
    server: String,
    /// An address from a list, or a template that you have filled in.
    uri: String,
}

fn tools() -> [Tool; 3] {
    let lister = |name, description, method| Tool::new(name, description, move |page, call| list(method, page, call));
    [
        lister("list_mcp_resources", "List the documents and data that MCP servers offer.", "resources/list"),
        lister("list_mcp_resource_templates", "List the patterns of MCP resource URIs.", "resources/templates/list"),
        Tool::new("read_mcp_resource", "Read one resource from an MCP server.", read),
    ]
    .map(|tool| tool.effects(Effects::None).parallel())
}

/// The named server, or all that have resources.
fn servers(call: &Call, name: Option<&str>) -> Result<Vec<Arc<Connection>>, ToolError> {
    let known = call.ctx.entries::<Connection>();
    let all: Vec<_> = known.iter().filter(|server| server.listing().has_resources).cloned().collect();
    let Some(name) = name else { return Ok(all) };
    all.iter().find(|server| server.name() == name).map(|server| vec![server.clone()]).ok_or_else(|| {
        let names: Vec<_> = all.iter().map(|server| server.name()).collect();
        ToolError::new("INVALID_ARGS", format!("no server `{name}` has resources; these do: {}", names.join(", ")))
    })
}

async fn request(server: &Connection, method: &str, params: Value) -> Result<Value, ToolError> {
    server.request(|peer| async move { ask(&peer, method, params).await }).await
}

async fn list(method: &'static str, page: List, call: Call) -> Result<String, ToolError> {
    let params = match (&page.server, &page.cursor) {
        (None, Some(_)) => return Err(ToolError::new("INVALID_ARGS", "a cursor needs its server")),
        (_, Some(cursor)) => json!({"cursor": cursor}),
        (_, None) => json!({}),
    };
    let mut pages = serde_json::Map::new();
    for server in servers(&call, page.server.as_deref())? {
        let answer = match request(&server, method, params.clone()).await {
            Err(error) if page.server.is_none() => json!({"error": error.message}),
            answer => answer?,
        };
        pages.insert(server.name().to_owned(), answer);
    }
    Ok(Value::Object(pages).to_string())
}

async fn read(wanted: Read, call: Call) -> Result<String, ToolError> {
    let mut texts = Vec::new();
    for server in servers(&call, Some(&wanted.server))? {
        let answer = request(&server, "resources/read", json!({"uri": wanted.uri})).await?;
        texts.extend(answer["contents"].as_array().into_iter().flatten().map(resource));
    }
    Ok(texts.join("\n"))
}
