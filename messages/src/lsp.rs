//! Questions about code, for language servers.

use std::path::PathBuf;

use async_trait::async_trait;
use derive_new::new;
use troupe_kernel::Service;

use crate::tools::{Call, ToolError};

/// A place in a file. Both count from 1, and `character` counts UTF-16 code units.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, new)]
#[non_exhaustive]
pub struct Position {
    /// The first is 1.
    pub line: u32,
    /// The first of a line is 1.
    pub character: u32,
}

/// What is asked of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Query {
    /// Where the symbol there is defined.
    Definition(Position),
    /// The declaration is among them.
    References(Position),
    /// What implements the interface or method there.
    Implementation(Position),
    /// The type and documentation of the symbol there.
    Hover(Position),
    /// The file's errors and warnings.
    Diagnostics,
}

/// Where something starts.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, new)]
#[non_exhaustive]
pub struct Location {
    /// Absolute; or the server's own URI, for what is not a file.
    pub path: PathBuf,
    /// Its first character.
    pub position: Position,
}

/// A problem in a file.
#[derive(Debug, Clone, PartialEq, Eq, new)]
#[non_exhaustive]
pub struct Diagnostic {
    /// Where it starts.
    pub position: Position,
    /// `error`, `warning`, `information` or `hint`.
    #[new(into)]
    pub severity: String,
    /// In the server's words.
    pub message: String,
}

/// The answer to a [`Query`]. It is empty if the server found nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Findings {
    /// For a definition, references or implementations.
    Locations(Vec<Location>),
    /// For a hover.
    Text(String),
    /// For diagnostics.
    Diagnostics(Vec<Diagnostic>),
}

/// Answers questions about code.
#[async_trait]
pub trait Lsp: Send + Sync {
    /// Asks about the file as it is now, within the limits of `call`. Dropping the future cancels it.
    async fn query(&self, call: &Call, file: PathBuf, query: Query) -> Result<Findings, ToolError>;
}

impl Service for dyn Lsp {
    const KEY: &'static str = "lsp";
}
