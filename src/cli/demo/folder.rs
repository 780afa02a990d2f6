//! The demo's temporary folder.

use std::path::PathBuf;

#[derive(Clone)]
pub(super) struct Folder(pub(super) PathBuf);

impl Folder {
    pub(super) fn project(&self) -> PathBuf {
        self.0.join("project")
    }

    pub(super) fn home(&self) -> PathBuf {
        self.0.join("home")
    }

    /// The model's record of each reply that it began or finished.
    pub(super) fn replies(&self) -> PathBuf {
        self.0.join("replies")
    }
}
