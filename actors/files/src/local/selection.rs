//! Which entries of a tree a search takes in.

use std::path::Path;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use ignore::overrides::{Override, OverrideBuilder};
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
    /// `root` is relative if it is in the working directory. A glob of fixed depth names its place exactly.
    pub(super) fn of(walk: &Walk, root: &Path, fixed_depth: bool) -> Self {
        let glob = Path::new(walk.glob.as_deref().unwrap_or_default());
        match (walk.ignored, walk.own_files) {
            (true, _) => Self::All,
            (false, false) => Self::Visible,
            (false, true) if root.iter().chain(glob).any(is_dependencies) => Self::All,
            (false, true) if fixed_depth => Self::OwnAndIgnored,
            (false, true) => Self::Own,
        }
    }
}

/// A glob, with its brackets read both ways: as a choice of characters, and as in the folder `[id]`.
pub(super) struct Glob {
    readings: GlobSet,
    pattern: String,
}

impl Glob {
    pub(super) fn new(pattern: &str) -> Result<Self, Problem> {
        let as_written = pattern.to_owned();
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
        Ok(Self { readings: set.build()?, pattern: as_written })
    }

    /// The most levels down that a match can be.
    pub(super) fn depth(&self) -> Option<usize> {
        let fixed = self.pattern.contains('/') && !self.pattern.contains("**");
        fixed.then(|| self.pattern.trim_start_matches("./").split('/').count())
    }

    /// Lets ignored files through whose names start as the glob spells out, as in `.env*`. Ignored folders stay out.
    pub(super) fn named_files(&self, root: &Path) -> Override {
        let name = self.pattern.rsplit('/').next().unwrap_or_default();
        let start: String = name.chars().take_while(|it| it.is_alphanumeric() || "._-".contains(*it)).collect();
        // A slash may stand within braces, and then what follows it is no name.
        if start.is_empty() || self.pattern.contains('{') {
            return Override::empty();
        }
        OverrideBuilder::new(root).add(&format!("{start}*")).and_then(|it| it.build()).unwrap_or(Override::empty())
    }

    /// Models write a glob with folders from the search's root, from the working directory above that, or from `/`.
    pub(super) fn matches(&self, path: &Path, root: &Path, cwd: &Path) -> bool {
        if !self.pattern.contains('/') {
            return path.file_name().is_some_and(|name| self.readings.is_match(name));
        }
        let bases = [root, cwd].into_iter().filter(|base| root.starts_with(base));
        let relative = bases.filter_map(|base| path.strip_prefix(base).ok());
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
