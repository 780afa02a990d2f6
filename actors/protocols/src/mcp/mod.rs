//! The Model Context Protocol client.
//!
//! A [`Connection`] keeps one server connected. A [`registrar::Registrar`] puts servers' tools into a scope at the
//! start of a step. An `mcp-client` row has one of each for the whole profile. The row `mcp` has a [`Pool`] of
//! connections, from which each agent takes those that its files and its front end name.

mod agent_servers;
mod config;
mod connection;
mod file;
mod listing;
mod pool;
mod registrar;
mod resources;
mod row;
mod schema;
mod session;
mod tools;

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entry, Fault, Plugin};
use troupe_messages::agent::{Agent, Setup};
use troupe_messages::command::Command;
use troupe_messages::host::{Check, Host};
use troupe_messages::mcp::Mcp;

use self::agent_servers::{AgentServers, Attacher};
use self::config::{Reconnect, Timing};
use self::connection::Connection;
pub(crate) use self::file::{ADDRESS_KEYS, FOLDER_VARIABLES, PROJECT_FILE};
use self::file::{Context, USER_FILE};
pub(crate) use self::listing::tool_pattern;
use self::pool::Pool;
pub(crate) use self::resources::McpResources;
pub(crate) use self::row::McpClient;
use crate::project::{self, MAX_FILE_BYTES, Warnings};

/// Gives agents the MCP servers in the user's `mcp.json`, in a trusted project's `.mcp.json`, and from front ends.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct McpServers {
    /// How long a call may take. Default: 60000.
    tool_call_timeout_ms: Option<NonZeroU64>,
    /// How long after a server's start a step still waits for its tools. Default: 5000.
    startup_wait_ms: Option<u32>,
    /// How long a server runs on after its last agent has unloaded. Default: 600000.
    idle_ms: Option<u32>,
    #[serde(default)]
    reconnect: Reconnect,
}

impl Plugin for McpServers {
    const NAME: &'static str = "mcp";
    const INJECT: &'static [&'static str] = &["host"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let host = ctx.service::<Host>()?;
        let timing = Timing::new(self.tool_call_timeout_ms, self.startup_wait_ms, self.reconnect);
        let idle_limit = Duration::from_millis(self.idle_ms.unwrap_or(600_000).into());
        let pool = ctx.spawn_actor("pool", move |ctx| std::future::ready(Ok(Pool::new(ctx, timing, idle_limit))));
        ctx.register(AgentServers { pool, host: host.clone(), warnings: Warnings::default() })?;
        ctx.provide::<dyn Mcp>(Arc::new(Attacher))?;
        ctx.on_parallel(|setup: Arc<Setup>| async move { agent_servers::set_up(&setup.agent).await });
        if host.home.join(USER_FILE).exists() {
            ctx.register(Check::new(USER_FILE, move || std::future::ready(check_file(&host))))?;
        }
        let description = "Show the MCP servers; `reconnect` tries those that are down again";
        Ok(ctx.register(Command::new("mcp", description, command))?)
    }
}

/// What `troupe doctor` says of the user's own file. It starts no server, as those run in an agent's workspace.
fn check_file(host: &Host) -> Result<String, String> {
    let file = host.home.join(USER_FILE);
    let bytes = project::read(&file, MAX_FILE_BYTES).map_err(|error| error.to_string());
    let context = Context { host, folder: &host.cwd, variables: &BTreeMap::new() };
    let servers = bytes.and_then(|bytes| context.servers(&bytes).into_iter().collect::<Result<Vec<_>, _>>());
    let names: Vec<_> =
        servers.map_err(|why| format!("{}: {why}", file.display()))?.into_iter().map(|(it, _)| it.name).collect();
    Ok(format!("servers, not started here: {}", if names.is_empty() { "none".to_owned() } else { names.join(", ") }))
}

async fn command(agent: Agent, rest: String) -> Result<String, Fault> {
    let reconnects = match &*rest.to_lowercase() {
        "" => false,
        "reconnect" => true,
        _ => return Err("use /mcp or /mcp reconnect".into()),
    };
    let own = agent_servers::acquire(&agent.ctx()).await?;
    let known = agent.ctx().entries::<Connection>();
    let mut by_name = BTreeMap::new();
    for server in known.iter().map(Arc::as_ref).chain(&own) {
        by_name.insert(server.name(), server);
    }
    let mut report = Vec::new();
    for (name, server) in by_name {
        if reconnects {
            server.reconnect().await;
        }
        report.push(format!("{name}: {}", server.status()));
    }
    Ok(if report.is_empty() { "There are no MCP servers.".to_owned() } else { report.join("\n") })
}
