//! Rules that apply only to some files, by `paths` in their front matter.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use troupe_messages::log::Record;

/// The files that one rule is for.
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Scope {
    /// Where the patterns start, with links resolved.
    pub(super) base: PathBuf,
    pub(super) patterns: Vec<String>,
}

impl Scope {
    /// A pattern that names a folder covers all below it. One that cannot be read, or is negated, matches nothing.
    ///
    /// This runs at most steps, so it uses a matcher that compiles nothing.
    pub(super) fn covers_any(&self, files: &[PathBuf]) -> bool {
        let below = files.iter().filter_map(|file| file.strip_prefix(&self.base).ok());
        let paths: Vec<_> = below.flat_map(Path::ancestors).filter_map(Path::to_str).collect();
        let patterns = self.patterns.iter().map(|pattern| pattern.trim_start_matches("./").trim_matches('/'));
        let mut usable = patterns.filter(|pattern| !pattern.starts_with('!') && fast_glob::validate(pattern).is_ok());
        usable.any(|pattern| paths.iter().any(|path| !path.is_empty() && fast_glob::glob_match(pattern, path)))
    }
}

/// The rules that the model gets once it touches a file that they are for. With this a step need not read them.
#[derive(Default, PartialEq, Serialize, Deserialize)]
pub(super) struct WaitingRules {
    pub(super) rules: Vec<Scope>,
}

impl Record for WaitingRules {
    const TYPE: &'static str = "instructions/waiting-rules";
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_starts_at_the_base() {
        for (pattern, file, covered) in [
            ("**/*.{ts,tsx}", "/app/a.tsx", true),
            ("./src/**/*.ts", "/app/src/api/a.ts", true),
            ("src/api/", "/app/src/api/deep/a.ts", true),
            ("*.md", "/app/docs/a.md", false),
            ("!**/*.test.ts", "/app/a.md", false),
            ("**/*.ts", "/other/a.ts", false),
            ("photos [2024/**", "/app/photos [2024/a", false),
        ] {
            let scope = Scope { base: "/app".into(), patterns: vec![pattern.to_owned()] };
            assert_eq!(scope.covers_any(&[file.into()]), covered, "{pattern} on {file}");
        }
    }
}
