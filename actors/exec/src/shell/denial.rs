//! Telling the model that a failure was the sandbox's doing.
//!
//! The kernel tells only the command that it was denied. So this is a hint, drawn from what the
//! command printed and checked against the policy. No status or error depends on it.

use std::path::Path;

use troupe_messages::policy::{Confinement, Mode};

/// The lines to add to the `output` of a command that ran in `cwd`, if it was denied something.
pub(super) fn notice(output: &str, confinement: &Confinement, cwd: &Path) -> Option<String> {
    let mode = confinement.mode;
    if mode == Mode::DangerFullAccess {
        return None;
    }
    let what = output.lines().find_map(|line| denied(line, confinement, cwd))?;
    Some(format!("[sandbox: {what} access denied under {mode} mode]"))
}

fn denied(line: &str, confinement: &Confinement, cwd: &Path) -> Option<&'static str> {
    let lower = line.to_ascii_lowercase();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| lower.contains(phrase));
    // The first word is the program that complains.
    let words = line.split_whitespace().skip(1).map(|word| word.trim_matches(|letter| "'\"`‘’:,()".contains(letter)));
    let mut paths = words.filter(|word| word.contains('/')).map(|word| cwd.join(word)).peekable();
    let barred = |path: std::path::PathBuf| !confinement.may_write(&path) || path.iter().any(|part| part == "..");
    let refused = says(&["permission denied", "device or resource busy"]) && !says(&["publickey"]);
    if says(&["read-only file system"])
        || (refused && if paths.peek().is_some() { paths.any(barred) } else { barred(cwd.into()) })
    {
        return Some("file");
    }
    let offline = ["operation not permitted", "could not resolve", "couldn't connect", "name resolution", "eai_again"];
    (!confinement.network && says(&offline)).then_some("network")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_counts_only_where_the_policy_would_refuse() {
        let mut confinement = Confinement::new(Mode::WorkspaceWrite);
        confinement.writable = vec!["/work".into()];
        confinement.network = true;
        let denied = |line| denied(line, &confinement, Path::new("/work"));

        assert_eq!(denied("touch: cannot touch '/etc/x': Permission denied"), Some("file"));
        assert_eq!(denied("bash: line 1: out/b: Read-only file system"), Some("file"));
        assert_eq!(denied("/bin/bash: line 1: ./build.sh: Permission denied"), None);
        assert_eq!(denied("git@example.com: Permission denied (publickey)."), None);
        assert_eq!(denied("curl: (6) Could not resolve host: example.com"), None);
    }
}
