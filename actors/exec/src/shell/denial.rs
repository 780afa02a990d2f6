//! Telling the model that a failure was the sandbox's doing.
//!
//! The kernel tells only the command that it was denied. So this is a hint, drawn from what the
//! command printed and checked against the policy. No status or error depends on it.

use std::path::{Path, PathBuf};

use troupe_messages::policy::{Confinement, Mode};

use crate::sys::resolve;

/// How many complaints are looked into, since each may cost a look at the disk.
const COMPLAINTS: usize = 16;

/// The lines to add to the `output` of a command that ran in `cwd`, if it was denied something.
pub(super) fn notice(output: &str, confinement: &Confinement, cwd: &Path) -> Option<String> {
    let mode = confinement.mode;
    if mode == Mode::DangerFullAccess {
        return None;
    }
    let mut complaints = output.lines().filter_map(|line| Some((line, Complaint::in_line(line)?))).take(COMPLAINTS);
    let what = complaints.find_map(|(line, complaint)| match complaint {
        Complaint::ReadOnly => Some("file"),
        Complaint::Refused => is_barred(line, confinement, cwd).then_some("file"),
        Complaint::Offline => (!confinement.network).then_some("network"),
    })?;
    Some(format!("[sandbox: {what} access denied under {mode} mode]"))
}

enum Complaint {
    ReadOnly,
    Refused,
    Offline,
}

impl Complaint {
    fn in_line(line: &str) -> Option<Self> {
        let line = line.to_ascii_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| line.contains(phrase));
        if says(&["read-only file system"]) {
            Some(Self::ReadOnly)
        } else if says(&["permission denied", "device or resource busy"]) {
            Some(Self::Refused)
        } else {
            says(&["operation not permitted", "could not resolve", "couldn't connect", "name resolution", "eai_again"])
                .then_some(Self::Offline)
        }
    }
}

/// Whether the policy bars a path that `line` names or, if it names none, the working directory.
fn is_barred(line: &str, confinement: &Confinement, cwd: &Path) -> bool {
    // The first word is the program that complains.
    let words = line.split_whitespace().skip(1).map(|word| word.trim_matches(|letter| "'\"`‘’:,()".contains(letter)));
    let mut paths: Vec<PathBuf> = words.filter(|word| word.contains('/')).take(4).map(|word| cwd.join(word)).collect();
    if paths.is_empty() {
        paths.push(cwd.to_owned());
    }
    // A backend that cannot protect git's hooks keeps the guarded trees closed.
    let is_guarded = |path: &Path| confinement.guarded.iter().any(|tree| path.starts_with(tree));
    paths.iter().map(|path| resolve(path)).any(|path| !confinement.may_write(&path) || is_guarded(&path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_counts_only_where_the_policy_would_refuse() {
        let mut confinement = Confinement::new(Mode::WorkspaceWrite);
        confinement.writable = vec!["/project".into()];
        confinement.network = true;
        let denied = |line| notice(line, &confinement, Path::new("/project")).is_some();

        assert!(denied("touch: cannot touch '/etc/x': Permission denied"));
        assert!(denied("bash: line 1: out/b: Read-only file system"));
        assert!(!denied("/bin/bash: line 1: ./build.sh: Permission denied"));
        assert!(!denied("git@example.com: Permission denied (publickey)."));
        assert!(!denied("curl: (6) Could not resolve host: example.com"));
    }
}
