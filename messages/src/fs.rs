//! The file system seam. Tools reach files only through it, so one provider moves them all elsewhere.

use std::path::{Path, PathBuf};

use async_trait::async_trait;
use derive_new::new;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWrite;
use tokio_util::sync::CancellationToken;
use troupe_kernel::Service;

use crate::agent::Agent;
use crate::log::Record;
use crate::policy::Confinement;
use crate::tools::ToolError;

/// On whose terms an operation runs.
#[derive(Debug, Clone, new)]
#[non_exhaustive]
pub struct Access {
    /// Where relative paths start.
    pub cwd: PathBuf,
    /// Checked against each path after its links are resolved.
    pub confinement: Confinement,
    /// Ends the operation early, unless it is past the point of no return.
    pub cancel: CancellationToken,
}

/// Stands for a file's content. Only the provider that gave it can interpret it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[serde(transparent)]
pub struct Version(#[new(into)] String);

/// The agent has read or written this version of a file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Observed {
    /// With links resolved.
    pub path: String,
    /// What it held.
    pub version: Version,
    /// The lines that were cut or not shown this time, each run as its first and last. Unknown if absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub unseen: Option<Vec<(usize, usize)>>,
}

impl Record for Observed {
    const TYPE: &'static str = "fs/observed";
}

/// The part of a file to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Window {
    /// The first line, from 1.
    pub offset: usize,
    /// The most lines to give.
    pub max_lines: usize,
    /// A longer line is cut.
    pub max_line_chars: usize,
    /// Of all lines together. The first line is given even if it is longer.
    pub max_bytes: usize,
}

/// A line, without its ending.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Line {
    /// From 1.
    pub number: usize,
    /// What it says.
    pub text: String,
    /// It was longer than the limit.
    pub cut: bool,
}

/// What a read found.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Page {
    /// The file that was read.
    pub observed: Observed,
    /// The lines in the window.
    pub lines: Vec<Line>,
    /// Of the whole file.
    pub total_lines: usize,
}

/// A change to a text file. `\n` stands for whichever line ending the file has there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Change {
    /// Sets the whole text, making the file and its directories if need be.
    Write(String),
    /// Replaces the one occurrence of `old`, or all of them.
    Replace {
        /// The text to find.
        old: String,
        /// What takes its place.
        new: String,
        /// Whether it may occur more than once.
        all: bool,
    },
    /// Adds lines after the given one; after 0 is at the top.
    Insert {
        /// The number of a line.
        after: usize,
        /// The lines to add.
        text: String,
    },
}

/// What must hold for a change to go ahead. It is checked under the same lock as the change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Expect {
    /// The change goes ahead whatever is there.
    Anything,
    /// No file is there, or else `FS_NOT_OBSERVED`.
    Absent,
    /// The file is as it was seen, or else `FS_STALE_VERSION`. A write may also find it gone.
    Version(Version),
}

/// A changed stretch of a file, with a few lines around it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Hunk {
    /// The stretch before the change.
    pub old: String,
    /// The stretch after it.
    pub new: String,
}

/// What a change did.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Changed {
    /// The file as it is now.
    pub observed: Observed,
    /// No file was there before.
    pub created: bool,
    /// Bounded, so a large change shows only in part.
    pub hunks: Vec<Hunk>,
}

/// Which files a search looks at. It follows no links, and skips what may not be read.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Walk {
    /// A directory, or one file.
    #[new(into)]
    pub root: PathBuf,
    /// The search fails once its results are larger than this.
    pub max_bytes: usize,
    /// Without a `/` it matches names at any depth.
    #[new(default)]
    pub glob: Option<String>,
    /// How many levels to descend; 1 is the directory's own entries.
    #[new(default)]
    pub max_depth: Option<usize>,
    /// Dot files too, and what `.gitignore` names. Version control's own directories never are.
    #[new(default)]
    pub ignored: bool,
    /// The project's own files: dot files too, but no folder of dependencies unless `root` or `glob`
    /// names one. What `.gitignore` names is looked at only if they name it, or select no other file.
    #[serde(default)]
    #[new(default)]
    pub own_files: bool,
}

/// An entry that a walk came by.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Listed {
    /// Relative if it is below [`Access::cwd`].
    pub path: PathBuf,
    /// Or else it is a file.
    pub is_directory: bool,
    /// When it last changed.
    pub modified: std::time::SystemTime,
}

/// The matching lines of one file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Matches {
    /// Relative if it is below [`Access::cwd`].
    pub path: PathBuf,
    /// In their order in the file.
    pub lines: Vec<Line>,
}

/// The results of a search, by path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Found<T> {
    /// What was found.
    pub items: Vec<T>,
    /// How many files and directories could not be searched.
    pub unreadable: usize,
}

/// Text files, somewhere. No method blocks its caller's thread.
#[async_trait]
pub trait Fs: Send + Sync {
    /// The absolute path with links resolved. The file need not exist.
    async fn resolve(&self, access: &Access, path: &Path) -> Result<PathBuf, ToolError>;

    /// Those of the absolute `paths` that exist, in their order.
    async fn existing(&self, paths: Vec<PathBuf>) -> Result<Vec<PathBuf>, ToolError>;

    /// Some lines of a text file.
    async fn read(&self, access: &Access, path: &Path, window: Window) -> Result<Page, ToolError>;

    /// All of a file of any kind, or `FS_TOO_LARGE` if it has more than `limit` bytes.
    async fn bytes(&self, access: &Access, path: &Path, limit: usize) -> Result<Vec<u8>, ToolError>;

    /// Changes a file all at once, and keeps its other bytes, its metadata and its links.
    async fn change(&self, access: &Access, path: &Path, change: Change, expect: Expect) -> Result<Changed, ToolError>;

    /// The files and directories below a directory.
    async fn list(&self, access: &Access, walk: Walk) -> Result<Found<Listed>, ToolError>;

    /// The lines that match a regular expression, each cut to `max_line_bytes`.
    async fn grep(
        &self,
        access: &Access,
        walk: Walk,
        pattern: &str,
        max_line_bytes: usize,
    ) -> Result<Found<Matches>, ToolError>;
}

impl Service for dyn Fs {
    const KEY: &'static str = "fs";
}

/// Keeps output that is too large to show the model, where the model can go and read it.
#[async_trait]
pub trait Spill: Send + Sync {
    /// Where the files of the agent's tree go: absolute, with links resolved, and maybe not made yet.
    /// A policy lists it in [`Confinement::readable`].
    fn directory(&self, agent: &Agent) -> PathBuf;

    /// Makes a new, private file there, with `label` in its name.
    async fn create(&self, agent: &Agent, label: &str) -> std::io::Result<(PathBuf, std::fs::File)>;

    /// As [`Spill::create`], but also where tools run on [another host](crate::machine). All that
    /// was written is in the file once the writer has been shut down.
    async fn open(&self, agent: &Agent, label: &str) -> std::io::Result<(PathBuf, Box<dyn AsyncWrite + Send + Unpin>)> {
        let (path, file) = self.create(agent, label).await?;
        Ok((path, Box::new(tokio::fs::File::from(file))))
    }
}

impl Service for dyn Spill {
    const KEY: &'static str = "spillStore";
}
