//! The surroundings that a profile is composed in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::Problem;

/// Variables, working directory and home, captured once so that nothing else reads the process's own.
#[derive(Clone)]
pub struct Environment {
    variables: BTreeMap<String, String>,
    cwd: PathBuf,
    home: PathBuf,
    dsh_home: Option<PathBuf>,
}

impl Environment {
    /// Finds the home: `TROUPE_HOME`, else `$DSH_HOME/troupe`, else `~/.troupe`. Empty variables count as unset.
    pub fn new(variables: BTreeMap<String, String>, cwd: PathBuf) -> Result<Self, Problem> {
        let directory = |name| {
            let path = Path::new(variables.get(name).filter(|value| !value.is_empty())?);
            // A `~` reaches us unexpanded from unit files and `.env` files.
            Some(match (path.strip_prefix("~"), variables.get("HOME")) {
                (Ok(rest), Some(user_home)) => Path::new(user_home).join(rest),
                _ => cwd.join(path),
            })
        };
        let dsh_home = directory("DSH_HOME");
        let home = directory("TROUPE_HOME")
            .or_else(|| Some(dsh_home.as_ref()?.join("troupe")))
            .or_else(|| Some(directory("HOME")?.join(".troupe")))
            .ok_or_else(|| Problem("HOME is not set; set TROUPE_HOME to a directory for troupe's files".into()))?;
        Ok(Self { variables, cwd, home, dsh_home })
    }

    /// Every variable, as given.
    pub fn variables(&self) -> &BTreeMap<String, String> {
        &self.variables
    }

    /// The directory that relative paths start from.
    pub fn cwd(&self) -> &Path {
        &self.cwd
    }

    /// Where troupe keeps sessions, patches, presets and keys. It may not exist yet.
    pub fn home(&self) -> &Path {
        &self.home
    }

    /// dsh's home, if `DSH_HOME` names one. It is only ever read.
    pub fn dsh_home(&self) -> Option<&Path> {
        self.dsh_home.as_deref()
    }
}
