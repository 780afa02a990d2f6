//! A workspace and a home for a replay, so that it changes neither of the real ones.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tempfile::TempDir;

/// What a replay shares of the home: what shapes an agent, and neither keys nor state.
const CONFIGURATION: [&str; 6] = ["cordis.patch.yml", "profiles", "presets", "plugins", "skills", "AGENTS.md"];

pub(super) struct Scratch {
    pub(super) workspace: PathBuf,
    pub(super) home: PathBuf,
    _folder: TempDir,
}

impl Scratch {
    /// Copies `source`, which stands for the workspace that was `recorded`.
    pub(super) fn new(source: &Path, recorded: &Path, real_home: &Path, keep: bool) -> anyhow::Result<Self> {
        let advice = || format!("cannot copy the workspace {}; --workspace names another", source.display());
        let source = source.canonicalize().with_context(advice)?;
        let mut folder =
            tempfile::Builder::new().prefix("troupe-replay-").tempdir().context("cannot make a scratch folder")?;
        folder.disable_cleanup(keep);
        let root = folder.path().canonicalize()?;
        // Under its old name, which tools and commands may print.
        let workspace = root.join("copy").join(recorded.file_name().unwrap_or("workspace".as_ref()));
        let home = root.join("home");
        fs::create_dir_all(&workspace).and_then(|()| fs::create_dir(&home))?;
        for name in CONFIGURATION.into_iter().filter(|name| real_home.join(name).exists()) {
            symlink(real_home.join(name), home.join(name))?;
        }
        // A `.git` file leads to a repository elsewhere, which the replay would then change.
        let repository = Some(source.join(".git")).filter(|git| git.is_file());
        let mut skipped: Vec<_> = [root].into_iter().chain(real_home.canonicalize()).chain(repository).collect();
        // The subagents' worktrees and branches, which the replay makes anew.
        skipped.extend([".git/worktrees", ".git/refs/heads/troupe"].map(|made| source.join(made)));
        copy(&source, &workspace, &skipped).with_context(advice)?;
        Ok(Self { workspace, home, _folder: folder })
    }
}

/// Keeps the modes and times of files, since tools show the one and sort by the other. Sockets and devices are left out.
fn copy(source: &Path, target: &Path, skipped: &[PathBuf]) -> anyhow::Result<()> {
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(source.join(&folder)).with_context(|| source.join(&folder).display().to_string())? {
            let entry = entry?;
            let from = entry.path();
            let inner = folder.join(entry.file_name());
            let to = target.join(&inner);
            let copied = entry.metadata().and_then(|metadata| match metadata.file_type() {
                _ if skipped.contains(&from) => Ok(()),
                kind if kind.is_dir() => fs::create_dir(&to).map(|()| folders.push(inner)),
                kind if kind.is_file() => {
                    fs::copy(&from, &to).and_then(|_| File::open(&to)?.set_modified(metadata.modified()?))
                }
                kind if kind.is_symlink() => {
                    let link = fs::read_link(&from)?;
                    symlink(link.strip_prefix(source).map_or(link.clone(), |within| target.join(within)), &to)
                }
                _ => io::Result::Ok(()),
            });
            copied.with_context(|| from.display().to_string())?;
        }
    }
    Ok(())
}
