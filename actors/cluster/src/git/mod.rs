//! A workspace that comes from a git URL, and goes back to it as a branch after every change.
//!
//! Its actor runs one job at a time, as only one git may write the index or the store's refs. A job goes on if its
//! caller stops waiting, since a git that is killed leaves its locks behind.

mod repository;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::FutureExt;
use futures::future::OptionFuture;
use tokio::sync::{mpsc, oneshot, watch};
use troupe_kernel::{Ctx, Fault, Reply, describe};
use troupe_messages::agent::Agent;
use troupe_messages::ids::SessionId;
use troupe_messages::subagent::WorktreeResult;

use self::repository::{Pushed, Repository};
use crate::escalating;
use crate::records::Source;

const MAX_DIFF_CHARS: usize = 20_000;

/// The workspace of `session` under `checkouts`.
pub(crate) fn workspace(checkouts: &Path, session: &SessionId) -> PathBuf {
    checkouts.join(safe_name(session)).join("work")
}

fn safe_name(session: &SessionId) -> String {
    session.as_str().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-")
}

#[derive(Clone)]
pub(crate) struct Checkout {
    repository: Arc<Repository>,
    jobs: mpsc::UnboundedSender<Job>,
    status: watch::Receiver<Status>,
}

enum Job {
    Save { agent: Agent, after: String, reply: Reply<Result<(), Fault>> },
    Collect { agent: Agent, child: Source, reply: Reply<Result<String, Fault>> },
}

struct Status {
    pushed: Pushed,
    busy: bool,
}

impl Checkout {
    /// Makes the workspace anew from the branch. If its actor crashes, `owner` does, and the next attempt at the
    /// session makes it anew once more.
    pub(crate) async fn make(owner: &Ctx, source: Source, workspace: &Path) -> Result<Self, Fault> {
        let repository = Arc::new(Repository::new(owner, source, workspace)?);
        let Source { url, from, .. } = &repository.source;
        let failed = |fault: Fault| format!("cannot check out {from} of {url}: {}", describe(&*fault));
        let pushed = repository.check_out().await.map_err(failed)?;
        let (publisher, status) = watch::channel(Status { pushed, busy: false });
        let (jobs, queue) = mpsc::unbounded_channel();
        let mut once = Some(serve(repository.clone(), queue, publisher));
        owner.task(escalating("checkout"), move |_| OptionFuture::from(once.take()).map(|_| Ok(())));
        Ok(Self { repository, jobs, status })
    }

    /// Commits the workspace as it is, and returns once the branch has that, however long it takes.
    pub(crate) async fn save(&self, agent: &Agent, after: &str) -> Result<(), Fault> {
        self.ask(|reply| Job::Save { agent: agent.clone(), after: after.to_owned(), reply }).await
    }

    /// Brings a child's branch into the agent's clone.
    pub(crate) async fn collect(&self, agent: &Agent, child: Source) -> WorktreeResult {
        let branch = child.branch.clone();
        let diff = self.ask(|reply| Job::Collect { agent: agent.clone(), child, reply }).await;
        let mut diff = diff.unwrap_or_else(|fault| format!("[no diff: {}]", describe(&*fault)));
        if let Some((end, _)) = diff.char_indices().nth(MAX_DIFF_CHARS) {
            diff.replace_range(end.., "\n[the rest was cut]");
        }
        WorktreeResult::new(branch, diff, None)
    }

    /// Whether the last commit has every file that is not ignored.
    pub(crate) fn is_whole(&self) -> bool {
        self.status.borrow().pushed.is_whole
    }

    /// Whether a commit is being made or pushed.
    pub(crate) fn is_busy(&self) -> bool {
        self.status.borrow().busy
    }

    pub(crate) async fn remove(&self) {
        self.repository.remove().await;
    }

    /// The workspace of a child with a checkout of its own.
    pub(crate) fn workspace_for(&self, child: &SessionId) -> PathBuf {
        workspace(self.repository.checkouts(), child)
    }

    /// That child starts from what this checkout has saved.
    pub(crate) fn source_for(&self, child: &SessionId) -> Source {
        let Source { url, branch, .. } = &self.repository.source;
        Source {
            url: url.clone(),
            from: format!("refs/heads/{branch}"),
            base: Some(self.status.borrow().pushed.commit.clone()),
            branch: format!("{branch}.{}", safe_name(child)),
        }
    }

    async fn ask<T>(&self, job: impl FnOnce(Reply<Result<T, Fault>>) -> Job) -> Result<T, Fault> {
        let (reply, answer) = oneshot::channel();
        let _ = self.jobs.send(job(reply));
        answer.await.map_err(|_| "the session left this worker before git was done")?
    }
}

async fn serve(repository: Arc<Repository>, mut jobs: mpsc::UnboundedReceiver<Job>, status: watch::Sender<Status>) {
    while let Some(job) = jobs.recv().await {
        let pushed = status.borrow().pushed.clone();
        status.send_replace(Status { pushed: pushed.clone(), busy: true });
        match job {
            Job::Save { agent, after, reply } => {
                let saved = repository.save(&agent, &after, pushed.commit.clone()).await;
                status.send_replace(Status { pushed: saved.as_ref().map_or(pushed, Pushed::clone), busy: false });
                let _ = reply.send(saved.map(drop));
            }
            Job::Collect { agent, child, reply } => {
                let _ = reply.send(repository.collect(&agent, &child).await);
                status.send_replace(Status { pushed, busy: false });
            }
        }
    }
}
