//! Rules that apply only to some files, by `paths` in their front matter.

use std::path::{Path, PathBuf};

use globset::GlobBuilder;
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
    /// A pattern that names a folder covers all below it. One that cannot be read matches nothing.
    pub(super) fn covers_any(&self, files: &[PathBuf]) -> bool {
        let below: Vec<&Path> = files.iter().filter_map(|file| file.strip_prefix(&self.base).ok()).collect();
        let matches = |pattern: &String| {
            let glob =
                GlobBuilder::new(pattern.trim_start_matches("./").trim_matches('/')).literal_separator(true).build();
            let matcher = glob.ok().and_then(|glob| globset::GlobSet::new([glob]).ok());
            matcher.is_some_and(|matcher| {
                below.iter().flat_map(|file| file.ancestors()).any(|path| matcher.is_match(path))
            })
        };
        !below.is_empty() && self.patterns.iter().any(matches)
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
            ("**/*.ts", "/other/a.ts", false),
            ("photos [2024/**", "/app/photos [2024/a", false),
        ] {
            let scope = Scope { base: "/app".into(), patterns: vec![pattern.to_owned()] };
            assert_eq!(scope.covers_any(&[file.into()]), covered, "{pattern} on {file}");
        }
    }
}
