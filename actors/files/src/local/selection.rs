//! Which entries of a tree a search takes in.

use std::path::Path;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use troupe_messages::fs::Walk;

use super::problem::Problem;

/// Folders that hold other people's code or a tool's cache, whether or not a `.gitignore` says so.
const DEPENDENCIES: [&str; 11] = [
    "node_modules",
    "bower_components",
    "site-packages",
    ".venv",
    "__pycache__",
    ".tox",
    ".nox",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
    ".pnpm-store",
];

pub(super) fn is_dependencies(name: &std::ffi::OsStr) -> bool {
    DEPENDENCIES.iter().any(|folder| name == *folder)
}

/// How much of a tree a walk looks at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// No dot files, and nothing that is ignored.
    Visible,
    /// Dot files too, but no dependencies.
    Own,
    OwnAndIgnored,
    All,
}

impl Reach {
    /// Each is tried only if those before it select no file. `root` is relative if it is in the working directory.
    pub(super) fn in_turn(walk: &Walk, root: &Path) -> Vec<Self> {
        let glob = Path::new(walk.glob.as_deref().unwrap_or_default());
        match (walk.ignored, walk.own_files) {
            (true, _) => vec![Self::All],
            (false, false) => vec![Self::Visible],
            (false, true) if root.iter().chain(glob).any(is_dependencies) => vec![Self::All],
            (false, true) => vec![Self::Own, Self::OwnAndIgnored],
        }
    }
}

/// A glob, with its brackets read both ways: as a choice of characters, and as in the folder `[id]`.
pub(super) struct Glob {
    readings: GlobSet,
    has_folders: bool,
}

impl Glob {
    pub(super) fn new(pattern: &str) -> Result<Self, Problem> {
        let has_folders = pattern.contains('/');
        let pattern = pattern.trim_start_matches("./");
        let (folders, name) = pattern.split_at(pattern.rfind('/').unwrap_or(0));
        let mut readings = vec![pattern.to_owned()];
        if pattern.contains(']') {
            readings.extend([literal_brackets(pattern), literal_brackets(folders) + name]);
        }

        let built = readings.iter().map(|reading| GlobBuilder::new(reading).literal_separator(true).build());
        let (valid, invalid): (Vec<_>, Vec<_>) = built.partition(Result::is_ok);
        let mut set = GlobSetBuilder::new();
        for glob in if valid.is_empty() { invalid } else { valid } {
            set.add(glob?);
        }
        Ok(Self { readings: set.build()?, has_folders })
    }

    /// Models write a glob with folders from any of `bases`, or as an absolute path.
    pub(super) fn matches(&self, path: &Path, bases: [&Path; 2]) -> bool {
        if !self.has_folders {
            return path.file_name().is_some_and(|name| self.readings.is_match(name));
        }
        let relative = bases.into_iter().filter_map(|base| path.strip_prefix(base).ok());
        relative.chain([path]).any(|path| self.readings.is_match(path))
    }
}

fn literal_brackets(pattern: &str) -> String {
    pattern.replace('[', r"\[").replace(']', r"\]")
}

impl From<globset::Error> for Problem {
    fn from(error: globset::Error) -> Self {
        Self::Pattern(error.to_string())
    }
}
