//! The provider of [`SandboxPolicy`]: from an agent's mode to the paths of one call.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use tempfile::TempDir;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use troupe_kernel::{Ctx, Entry, Fault};
use troupe_messages::agent::Agent;
use troupe_messages::fs::Spill;
use troupe_messages::policy::{Approval, Ceiling, Confinement, Escalation, Mode, SandboxPolicy, Verdict};
use troupe_messages::tools::{Call, ToolError};

use super::lineage;
use super::records::ModeSet;
use super::workspace::{Workspace, resolve};
use crate::per_agent::PerAgent;

/// What the profile says, with paths absolute but not yet resolved.
pub(super) struct Settings {
    /// For a session that has not logged a mode.
    pub(super) mode: Mode,
    pub(super) network: bool,
    pub(super) writable: Vec<PathBuf>,
    pub(super) hidden: Vec<PathBuf>,
    pub(super) temp_parent: PathBuf,
}

/// The paths that all agents share. They are resolved at the first call, which keeps the boot quick.
struct Shared {
    writable: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
    temp: Option<TempDir>,
}

pub(super) struct Limits {
    ctx: Ctx,
    pub(super) settings: Arc<Settings>,
    shared: OnceCell<Arc<Shared>>,
    workspaces: PerAgent<OnceCell<Arc<Workspace>>>,
    /// Turns session ids, which may be any text, into short directory names.
    names: RandomState,
}

impl Limits {
    pub(super) fn new(ctx: Ctx, settings: Settings) -> Self {
        let settings = Arc::new(settings);
        Self { ctx, settings, shared: OnceCell::new(), workspaces: PerAgent::default(), names: RandomState::new() }
    }

    /// Removes the private directories.
    pub(super) async fn close(self: Arc<Self>) {
        if let Some(temp) = self.shared.get().and_then(|shared| shared.temp.as_ref()) {
            let _ = tokio::fs::remove_dir_all(temp.path()).await;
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
        if mode == Mode::ReadOnly {
            confinement.readable.extend(workspace.granted.then_some(&workspace.root).filter(open).cloned());
        } else if mode == Mode::WorkspaceWrite {
            let name = format!("{:016x}", self.names.hash_one(agent.root().id()));
            confinement.temp = shared.temp.as_ref().map(|temp| temp.path().join(name));
            let trees = workspace.writable.iter().chain(&shared.writable).chain(&confinement.temp);
            confinement.writable = trees.filter(open).cloned().collect();
            confinement.protected.clone_from(&workspace.protected);
        }
        Ok(confinement)
    }

    async fn shared(&self) -> Result<&Arc<Shared>, Fault> {
        let settings = self.settings.clone();
        let find = move || {
            let all = |paths: &[PathBuf]| paths.iter().map(|path| resolve(path)).collect();
            let private = std::fs::Permissions::from_mode(0o700);
            let parent = resolve(&settings.temp_parent);
            let temp = tempfile::Builder::new().prefix("troupe-").permissions(private).tempdir_in(parent);
            let temp = temp.inspect_err(|error| tracing::warn!("commands get no private directory: {error}")).ok();
            Arc::new(Shared { writable: all(&settings.writable), hidden: all(&settings.hidden), temp })
        };
        Ok(self.shared.get_or_try_init(|| spawn_blocking(find)).await?)
    }

    /// Surveyed once, so that nothing which a command does to the workspace moves its limits.
    async fn workspace(&self, agent: &Agent) -> Result<Arc<Workspace>, Fault> {
        let survey = || async {
            let parent = match agent.parent() {
                Some(parent) => Some(Box::pin(self.workspace(parent)).await?),
                None => None,
            };
            let (root, shared) = (agent.header().cwd.clone(), self.shared().await?.clone());
            let survey = move || Arc::new(Workspace::survey(&root, parent.as_deref(), &shared.writable));
            Ok::<_, Fault>(spawn_blocking(survey).await?)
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
