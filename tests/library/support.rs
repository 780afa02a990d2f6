//! What the tests in this binary share.

use std::path::PathBuf;

use tempfile::TempDir;
use troupe::{Builder, Troupe};

/// A home and a workspace of a test's own.
pub(crate) struct Scratch(TempDir);

impl Scratch {
    pub(crate) fn new() -> Self {
        // Not under /tmp, which sandboxes treat apart, nor under `target`, which lies in this repository.
        let base = std::env::home_dir().expect("the user has a home").join(".cache/troupe-lab");
        std::fs::create_dir_all(&base).expect("the user's cache is writable");
        let root = tempfile::tempdir_in(base.canonicalize().expect("it exists")).expect("a scratch directory");
        std::fs::create_dir(root.path().join("workspace")).expect("a workspace");
        Self(root)
    }

    pub(crate) fn home(&self) -> PathBuf {
        self.0.path().join("home")
    }

    pub(crate) fn workspace(&self) -> PathBuf {
        self.0.path().join("workspace")
    }

    /// The `base` profile, which sees nothing of this process's environment but its `PATH`.
    pub(crate) fn builder(&self) -> Builder {
        Troupe::builder()
            .env_clear()
            .env("PATH", std::env::var("PATH").unwrap_or_default())
            .env("HOME", self.0.path().to_string_lossy())
            .home(self.home())
            .workspace(self.workspace())
    }
}
