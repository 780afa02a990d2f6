//! A server that a profile names, shared by every agent that sees the row.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::sync::Arc;

use futures::FutureExt;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entry, Fault, Next, Plugin};
use troupe_messages::agent::Setup;
use troupe_messages::host::{Check, Host};
use troupe_messages::mcp::{Server, Transport};
use troupe_messages::prompt::Assembly;

use super::config::{Reconnect, Settings, Timing};
use super::connection::Connection;
use super::registrar::{self, Registrar};
use crate::project;

/// Connects to one MCP server, and offers its tools as `mcp__<serverName>__<tool>`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct McpClient {
    /// Up to 32 letters, digits, `_` and `-`; unique among the rows.
    server_name: String,
    /// Default: whichever of `command` and `url` is given decides.
    transport: Option<Kind>,
    /// For `stdio`: the program. It runs outside the sandbox.
    command: Option<PathBuf>,
    /// Its arguments.
    #[serde(default)]
    args: Vec<String>,
    /// Variables for it. It inherits none that looks like a key.
    #[serde(default)]
    env: BTreeMap<String, Option<String>>,
    /// Where it starts. Default: where troupe did.
    cwd: Option<PathBuf>,
    /// For `streamable-http`: the address.
    url: Option<String>,
    /// Headers for each request.
    #[serde(default)]
    headers: BTreeMap<String, String>,
    /// How long a call may take. Default: 60000.
    tool_call_timeout_ms: Option<NonZeroU64>,
    /// How long after the server's start a step still waits for its tools. Default: 5000.
    startup_wait_ms: Option<u32>,
    /// Connect at boot, and fail the boot if that fails.
    #[serde(default)]
    fail_on_startup_error: bool,
    #[serde(default)]
    reconnect: Reconnect,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum Kind {
    Stdio,
    #[serde(alias = "http")]
    StreamableHttp,
}

impl McpClient {
    fn settings(self, host: &Host) -> Result<Settings, Fault> {
        let fits = |letter: char| letter.is_ascii_alphanumeric() || matches!(letter, '_' | '-');
        if !(1..=32).contains(&self.server_name.len()) || !self.server_name.chars().all(fits) {
            return Err("serverName must be 1 to 32 letters, digits, `_` or `-`".into());
        }
        let transport = match (self.transport, self.command, self.url) {
            (None | Some(Kind::Stdio), Some(command), None) => {
                // `!!js process.env.X` gives nothing for a variable that is not set.
                let env = self.env.into_iter().filter_map(|(name, value)| Some((name, value?))).collect();
                Transport::Stdio { command, args: self.args, env }
            }
            (None | Some(Kind::StreamableHttp), None, Some(url)) => Transport::Http { url, headers: self.headers },
            _ => return Err("give either `command` (transport stdio) or `url` (transport streamable-http)".into()),
        };
        Ok(Settings {
            server: Server::new(self.server_name, transport),
            cwd: self.cwd.map_or_else(|| host.cwd.clone(), |cwd| project::resolve(host, &cwd)),
            project: None,
        })
    }
}

impl Plugin for McpClient {
    const NAME: &'static str = "mcp-client";
    const INJECT: &'static [&'static str] = &["host"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let must_start = self.fail_on_startup_error;
        let timing = Timing::new(self.tool_call_timeout_ms, self.startup_wait_ms, self.reconnect);
        let server = Connection::spawn(&ctx, self.settings(&*ctx.service::<Host>()?)?, timing);
        ctx.register(server.clone())?;
        keep_tools_registered(&ctx, server.clone());

        // With the first agent, so that rows connect side by side, and a boot without one starts nothing.
        let unstarted = server.clone();
        ctx.optional().on_parallel(move |_: Arc<Setup>| {
            unstarted.start();
            std::future::ready(Ok(()))
        });
        let name = server.name().to_owned();
        if must_start {
            server.first_attempt().await.map_err(|cause| format!("cannot connect to MCP server `{name}`: {cause}"))?;
        }
        Ok(ctx.register(Check::new(&format!("mcp {name}"), move || {
            let server = server.clone();
            async move { server.first_attempt().await.map(|()| server.status()) }
        }))?)
    }
}

fn keep_tools_registered(ctx: &Ctx, server: Connection) {
    let servers = vec![server];
    let at_start = servers.clone();
    let registrar = ctx.spawn_actor(registrar::NAME, move |ctx| Registrar::start(ctx, at_start.clone()).map(Ok));
    let row = ctx.clone();
    ctx.optional().around(move |assembly: Assembly, next: Next<Assembly>| {
        let registrar = registrar.clone();
        let row = row.clone();
        let servers = servers.clone();
        async move {
            registrar::update(&registrar, &row, &assembly.agent, servers).await?;
            next.run(assembly).await
        }
    });
}
