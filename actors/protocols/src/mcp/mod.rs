//! The Model Context Protocol client.
//!
//! A server is a [`link::Link`], shared by all who ask for the same settings. An [`offer::Offer`] puts
//! its tools into a scope at the start of a step. A row does that for the whole profile; this module does
//! it for one agent, with the servers from files and from its front end.

mod config;
mod connect;
mod file;
mod link;
mod offer;
mod resources;
mod row;
mod schema;
mod tools;

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entry, Fault, Next, Plugin};
use troupe_messages::agent::{Agent, Setup};
use troupe_messages::command::Command;
use troupe_messages::host::{Check, Host};
use troupe_messages::mcp::{Mcp, Server};
use troupe_messages::prompt::Assembly;
use troupe_messages::trust::Untrusted;

use self::config::{Reconnect, Settings, Timing};
use self::file::Surroundings;
pub(crate) use self::file::{ADDRESS_KEYS, FOLDER_VARIABLES};
use self::link::{Known, Link};
use self::offer::Offer;
pub(crate) use self::resources::McpResources;
pub(crate) use self::row::McpClient;
pub(crate) use self::tools::tool_pattern;
use crate::layout::Layout;
use crate::project::{self, MAX_FILE_BYTES, Notices};
use crate::{settings, trust};

pub(crate) const PROJECT_FILE: &str = ".mcp.json";
const USER_FILE: &str = "mcp.json";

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
        let pool = Arc::new(Pool {
            ctx: ctx.clone(),
            host: ctx.service()?,
            timing: Timing::new(self.tool_call_timeout_ms, self.startup_wait_ms, self.reconnect),
            linger: Duration::from_millis(self.idle_ms.unwrap_or(600_000).into()),
            links: Mutex::default(),
            notices: Notices::default(),
        });
        ctx.register(Current(pool.clone()))?;
        ctx.provide::<dyn Mcp>(pool.clone())?;
        if pool.host.home.join(USER_FILE).exists() {
            let host = pool.host.clone();
            ctx.register(Check::new(USER_FILE, move || std::future::ready(check_file(&host))))?;
        }
        ctx.on_parallel(move |setup: Arc<Setup>| {
            let pool = pool.clone();
            async move { pool.set_up(&setup.agent).await }
        });
        let description = "Show the MCP servers; `reconnect` tries those that are down again";
        Ok(ctx.register(Command::new("mcp", description, |agent, rest| async move { command(&agent, &rest) }))?)
    }
}

/// What `troupe doctor` says of the user's own file. It starts no server, as those run in an agent's workspace.
fn check_file(host: &Host) -> Result<String, String> {
    let file = host.home.join(USER_FILE);
    let bytes = project::read(&file, MAX_FILE_BYTES).map_err(|error| error.to_string());
    let surroundings = Surroundings { host, folder: &host.cwd, variables: &BTreeMap::new() };
    let servers = bytes.and_then(|bytes| surroundings.servers(&bytes).into_iter().collect::<Result<Vec<_>, _>>());
    let names: Vec<_> =
        servers.map_err(|why| format!("{}: {why}", file.display()))?.into_iter().map(|(it, _)| it.name).collect();
    Ok(format!("servers, not started here: {}", if names.is_empty() { "none".to_owned() } else { names.join(", ") }))
}

fn command(agent: &Agent, rest: &str) -> Result<String, Fault> {
    let ctx = agent.ctx();
    let (known, own) = (ctx.entries::<Known>(), ctx.entries::<Desk>());
    let own = own.iter().flat_map(|desk| desk.wanted.lock().values().map(|link| link.line.clone()).collect::<Vec<_>>());
    let lines = known.iter().map(|known| known.0.clone()).chain(own);
    let lines: BTreeMap<_, _> = lines.map(|line| (line.name().to_owned(), line)).collect();
    match &*rest.to_lowercase() {
        "" => {}
        "reconnect" => lines.values().for_each(|line| line.reconnect()),
        _ => return Err("use /mcp or /mcp reconnect".into()),
    }
    let report: Vec<_> = lines.iter().map(|(name, line)| format!("{name}: {}", line.status())).collect();
    Ok(if report.is_empty() { "There are no MCP servers.".to_owned() } else { report.join("\n") })
}

/// The connections that agents share.
struct Pool {
    ctx: Ctx,
    host: Arc<Host>,
    timing: Timing,
    linger: Duration,
    links: Mutex<HashMap<Settings, Weak<Link>>>,
    notices: Notices,
}

/// The pool of the row's present life. Agents outlive a restart of the row, and its connections.
struct Current(Arc<Pool>);

impl Entry for Current {
    fn name(&self) -> &str {
        McpServers::NAME
    }
}

impl Mcp for Pool {
    fn attach(&self, agent: &Agent, servers: Vec<Server>) -> Result<(), Fault> {
        for server in servers {
            let link = self.link(self.settings(server, &project::workspace(agent), None));
            Desk::of(agent)?.wanted.lock().insert(link.line.name().to_owned(), link);
        }
        Ok(())
    }
}

impl Pool {
    fn settings(&self, server: Server, cwd: &Path, project: Option<&Path>) -> Settings {
        Settings { server, cwd: cwd.to_owned(), project: project.map(Path::to_owned), timing: self.timing }
    }

    fn link(&self, settings: Settings) -> Arc<Link> {
        let mut links = self.links.lock();
        links.get(&settings).and_then(Weak::upgrade).unwrap_or_else(|| {
            let link = Link::new(&self.ctx, settings.clone());
            link.start();
            links.retain(|_, link| link.strong_count() > 0);
            links.insert(settings, Arc::downgrade(&link));
            link
        })
    }

    async fn set_up(&self, agent: &Agent) -> Result<(), Fault> {
        if let Some(parent) = agent.parent() {
            for desk in parent.ctx().entries::<Desk>().iter() {
                let inherited = desk.wanted.lock().clone();
                inherited.into_values().try_for_each(|link| Desk::of(agent).map(|desk| desk.add(link)))?;
            }
            return Ok(());
        }
        // Only `stat`s happen here unless a file exists: a hop to the blocking pool would cost more.
        let layout = Layout::at_load(agent);
        for folder in layout.folders.iter().filter(|folder| folder.join(PROJECT_FILE).exists()) {
            if let Err(why) = self.add_project(agent, &*Desk::of(agent)?, folder).await {
                self.notices.skipped(agent, "MCP servers", &folder.join(PROJECT_FILE), &why);
                Desk::of(agent)?.untrusted.lock().push(folder.clone());
            }
        }
        let file = self.host.home.join(USER_FILE);
        if file.exists() {
            let path = file.clone();
            match tokio::task::spawn_blocking(move || project::read(&path, MAX_FILE_BYTES)).await? {
                Ok(bytes) => self.add_file(agent, &*Desk::of(agent)?, &file, &bytes, None).await,
                Err(error) => self.notices.warn(format!("cannot read {}: {error}", file.display())),
            }
        }
        Ok(())
    }

    async fn add_project(&self, agent: &Agent, desk: &Desk, folder: &Path) -> Result<(), Untrusted> {
        let file = folder.join(PROJECT_FILE);
        let bytes = trust::read(&self.ctx, folder, &file).await?;
        self.add_file(agent, desk, &file, &bytes, Some(folder)).await;
        Ok(())
    }

    async fn add_file(&self, agent: &Agent, desk: &Desk, file: &Path, bytes: &[u8], project: Option<&Path>) {
        let layout = Layout::at_load(agent);
        let settings = match self.ctx.service::<settings::Settings>() {
            Ok(settings) => settings.files(&layout).await,
            Err(_) => Vec::new(),
        };
        let is_disabled = |name| project.is_some() && settings.iter().any(|file| file.disabled_servers.contains(&name));
        let (folder, variables) = (project.unwrap_or(&layout.workspace), &settings::merged(&settings));
        for server in (Surroundings { host: &self.host, folder, variables }).servers(bytes) {
            match server {
                Ok((server, _))
                    if is_disabled(server.name.clone()) || desk.wanted.lock().contains_key(&server.name) => {}
                Ok((server, cwd)) => desk.add(self.link(self.settings(server, &cwd, project))),
                Err(why) => self.notices.warn(format!("skipped in {}: {why}", file.display())),
            }
        }
    }
}

/// One agent's own servers. An agent that has none has no desk, and its steps pay nothing.
#[derive(Default)]
struct Desk {
    wanted: Mutex<BTreeMap<String, Arc<Link>>>,
    offers: tokio::sync::Mutex<BTreeMap<String, Offer>>,
    /// Projects whose servers were skipped. The user may trust them before a later turn.
    untrusted: Mutex<Vec<PathBuf>>,
    turn: AtomicU32,
}

impl Entry for Desk {
    fn name(&self) -> &str {
        McpServers::NAME
    }
}

impl Desk {
    fn of(agent: &Agent) -> Result<Arc<Self>, Fault> {
        let ctx = agent.ctx();
        if ctx.entries::<Self>().is_empty() && ctx.register(Self::default()).is_ok() {
            ctx.around(|assembly: Assembly, next: Next<Assembly>| async move {
                Self::of(&assembly.agent)?.renew(&assembly.agent).await;
                next.run(assembly).await
            });
            let (desks, pools) = (ctx.entries::<Self>(), ctx.entries::<Current>());
            ctx.defer(async move { desks.iter().zip(pools.iter()).for_each(|(desk, pool)| desk.linger(&pool.0)) });
        }
        Ok(ctx.entries::<Self>().first().ok_or("the agent has been closed")?.clone())
    }

    /// The first server of a name stays.
    fn add(&self, link: Arc<Link>) {
        self.wanted.lock().entry(link.line.name().to_owned()).or_insert(link);
    }

    /// An idle agent unloads between two prompts, and expects its servers to have kept their state.
    fn linger(&self, pool: &Pool) {
        let (links, linger) = (std::mem::take(&mut *self.wanted.lock()), pool.linger);
        pool.ctx.detach(async move {
            tokio::time::sleep(linger).await;
            drop(links);
        });
    }

    async fn renew(&self, agent: &Agent) {
        let (ctx, turn) = (agent.ctx(), agent.session().state().at.turn);
        if let Some(Current(pool)) = ctx.await_entries::<Current>().await.first().map(|current| &**current) {
            if self.turn.swap(turn, Ordering::Relaxed) != turn {
                let untrusted = self.untrusted.lock().clone();
                for folder in untrusted {
                    if pool.add_project(agent, self, &folder).await.is_ok() {
                        self.untrusted.lock().retain(|other| *other != folder);
                    }
                }
            }
            for link in self.wanted.lock().values_mut().filter(|link| link.has_stopped()) {
                *link = pool.link(Settings { timing: pool.timing, ..link.line.settings.clone() });
            }
        }
        let mut offers = self.offers.lock().await;
        let wanted = self.wanted.lock().clone();
        for (name, link) in wanted {
            let offer = offers.entry(name).or_insert_with(|| Offer::new(link.clone()));
            if !Arc::ptr_eq(&offer.link, &link) {
                offer.withdraw().await;
                *offer = Offer::new(link);
            }
            offer.renew(&ctx, agent).await;
        }
    }
}
