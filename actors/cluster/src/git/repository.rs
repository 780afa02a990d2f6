//! The git commands of a checkout.
//!
//! ```text
//! <checkouts>/<session>/
//! ├─ work        the agent's workspace, with a clone of `store.git` that is the agent's to use
//! ├─ store.git   ours: what was fetched, and the commits that are pushed
//! └─ index       ours too, but written from within the sandbox
//! ```
//!
//! Git runs what a repository's settings name, and agents write repositories. So whatever reads
//! `work` runs in the agent's sandbox, and whatever has the worker's credentials reads `store.git` alone.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use troupe_kernel::{Ctx, Fault, describe};
use troupe_messages::agent::Agent;
use troupe_messages::policy::{Mode, SandboxPolicy};
use troupe_messages::subprocess::{Command, Subprocess};

use crate::records::{Saving, Source};

const DEADLINE: Duration = Duration::from_secs(1800);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const PUSH_RETRIES: ExponentialBuilder = ExponentialBuilder::new().with_max_delay(LONGEST_PAUSE).without_max_times();
/// How deep repositories may lie within one another in a workspace.
const MAX_NESTING: usize = 8;
const SETTINGS: [&str; 7] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "commit.gpgSign=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "user.name=troupe",
    "user.email=troupe@localhost",
];

pub(super) struct Repository {
    ctx: Ctx,
    pub(super) source: Source,
    folder: PathBuf,
}

/// The newest commit that the branch is known to have.
#[derive(Clone)]
pub(super) struct Pushed {
    pub(super) commit: String,
    /// False if it lacks a file that git could not read.
    pub(super) is_whole: bool,
}

impl Repository {
    pub(super) fn new(ctx: &Ctx, source: Source, workspace: &Path) -> Result<Self, Fault> {
        let folder = workspace.parent().filter(|_| workspace.ends_with("work")).ok_or("this is no checkout's path")?;
        Ok(Self { ctx: ctx.clone(), source, folder: folder.to_owned() })
    }

    /// Makes the workspace from the branch, which is made first if need be. Whatever an earlier attempt left there
    /// goes, so that a failover keeps the same on any worker.
    pub(super) async fn check_out(&self) -> Result<Pushed, Fault> {
        let Source { url, from, base, branch } = &self.source;
        let checkouts = self.checkouts();
        tokio::fs::DirBuilder::new().recursive(true).mode(0o700).create(checkouts).await?;
        // It is usually in a folder that every user may write to.
        if tokio::fs::symlink_metadata(checkouts).await?.uid() != rustix::process::geteuid().as_raw() {
            return Err(format!("{} belongs to another user; submit with --checkouts", checkouts.display()).into());
        }
        self.remove().await;
        tokio::fs::create_dir(&self.folder).await?;
        tokio::fs::create_dir(self.folder.join("index")).await?;
        self.run(self.git(&["init", "--quiet", "--bare", "store.git"])).await?;
        // With the branches of its children, which are named after it.
        self.in_store(&["fetch", "--quiet", url, &format!("+refs/heads/{branch}*:refs/heads/{branch}*")]).await?;
        let head = match self.resolve(&format!("refs/heads/{branch}")).await {
            Ok(head) => head,
            Err(_) => {
                self.in_store(&["fetch", "--quiet", url, from]).await?;
                let start = self.resolve(base.as_deref().unwrap_or("FETCH_HEAD")).await?;
                self.push(&start).await?;
                start
            }
        };
        self.run(self.git(&["clone", "--quiet", "--no-hardlinks", "--branch", branch, "store.git", "work"])).await?;
        self.run(self.git(&["-C", "work", "fetch", "--quiet", "origin", &children_of(branch)])).await?;
        self.run(self.over_work(&["read-tree", &head])).await?;
        Ok(Pushed { commit: head, is_whole: true })
    }

    /// Commits the workspace on top of `parent`, and pushes that until the branch has it.
    pub(super) async fn save(&self, agent: &Agent, after: &str, mut parent: String) -> Result<Pushed, Fault> {
        let (tree, is_whole) = self.snapshot(agent, &parent).await?;
        let mut pauses = PUSH_RETRIES.build();
        while self.in_store(&["rev-parse", &format!("{parent}^{{tree}}")]).await? != tree {
            let message = format!("Work of agent {} after {after}", agent.id());
            let commit = self.in_store(&["commit-tree", "-p", &parent, "-m", &message, &tree]).await?;
            // An append checks the epoch, so a worker that has lost the session stops here.
            agent.session().commit(Saving { branch: self.source.branch.clone(), commit: commit.clone() }).await?;
            let Err(fault) = self.push(&commit).await else { return Ok(Pushed { commit, is_whole }) };
            tracing::warn!("agent {} waits until its work is pushed: {}", agent.id(), describe(&*fault));
            tokio::time::sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
            // Nothing is ever forced: if the branch has moved, the commit goes on top of it.
            parent = self.fetch(&self.source.branch).await.unwrap_or(parent);
        }
        Ok(Pushed { commit: parent, is_whole })
    }

    /// The files as a tree in the store, and whether that has all of them.
    async fn snapshot(&self, agent: &Agent, any_object: &str) -> Result<(String, bool), Fault> {
        let ours = [self.folder.join("index"), self.folder.join("store.git/objects")];
        let git =
            async |arguments: &[&str]| self.output(self.confine(agent, self.over_work(arguments), &ours).await?).await;
        // Git skips a folder that has a `.git` of its own, as generators leave, unless the index has
        // something in it. The made-up entry for that goes again with `add`, since there is no such file.
        for _ in 0..MAX_NESTING {
            let untracked = text(git(&["ls-files", "-z", "--others", "--exclude-standard"]).await?)?;
            let entry = |folder| format!("100644,{any_object},{folder}.troupe-entry");
            let entries: Vec<_> = untracked.split('\0').filter(|path| path.ends_with('/')).map(entry).collect();
            if entries.is_empty() {
                break;
            }
            let entries = entries.iter().flat_map(|entry| ["--cacheinfo", entry]);
            text(git(&["update-index", "--add", "--replace"].into_iter().chain(entries).collect::<Vec<_>>()).await?)?;
        }
        let added = git(&["add", "--all", "--ignore-errors"]).await?;
        // That code means that it went on past files that it could not read.
        let partial = added.status.code() == Some(1);
        match text(added) {
            Err(fault) if partial => tracing::warn!("branch {} lacks some files: {fault}", self.source.branch),
            added => drop(added?),
        }
        Ok((text(git(&["write-tree"]).await?)?, !partial))
    }

    pub(super) async fn remove(&self) {
        // What stays behind is found when the folder is next made, and is no loss otherwise.
        let _ = tokio::fs::remove_dir_all(&self.folder).await;
    }

    /// Brings a child's branch into the agent's clone, and gives its diff. A branch with no change is deleted.
    pub(super) async fn collect(&self, agent: &Agent, child: &Source) -> Result<String, Fault> {
        let base = child.base.as_deref().unwrap_or_default();
        let name = format!("refs/heads/{}", child.branch);
        // An earlier life of this agent may have deleted it.
        if self.in_store(&["ls-remote", &child.url, &name]).await?.is_empty() {
            return Ok(String::new());
        }
        let tip = self.fetch(&child.branch).await?;
        if tip == base {
            self.in_store(&["push", "--quiet", &child.url, &format!(":{name}")]).await?;
            return self.in_store(&["update-ref", "-d", &name]).await;
        }
        let fetch = self.git(&["-C", "work", "fetch", "--quiet", "../store.git", &children_of(&self.source.branch)]);
        self.run(self.confine(agent, fetch, &[self.folder.join("work")]).await?).await?;
        self.in_store(&["diff", "--no-color", "--no-ext-diff", "--no-textconv", base, &tip, "--"]).await
    }

    async fn push(&self, commit: &str) -> Result<(), Fault> {
        let name = format!("refs/heads/{}", self.source.branch);
        self.in_store(&["push", "--quiet", &self.source.url, &format!("{commit}:{name}")]).await?;
        self.in_store(&["update-ref", &name, commit]).await.map(drop)
    }

    async fn fetch(&self, branch: &str) -> Result<String, Fault> {
        let name = format!("refs/heads/{branch}");
        self.in_store(&["fetch", "--quiet", &self.source.url, &format!("+{name}:{name}")]).await?;
        self.resolve(&name).await
    }

    async fn resolve(&self, name: &str) -> Result<String, Fault> {
        self.in_store(&["rev-parse", "--verify", &format!("{name}^{{commit}}")]).await
    }

    pub(super) fn checkouts(&self) -> &Path {
        self.folder.parent().unwrap_or(&self.folder)
    }

    fn git(&self, arguments: &[&str]) -> Command {
        let settings = SETTINGS.into_iter().flat_map(|setting| ["-c", setting]);
        Command::new("git", &self.folder).env("GIT_TERMINAL_PROMPT", "0").args(settings).args(arguments)
    }

    /// A command on the agent's files with our repository and index.
    fn over_work(&self, arguments: &[&str]) -> Command {
        let command = self.git(&[&["--git-dir=store.git", "--work-tree=work"], arguments].concat());
        command.env("GIT_INDEX_FILE", self.folder.join("index/index"))
    }

    async fn in_store(&self, arguments: &[&str]) -> Result<String, Fault> {
        self.run(self.git(&[&["--git-dir=store.git"], arguments].concat())).await
    }

    /// Puts a command within the agent's limits, except that `writable` is all that it may change.
    async fn confine(&self, agent: &Agent, command: Command, writable: &[PathBuf]) -> Result<Command, Fault> {
        let policy = self.ctx.await_service::<dyn SandboxPolicy>().await?;
        let mut limits = policy.limits(agent).await.map_err(|error| error.message)?;
        limits.mode = limits.mode.max(Mode::WorkspaceWrite);
        limits.writable = writable.iter().map(std::fs::canonicalize).collect::<Result<_, _>>()?;
        limits.temp = None;
        Ok(command.confined(limits))
    }

    async fn run(&self, command: Command) -> Result<String, Fault> {
        text(self.output(command).await?)
    }

    async fn output(&self, command: Command) -> Result<Output, Fault> {
        Ok(self.ctx.await_service::<dyn Subprocess>().await?.output(command, DEADLINE).await?)
    }
}

/// What git printed, or why it failed.
fn text(output: Output) -> Result<String, Fault> {
    if !output.status.success() {
        return Err(format!("git said: {}", String::from_utf8_lossy(&output.stderr).trim()).into());
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
}

/// The refspec of the branches of a session's children.
fn children_of(branch: &str) -> String {
    format!("+refs/heads/{branch}.*:refs/heads/{branch}.*")
}
