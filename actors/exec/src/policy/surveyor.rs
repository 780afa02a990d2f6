//! Looking at the disk of the host on which tools run. It blocks, so it runs off the arbiters.

use std::cell::OnceCell;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::runtime::Handle;
use troupe_kernel::{BlockingPool, Fault};
use troupe_messages::remote::{Remote, UNREACHABLE};

const SMALL_FILE: u64 = 1 << 20;

/// The default one looks at this machine.
#[derive(Default)]
pub(super) struct Surveyor {
    remote: Option<Arc<Remote>>,
    /// A host that could not be asked must not pass for one where nothing needs protecting.
    unreachable: OnceCell<io::Error>,
}

impl Surveyor {
    /// Runs `work` on the pool. It fails if any of its questions went unanswered.
    pub(super) async fn run<T: Send + 'static>(
        errands: &BlockingPool,
        remote: Option<Arc<Remote>>,
        work: impl FnOnce(&Self) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Fault> {
        let survey = move || {
            let surveyor = Self { remote, unreachable: OnceCell::new() };
            let found = work(&surveyor);
            surveyor.unreachable.into_inner().map_or(found, |error| Err(error.into()))
        };
        errands.run(survey).await?
    }

    fn ask<T>(&self, question: impl Future<Output = io::Result<T>>) -> Option<T> {
        match self.unreachable.get().is_none().then(|| Handle::current().block_on(question))? {
            Err(error) if error.kind() == UNREACHABLE => self.unreachable.set(error).ok().and(None),
            answer => answer.ok(),
        }
    }

    pub(super) fn canonicalize(&self, path: &Path) -> Option<PathBuf> {
        match &self.remote {
            Some(remote) => self.ask(remote.disk.canonicalize(path)),
            None => path.canonicalize().ok(),
        }
    }

    pub(super) fn exists(&self, path: &Path) -> bool {
        match &self.remote {
            Some(remote) => self.ask(remote.disk.exists(path)) == Some(true),
            None => path.exists(),
        }
    }

    pub(super) fn small_file(&self, path: &Path) -> Option<String> {
        if let Some(remote) = &self.remote {
            return self.ask(remote.disk.read(path, SMALL_FILE));
        }
        path.metadata().ok().filter(|file| file.is_file() && file.len() < SMALL_FILE)?;
        std::fs::read_to_string(path).ok()
    }

    /// The directories in `path`.
    pub(super) fn directories(&self, path: &Path) -> Vec<PathBuf> {
        let names: Vec<_> = match &self.remote {
            Some(remote) => {
                let members = self.ask(remote.disk.list(path)).into_iter().flatten();
                members.filter(|member| member.is_directory).map(|member| member.name).collect()
            }
            None => {
                let entries = path.read_dir().into_iter().flatten().flatten();
                entries.filter(|entry| entry.path().is_dir()).map(|entry| entry.file_name()).collect()
            }
        };
        names.into_iter().map(|name| path.join(name)).collect()
    }

    /// Resolves the links in as much of a path as exists.
    pub(super) fn resolve(&self, path: &Path) -> PathBuf {
        let resolved = |ancestor: &Path| {
            let mut real = self.canonicalize(ancestor)?;
            real.extend(path.strip_prefix(ancestor).ok()?);
            Some(real)
        };
        path.ancestors().find_map(resolved).unwrap_or_else(|| path.to_owned())
    }
}

/// As [`Surveyor::resolve`], on this machine.
pub(crate) fn resolve(path: &Path) -> PathBuf {
    Surveyor::default().resolve(path)
}
