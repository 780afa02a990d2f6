//! One agent's own servers: those from files, from its front end, and from its parent.
//!
//! Which servers it wants is a set of immutable entries in its scope, so no crash loses that. An agent that wants
//! none has no listener and no actor, and its steps pay nothing.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use troupe_kernel::{Address, Ctx, Entry, Fault, Next};
use troupe_messages::agent::Agent;
use troupe_messages::host::Host;
use troupe_messages::mcp::{Mcp, Server};
use troupe_messages::prompt::Assembly;

use super::config::Settings;
use super::connection::Connection;
use super::file::{Context, PROJECT_FILE, USER_FILE};
use super::pool::{self, Holder, Pool};
use super::registrar::{self, Registrar};
use crate::layout::Layout;
use crate::project::{self, Warnings};
use crate::{settings, trusted};

/// The rank of a server from a file or from the parent, and that of one from the front end, which replaces it.
const LISTED: u8 = 0;
const ATTACHED: u8 = 1;

/// What the row `mcp` gives agents. They outlive a restart of the row, so they look this up at each use.
pub(super) struct AgentServers {
    pub(super) pool: Address<Pool>,
    pub(super) host: Arc<Host>,
    pub(super) warnings: Warnings,
}

/// A server that the agent wants. Of two with one name the higher rank counts, or else the first.
struct Wanted {
    key: String,
    settings: Settings,
}

/// The name under which the agent holds its servers in the pool.
struct Lease(Holder);

impl Entry for AgentServers {
    fn name(&self) -> &str {
        "mcp"
    }
}

impl Entry for Wanted {
    fn name(&self) -> &str {
        &self.key
    }
}

impl Entry for Lease {
    fn name(&self) -> &str {
        "mcp"
    }
}

/// The `mcp` service.
pub(super) struct Attacher;

impl Mcp for Attacher {
    fn attach(&self, agent: &Agent, servers: Vec<Server>) -> Result<(), Fault> {
        // Of two with one name, the later counts.
        for server in servers.into_iter().rev() {
            want(&agent.ctx(), ATTACHED, Settings { server, cwd: project::workspace(agent), project: None });
        }
        enable(&agent.ctx());
        Ok(())
    }
}

/// Gives an agent that is loading its parent's servers, or else those in its files.
pub(super) async fn set_up(agent: &Agent) -> Result<(), Fault> {
    let ctx = agent.ctx();
    let mut has_file = false;
    if let Some(parent) = agent.parent() {
        wanted(&parent.ctx()).into_iter().for_each(|settings| want(&ctx, LISTED, settings));
    } else if let Some(servers) = ctx.entries::<AgentServers>().first() {
        has_file = servers.read_files(agent).await?;
    }
    if has_file || !ctx.entries::<Wanted>().is_empty() {
        enable(&ctx);
    }
    Ok(())
}

/// The agent's connections, which start if they have not.
pub(super) async fn acquire(ctx: &Ctx) -> Result<Vec<Connection>, Fault> {
    let servers = ctx.await_entries::<AgentServers>().await;
    let leases = ctx.entries::<Lease>();
    let Some((servers, lease)) = servers.first().zip(leases.first()) else { return Ok(Vec::new()) };
    let request = |reply| pool::Message::Acquire { holder: lease.0.clone(), wanted: wanted(ctx), reply };
    Ok(servers.pool.ask(request).await?)
}

fn want(ctx: &Ctx, rank: u8, settings: Settings) {
    let _ = ctx.register(Wanted { key: format!("{rank}:{}", settings.server.name), settings });
}

fn wanted(ctx: &Ctx) -> Vec<Settings> {
    let all = ctx.entries::<Wanted>();
    let by_name: BTreeMap<_, _> = all.iter().map(|wanted| (&wanted.settings.server.name, &wanted.settings)).collect();
    by_name.into_values().cloned().collect()
}

/// Connects in the background, and from now on updates the agent's tools before each step.
fn enable(ctx: &Ctx) {
    let holder = Holder::random();
    if ctx.register(Lease(holder.clone())).is_ok() {
        ctx.around(|assembly: Assembly, next: Next<Assembly>| async move {
            before_step(&assembly.agent).await?;
            next.run(assembly).await
        });
        let scope = ctx.scope().clone();
        ctx.defer(async move {
            if let Some(servers) = scope.entries::<AgentServers>().first() {
                servers.pool.tell(pool::Message::Release(holder));
            }
        });
    }
    let own = ctx.clone();
    ctx.detach(async move { drop(acquire(&own).await) });
}

async fn before_step(agent: &Agent) -> Result<(), Fault> {
    let ctx = agent.ctx();
    let opens_turn = agent.session().state().at.step == 0;
    if opens_turn
        && agent.parent().is_none()
        && let Some(servers) = ctx.entries::<AgentServers>().first()
    {
        servers.read_newly_trusted(agent).await?;
    }
    let connections = match registrar::offered(&ctx, &wanted(&ctx)) {
        Some(connections) => connections,
        None => acquire(&ctx).await?,
    };
    if connections.is_empty() && ctx.find::<Registrar>().is_none() {
        return Ok(());
    }
    let registrar = ctx.find_or_spawn(registrar::NAME, |ctx| async {
        let connections = acquire(&ctx).await?;
        Ok(Registrar::start(ctx, connections).await)
    });
    Ok(registrar::update(&registrar, &ctx, agent, connections).await?)
}

impl AgentServers {
    /// Tells whether the agent has any file of servers.
    ///
    /// Only `stat`s happen here unless one exists: a hop to the blocking pool would cost more.
    async fn read_files(&self, agent: &Agent) -> Result<bool, Fault> {
        let mut has_file = false;
        for folder in &Layout::at_load(agent).folders {
            let file = folder.join(PROJECT_FILE);
            if file.exists() {
                has_file = true;
                match trusted::read(&agent.ctx(), folder, &file).await {
                    Ok(bytes) => self.add(agent, &file, &bytes, Some(folder)).await?,
                    Err(why) => self.warnings.skipped(agent, "MCP servers", &file, &why),
                }
            }
        }
        let file = self.host.home.join(USER_FILE);
        if file.exists() {
            match project::read_async(&file).await {
                Ok(bytes) => self.add(agent, &file, &bytes, None).await?,
                Err(error) => self.warnings.warn(format!("cannot read {}: {error}", file.display())),
            }
        }
        Ok(has_file)
    }

    /// The user may trust a project between two turns. If they have not, they have been told.
    async fn read_newly_trusted(&self, agent: &Agent) -> Result<(), Fault> {
        let listed = agent.ctx().entries::<Wanted>();
        for folder in &Layout::at_load(agent).folders {
            let file = folder.join(PROJECT_FILE);
            if !listed.iter().any(|server| server.settings.project.as_ref() == Some(folder))
                && file.exists()
                && let Ok(bytes) = trusted::read(&agent.ctx(), folder, &file).await
            {
                self.add(agent, &file, &bytes, Some(folder)).await?;
            }
        }
        Ok(())
    }

    async fn add(&self, agent: &Agent, file: &Path, bytes: &[u8], project: Option<&Path>) -> Result<(), Fault> {
        let layout = Layout::at_load(agent);
        let settings = settings::files(&agent.ctx(), &layout).await?;
        let is_disabled = |name: &String| settings.iter().any(|file| file.disabled_servers.contains(name));
        let folder = project.unwrap_or(&layout.workspace);
        let context = Context { host: &self.host, folder, variables: &settings::merged(&settings) };
        for server in context.servers(bytes) {
            match server {
                Ok((server, _)) if project.is_some() && is_disabled(&server.name) => {}
                Ok((server, cwd)) => {
                    want(&agent.ctx(), LISTED, Settings { server, cwd, project: project.map(Into::into) })
                }
                Err(why) => self.warnings.warn(format!("skipped in {}: {why}", file.display())),
            }
        }
        Ok(())
    }
}
