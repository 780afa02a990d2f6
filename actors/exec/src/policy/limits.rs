//! The provider of [`SandboxPolicy`]: from an agent's mode to the paths of one call.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::{Mutex, OnceCell};
use troupe_kernel::{BlockingPool, Ctx, Entry, Fault};
use troupe_messages::agent::Agent;
use troupe_messages::fs::Spill;
use troupe_messages::host::Host;
use troupe_messages::policy::{Approval, Ceiling, Confinement, Escalation, Mode, ModeSet, SandboxPolicy, Verdict};
use troupe_messages::remote::Remote;
use troupe_messages::subprocess::CommandEnv;
use troupe_messages::tools::{Call, ToolError};

use super::lineage;
use super::private::Private;
use super::surveyor::Surveyor;
use super::workspace::Workspace;
use crate::per_agent::PerAgent;

/// What the profile says, with paths as it gives them.
pub(super) struct Settings {
    /// For a session that has not logged a mode.
    pub(super) mode: Mode,
    pub(super) network: bool,
    pub(super) writable: Vec<PathBuf>,
    pub(super) hidden: Vec<PathBuf>,
    pub(super) host: Arc<Host>,
}

/// The paths that all agents share. They are resolved at the first call, which keeps the boot quick.
struct Shared {
    writable: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
    private: Private,
    /// The host that they are on, if it is not this one.
    remote: Option<Arc<Remote>>,
}

impl Shared {
    fn find(disk: &Surveyor, settings: &Settings, remote: Option<Arc<Remote>>) -> Result<Self, Fault> {
        let (here, host) = (&*settings.host, &**remote.as_ref().map_or(&settings.host, |remote| &remote.host));
        let own = |host: &Host| {
            let paths = [&host.home].into_iter().chain(&host.dsh_home).chain(&host.config_files);
            paths.map(|path| host.cwd.join(path)).collect::<Vec<_>>()
        };
        // Homes that this run does not use may hold keys all the same, and two hosts may share a disk.
        let usual =
            host.var("HOME").map(Path::new).into_iter().flat_map(|home| [home.join(".troupe"), home.join(".dsh")]);
        let others = usual.chain(remote.iter().flat_map(|_| own(here))).filter(|path| disk.exists(path));
        let hidden: Vec<_> = own(host).into_iter().chain(others).chain(settings.hidden.iter().cloned()).collect();
        let all = |paths: &[PathBuf]| -> Result<Vec<_>, String> {
            paths.iter().map(|path| Ok(disk.resolve(&host.path(path)?))).collect()
        };
        let (writable, hidden) = (all(&settings.writable)?, all(&hidden)?);
        Ok(Self { writable, hidden, private: Private::find(disk, host, remote.as_deref()), remote })
    }
}

pub(super) struct Limits {
    ctx: Ctx,
    pub(super) settings: Arc<Settings>,
    shared: OnceCell<Arc<Shared>>,
    /// Found anew when the row that reaches the other host has been replaced.
    shared_remotely: Mutex<Option<Arc<Shared>>>,
    workspaces: PerAgent<OnceCell<Arc<Workspace>>>,
    surveys: BlockingPool,
}

impl Limits {
    pub(super) fn new(ctx: Ctx, settings: Settings) -> Self {
        let settings = Arc::new(settings);
        Self {
            ctx,
            settings,
            shared: OnceCell::new(),
            shared_remotely: Mutex::default(),
            workspaces: PerAgent::default(),
            surveys: BlockingPool::default(),
        }
    }

    pub(super) fn has_network(&self, mode: Mode) -> bool {
        mode == Mode::DangerFullAccess || (mode == Mode::WorkspaceWrite && self.settings.network)
    }

    /// The mode that the call asks for, once it may have it.
    async fn granted_mode(&self, call: &Call, escalation: &Escalation) -> Result<Mode, ToolError> {
        let current = self.mode(&call.agent);
        let Some(wanted) = escalation.sandbox_permissions.filter(|wanted| *wanted > current) else {
            return Ok(current);
        };
        let Some(justification) = escalation.justification.as_deref().filter(|text| !text.trim().is_empty()) else {
            return Err(ToolError::new("INVALID_ARGS", "sandbox_permissions needs a justification for the user"));
        };
        let refused =
            |code, why: &str| Err(ToolError::new(code, format!("{wanted} was not granted: {why}. Nothing was done")));
        if let Some((ceiling, name)) = ceiling(&call.agent).filter(|(ceiling, _)| *ceiling < wanted) {
            return refused("SANDBOX_CEILING", &format!("{name} allows no more than {ceiling}"));
        }
        let verdict = match self.ctx.service::<dyn Approval>() {
            Ok(approval) => approval.request(call, &format!("escalate sandbox to {wanted}: {justification}")).await,
            Err(_) => Verdict::Unavailable,
        };
        match verdict {
            Verdict::AllowedOnce => Ok(wanted),
            Verdict::Rejected => {
                refused("APPROVAL_REJECTED", "the request was rejected, so do not look for a way around")
            }
            Verdict::Cancelled => refused("ABORTED", "the request was cancelled"),
            _ => refused("APPROVAL_UNAVAILABLE", "nobody is there to approve it"),
        }
    }

    async fn confinement(&self, agent: &Agent, mode: Mode) -> Result<Confinement, Fault> {
        let (shared, workspace) = (self.shared().await?, self.workspace(agent).await?);
        // A tree inside a hidden one can be opened, but never the hidden one itself.
        let open = |tree: &&PathBuf| !shared.hidden.contains(tree);
        let mut confinement = Confinement::new(mode);
        confinement.network = self.has_network(mode);
        confinement.hidden.clone_from(&shared.hidden);
        confinement.readable.extend(self.ctx.service::<dyn Spill>().map(|spill| spill.directory(agent)));
        let root = agent.root().header();
        if mode == Mode::DangerFullAccess {
            // A call that was let out for once may need a file that another has left.
            confinement.temp = (self.mode(agent) == Mode::WorkspaceWrite).then(|| shared.private.temp(root));
            return Ok(confinement);
        }
        if mode == Mode::ReadOnly {
            confinement.readable.extend(workspace.granted.then_some(&workspace.root).filter(open).cloned());
        } else {
            confinement.writable = workspace.writable.iter().chain(&shared.writable).filter(open).cloned().collect();
            // What the profile opens is open on every backend.
            confinement.guarded =
                workspace.guarded.iter().filter(|tree| !shared.writable.contains(tree)).cloned().collect();
            confinement.protected.clone_from(&workspace.protected);
        }
        shared.private.add_temp(&mut confinement, root, &workspace, &shared.writable);
        if self.ctx.service::<dyn CommandEnv>().is_ok_and(|variables| variables.has_private_caches()) {
            shared.private.add_cache(&mut confinement, &workspace);
        }
        Ok(confinement)
    }

    async fn shared(&self) -> Result<Arc<Shared>, Fault> {
        let find = |remote: Option<Arc<Remote>>| {
            let settings = self.settings.clone();
            Surveyor::run(&self.surveys, remote.clone(), move |disk| {
                Shared::find(disk, &settings, remote).map(Arc::new)
            })
        };
        let Some(remote) = Remote::find(&self.ctx).await else {
            return self.shared.get_or_try_init(|| find(None)).await.cloned();
        };
        let mut known = self.shared_remotely.lock().await;
        match known.as_ref().filter(|shared| shared.remote.as_ref().is_some_and(|old| Arc::ptr_eq(old, &remote))) {
            Some(shared) => Ok(shared.clone()),
            None => Ok(known.insert(find(Some(remote)).await?).clone()),
        }
    }

    /// Surveyed once, so that nothing which a command does to the workspace moves its limits.
    async fn workspace(&self, agent: &Agent) -> Result<Arc<Workspace>, Fault> {
        let survey = || async {
            let parent = match agent.parent() {
                Some(parent) => Some(Box::pin(self.workspace(parent)).await?),
                None => None,
            };
            let (root, shared) = (agent.header().cwd.clone(), self.shared().await?);
            Surveyor::run(&self.surveys, shared.remote.clone(), move |disk| {
                Ok(Arc::new(Workspace::survey(
                    disk,
                    &root,
                    parent.as_deref(),
                    &shared.writable,
                    &shared.hidden,
                    shared.private.user_home(),
                )))
            })
            .await
        };
        self.workspaces.get_or_default(agent).get_or_try_init(survey).await.cloned()
    }
}

/// The lowest ceiling over an agent, with its name.
fn ceiling(agent: &Agent) -> Option<(Mode, String)> {
    let lowest = |agent: &Agent| {
        let ceilings = agent.ctx().entries::<Ceiling>();
        ceilings.iter().filter_map(|ceiling| Some((ceiling.mode(agent)?, ceiling.name().to_owned()))).min()
    };
    lineage(agent).filter_map(lowest).min()
}

#[async_trait]
impl SandboxPolicy for Limits {
    fn mode(&self, agent: &Agent) -> Mode {
        let own =
            |agent: &Agent| agent.session().state().latest::<ModeSet>().map_or(self.settings.mode, |set| set.mode);
        lineage(agent).map(own).chain(ceiling(agent).map(|(mode, _)| mode)).min().unwrap_or(Mode::ReadOnly)
    }

    async fn limits(&self, agent: &Agent) -> Result<Confinement, ToolError> {
        Ok(self.confinement(agent, self.mode(agent)).await?)
    }

    async fn confine(&self, call: &Call, escalation: &Escalation) -> Result<Confinement, ToolError> {
        call.ctx.await_entries::<Ceiling>().await; // One whose row is being replaced is not lifted.
        let mode = self.granted_mode(call, escalation).await?;
        Ok(self.confinement(&call.agent, mode).await?)
    }
}
