//! Where an agent's project and its user keep their settings.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use troupe_kernel::{Ctx, Entry};
use troupe_messages::agent::Agent;
use troupe_messages::host::Host;

use crate::project;

/// The result of one look at the disk, which all plugins of this family share while an agent is set up.
///
/// The look is a few `stat`s: a hop to the blocking pool would cost more.
#[derive(Clone)]
pub(crate) struct Layout {
    pub(crate) workspace: PathBuf,
    /// The workspace, then the root of its repository.
    pub(crate) folders: Vec<PathBuf>,
    /// Where the project ends: the root of the repository, or else the workspace.
    pub(crate) root: PathBuf,
    /// Those of the folders that have a `.claude`.
    pub(crate) with_claude: Vec<PathBuf>,
    /// The user's own `.claude`, if it exists.
    pub(crate) claude_home: Option<PathBuf>,
}

impl Entry for Layout {
    fn name(&self) -> &str {
        "layout"
    }
}

impl Layout {
    /// As it is now, for an agent whose workspace is `cwd`.
    pub(crate) fn look(ctx: &Ctx, cwd: &Path) -> Self {
        let workspace = project::local_workspace(ctx, cwd);
        let folders = project::folders(&workspace);
        let with_claude = folders.iter().filter(|folder| folder.join(".claude").is_dir()).cloned().collect();
        let host = ctx.service::<Host>().ok();
        let claude_home = host.as_ref().and_then(|host| host.claude_home()).filter(|home| home.is_dir());
        // A repository of dotfiles does not make the whole home a part of each folder in it.
        let home = host.as_ref().and_then(|host| host.var("HOME")).map(Path::new);
        let root = folders.last().filter(|root| home.is_none_or(|home| !home.starts_with(root)));
        let root = root.unwrap_or(&workspace).clone();
        Self { workspace, folders, root, with_claude, claude_home }
    }

    /// That of the agent at the top of the tree.
    pub(crate) fn of_root(agent: &Agent) -> Arc<Self> {
        let root = agent.root();
        let known = root.ctx().entries::<Self>().first().cloned();
        known.unwrap_or_else(|| match agent.parent() {
            Some(_) => Arc::new(Self::look(&agent.ctx(), &root.header().cwd)),
            None => Self::at_load(agent),
        })
    }

    /// As it was when the agent loaded.
    pub(crate) fn at_load(agent: &Agent) -> Arc<Self> {
        let ctx = agent.ctx();
        ctx.entries::<Self>().first().cloned().unwrap_or_else(|| {
            let layout = Self::look(&ctx, &agent.header().cwd);
            // Children inherit most settings, so only one plugin asks. Another may have been first.
            if agent.parent().is_none() {
                let _ = ctx.register(layout.clone());
            }
            Arc::new(layout)
        })
    }
}
