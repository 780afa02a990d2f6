//! What is wrong with a profile, and where.

use std::fmt;
use std::sync::Arc;

/// A line of a patch file or of a shipped bundle.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) source: Arc<str>,
    /// Counted from 1; 0 stands for the source as a whole.
    pub(crate) line: u64,
}

impl Place {
    pub(crate) fn whole(source: impl Into<Arc<str>>) -> Self {
        Self { source: source.into(), line: 0 }
    }

    pub(crate) fn problem(&self, message: impl fmt::Display) -> Problem {
        Problem(format!("{self}: {message}"))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => f.write_str(&self.source),
            line => write!(f, "{}:{line}", self.source),
        }
    }
}

/// An error or a warning, worded for the person who wrote the file: `file:line: what to change`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Problem(pub(crate) String);

/// A clause that follows a complaint about `name`: the nearest valid name or, in a short list, all of them.
pub fn suggest<'a>(name: &str, valid: impl IntoIterator<Item = &'a str>) -> String {
    const SHORT_LIST: usize = 16;

    let valid: Vec<_> = valid.into_iter().collect();
    match troupe_text::nearest(name, valid.iter().copied()) {
        Some(nearest) => format!("; did you mean `{nearest}`?"),
        None if (1..=SHORT_LIST).contains(&valid.len()) => format!("; expected one of: {}", valid.join(", ")),
        None => String::new(),
    }
}
