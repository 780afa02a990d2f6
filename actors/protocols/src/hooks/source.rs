//! Where hooks come from: the user's settings, which never change, or a project's, which can.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::watch;
use troupe_kernel::{Actor, Fault, OnLimit, Reply, Spec};

use super::Shared;
use super::settings::Settings;
use crate::trusted;

/// What each project file said when it was last found trusted, and when that was.
pub(super) type Trusted = HashMap<PathBuf, (Instant, Arc<Settings>)>;

pub(super) enum Source {
    User,
    /// A file whose folder must be trusted whenever one of its hooks runs.
    Project {
        folder: PathBuf,
        path: PathBuf,
    },
}

impl Source {
    pub(super) fn folder(&self) -> Option<&Path> {
        match self {
            Self::User => None,
            Self::Project { folder, .. } => Some(folder),
        }
    }

    /// The hooks that are in force, whether or not the file is still trusted.
    pub(super) fn settings(&self, shared: &Shared) -> Option<Arc<Settings>> {
        match self {
            Self::User => Some(shared.own.clone()),
            Self::Project { path, .. } => shared.config.trusted.borrow().get(path).map(|(_, known)| known.clone()),
        }
    }

    /// What the file says now. It fails unless that is trusted.
    pub(super) async fn refresh(&self, shared: &Shared) -> Result<Arc<Settings>, Fault> {
        let Self::Project { folder, path } = self else { return Ok(shared.own.clone()) };
        let read_at = Instant::now();
        let bytes = match trusted::read(&shared.ctx, folder, path).await {
            // The user has removed the file, and trusted what is left.
            Err(_) if !path.exists() && trusted::check(&shared.ctx, folder).await.is_ok() => Vec::new(),
            read => read?,
        };
        let settings = Arc::new(shared.parse(path, &bytes)?);
        // A loaded agent keeps its hooks after their row has been unloaded.
        if !shared.ctx.cell().status().state.is_final() {
            let trusted = shared.config.trusted.clone();
            let spec = Spec::new("project-hooks").on_limit(OnLimit::Persist);
            let owner = shared.ctx.find_or_spawn(spec, move |_| std::future::ready(Ok(ProjectHooks(trusted.clone()))));
            owner.ask(|reply| Read { path: path.clone(), read_at, settings: settings.clone(), reply }).await?;
        }
        Ok(settings)
    }
}

/// A trusted version of a file has been read. The reply comes once it is in force.
struct Read {
    path: PathBuf,
    read_at: Instant,
    settings: Arc<Settings>,
    reply: Reply<()>,
}

/// Publishes the newest trusted version of each file, for all the agents of a row.
struct ProjectHooks(watch::Sender<Trusted>);

impl Actor for ProjectHooks {
    type Message = Read;

    fn handle(&mut self, Read { path, read_at, settings, reply }: Read) {
        self.0.send_modify(|trusted| {
            if trusted.get(&path).is_none_or(|(known_at, _)| *known_at <= read_at) {
                trusted.insert(path, (read_at, settings));
            }
        });
        let _ = reply.send(());
    }
}
