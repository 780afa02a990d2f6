//! Git's protected paths that do not exist, and that no mount can therefore cover.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use troupe_messages::policy::Confinement;

const LARGEST_CONFIG: u64 = 1 << 20;

/// The `commondir` files that did not exist when a command started. Git fails on any placeholder
/// for one, so it can only be removed afterwards.
#[derive(Default)]
pub(super) struct GitGaps(Vec<PathBuf>);

impl GitGaps {
    /// Makes empty those paths that git would heed, so that they get their mounts.
    pub(super) fn fill(limits: &Confinement) -> Self {
        let mut left = Vec::new();
        for path in limits.protected.iter().filter(|path| path.symlink_metadata().is_err()) {
            let Some(git) = path.parent().filter(|git| limits.may_write(git) && is_direct(git)) else { continue };
            // What the harness cannot make, the command cannot either.
            if path.ends_with("hooks") && git.join("config").is_file() {
                let _ = fs::create_dir(path);
            } else if path.ends_with("config.worktree") && has_worktree_config(git) {
                let _ = File::create_new(path);
            } else if path.ends_with("commondir") {
                left.push(path.clone());
            }
        }
        Self(left)
    }

    /// Removes what the command has put in the gaps that were left.
    pub(super) fn clear(&self) {
        for path in self.0.iter().filter(|path| path.symlink_metadata().is_ok()) {
            if path.parent().is_some_and(is_direct) && fs::remove_file(path).is_ok() {
                tracing::warn!("removed {}, which would give git other hooks and config", path.display());
            }
        }
    }
}

/// Whether it is a directory, with no link on the way that a command may have left.
fn is_direct(directory: &Path) -> bool {
    directory.is_dir() && directory.canonicalize().is_ok_and(|real| real == directory)
}

/// Git reads `config.worktree` only if the repository's config turns that on.
fn has_worktree_config(git: &Path) -> bool {
    // That of a linked worktree is two levels up.
    let config = [git.join("config"), git.join("../../config")].into_iter().find(|config| config.is_file());
    let Some(Ok(config)) = config.map(File::open) else { return false };
    let mut text = Vec::new();
    let _ = config.take(LARGEST_CONFIG).read_to_end(&mut text);
    String::from_utf8_lossy(&text).to_ascii_lowercase().contains("worktreeconfig")
}
