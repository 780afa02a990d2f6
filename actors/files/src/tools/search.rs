//! `glob` and `grep`.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::fs::{Line, Listed, Matches, Walk};
use troupe_messages::policy::Escalation;
use troupe_messages::tools::{Call, Effects, Output, Tool, ToolError};

use super::Files;
use crate::{count, spill};

/// Gives the model `glob` and `grep`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct ToolFsSearch {
    /// When there are too many paths, show some of each top-level entry instead of the oldest.
    sample_over_cap_glob_results: bool,
    /// The most paths shown.
    glob_max_results: NonZeroUsize,
    /// The most matching lines shown.
    grep_max_matches: NonZeroUsize,
    /// The most bytes shown of one line.
    grep_max_line_bytes: NonZeroUsize,
    /// A search with more results than this fails.
    raw_output_max_bytes: NonZeroUsize,
    /// A search that takes longer fails.
    timeout_ms: NonZeroUsize,
}

impl Default for ToolFsSearch {
    fn default() -> Self {
        Self {
            sample_over_cap_glob_results: false,
            glob_max_results: count(100),
            grep_max_matches: count(250),
            grep_max_line_bytes: count(2000),
            raw_output_max_bytes: count(20_000_000),
            timeout_ms: count(30_000),
        }
    }
}

impl Plugin for ToolFsSearch {
    const NAME: &'static str = "tool-fs-search";
    const INJECT: &'static [&'static str] = &["fs"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let limit = Duration::from_millis(self.timeout_ms.get() as u64);
        let add = |tool: Tool| ctx.register(tool.effects(Effects::None).parallel().timeout(limit));
        let files = Files::new(self, &ctx)?;
        let about = "Find files by name, the newest last. `**` skips what git ignores.";
        let shared = files.clone();
        add(Tool::new("glob", about, move |arguments, call| glob(shared.clone(), arguments, call)))?;
        let about = "Search the text of files. Ignored ones, such as node_modules, only if `path` names them.";
        Ok(add(Tool::new("grep", about, move |arguments, call| grep(files.clone(), arguments, call)))?)
    }
}

impl Files<ToolFsSearch> {
    fn walk(&self, pattern: &str, path: Option<String>) -> Result<Walk, ToolError> {
        if pattern.is_empty() {
            return Err(ToolError::invalid("the pattern is empty"));
        }
        let mut walk = Walk::new(path.unwrap_or_default(), self.config.raw_output_max_bytes.get());
        walk.own_files = true;
        Ok(walk)
    }
}

fn unreadable_note(count: usize) -> String {
    if count == 0 { String::new() } else { format!("\n\n({count} files or directories could not be searched.)") }
}

#[derive(Deserialize, JsonSchema)]
struct GlobArguments {
    /// Such as `src/**/*.{ts,tsx}`. Without a `/` it matches names at any depth.
    pattern: String,
    /// The folder to search.
    path: Option<String>,
}

async fn glob(files: Arc<Files<ToolFsSearch>>, arguments: GlobArguments, call: Call) -> Result<Output, ToolError> {
    let mut walk = files.walk(&arguments.pattern, arguments.path)?;
    let (outside, pattern) = split_outside(&arguments.pattern);
    walk.root.extend(outside);
    walk.glob = Some(pattern);
    let root = walk.root.clone();
    let access = files.access(&call, &Escalation::default()).await?;
    let found = files.or_nearest(&access, &root, files.fs.list(&access, walk).await).await?;

    let ToolFsSearch { glob_max_results: limit, sample_over_cap_glob_results: sample, .. } = files.config;
    let (all, shown) = tokio::task::spawn_blocking(move || arrange(found.items, limit.get(), sample)).await?;
    let total = all.len();
    let truncated = all.len() > shown.len();
    let mut text = if total == 0 { "No files found".to_owned() } else { shown.join("\n") };
    if truncated {
        let place = spill::save(&files.ctx, &call, move || all.join("\n")).await;
        text += &format!("\n\n(Showing {limit} of {total} paths. {place})");
    }
    text += &unreadable_note(found.unreadable);
    Ok(Output::from(text).with_meta(json!({"shape": "paths", "paths": shown, "truncated": truncated, "total": total})))
}

/// The folder that a glob such as `/etc/*.conf` or `../*.md` starts in, and the rest of it.
fn split_outside(glob: &str) -> (Option<&str>, String) {
    let fixed = &glob[..glob.find(['*', '?', '[', '{']).unwrap_or(glob.len())];
    match fixed.rfind('/').filter(|_| glob.starts_with('/') || glob.starts_with("../")) {
        Some(slash) => (Some(&glob[..=slash]), format!(".{}", &glob[slash..])),
        None => (None, glob.to_owned()),
    }
}

/// All files from the oldest on, and those to show.
fn arrange(mut entries: Vec<Listed>, limit: usize, sample: bool) -> (Vec<String>, Vec<String>) {
    entries.retain(|entry| !entry.is_directory);
    entries.sort_by_key(|entry| entry.modified);
    let mut chosen: Vec<&Path> = entries.iter().map(|entry| entry.path.as_path()).collect();
    let texts = |paths: &[&Path]| paths.iter().map(|path| path.display().to_string()).collect();
    let all = texts(&chosen);
    if sample && chosen.len() > limit {
        // The first of each top-level entry, then the second of each, and so on.
        let shared = |base: &&Path| chosen.iter().all(|path| path.starts_with(base));
        let depth = chosen[0].ancestors().find(shared).map_or(0, |base| base.iter().count());
        let mut taken = HashMap::<_, usize>::new();
        let rank = |path: &&Path| {
            *taken.entry(path.iter().nth(depth).map(ToOwned::to_owned)).and_modify(|n| *n += 1).or_default()
        };
        chosen.sort_by_cached_key(rank);
    }
    chosen.truncate(limit);
    (all, texts(&chosen))
}

#[derive(Deserialize, JsonSchema)]
struct GrepArguments {
    /// A regular expression.
    pattern: String,
    /// The file or folder to search.
    path: Option<String>,
    /// A glob for the files, such as `*.{ts,tsx}`.
    include: Option<String>,
}

async fn grep(files: Arc<Files<ToolFsSearch>>, arguments: GrepArguments, call: Call) -> Result<Output, ToolError> {
    let mut walk = files.walk(&arguments.pattern, arguments.path)?;
    walk.glob = arguments.include.filter(|include| !include.is_empty());
    if walk.glob.as_ref().is_some_and(|glob| glob.starts_with('!') || (glob.contains(',') && !glob.contains('{'))) {
        return Err(ToolError::invalid("include takes one glob, without `!`; write alternatives as `*.{ts,tsx}`"));
    }
    let root = walk.root.clone();
    let access = files.access(&call, &Escalation::default()).await?;
    let found = files.fs.grep(&access, walk, &arguments.pattern, files.config.grep_max_line_bytes.get()).await;
    let found = files.or_nearest(&access, &root, found).await?;

    let all = found.items;
    let limit = files.config.grep_max_matches.get();
    let total: usize = all.iter().map(|file| file.lines.len()).sum();
    let mut room = limit;
    let shown = all.iter().map_while(|file| {
        let lines = &file.lines[..room.min(file.lines.len())];
        room -= lines.len();
        (!lines.is_empty()).then(|| Matches::new(file.path.clone(), lines.to_vec()))
    });
    let shown: Vec<_> = shown.collect();
    let mut text = render(&shown, total);
    if total > limit {
        text += &format!("\n\n({})", spill::save(&files.ctx, &call, move || render(&all, total)).await);
    }
    text += &unreadable_note(found.unreadable);

    let line = |line: &Line| json!({"lineNumber": line.number, "line": line.text});
    let file = |file: &Matches| json!({"path": file.path.to_string_lossy(), "matches": file.lines.iter().map(line).collect::<Value>()});
    let shown: Value = shown.iter().map(file).collect();
    let meta = json!({"shape": "matches", "files": shown, "truncated": total > limit, "total": total});
    Ok(Output::from(text).with_meta(meta))
}

fn render(files: &[Matches], total: usize) -> String {
    let shown: usize = files.iter().map(|file| file.lines.len()).sum();
    let mut text = match total {
        0 => "No matches found".to_owned(),
        1 => "Found 1 match".to_owned(),
        _ if shown < total => format!("Found {shown} of {total} matches"),
        _ => format!("Found {total} matches"),
    };
    for file in files {
        text += &format!("\n\n{}", file.path.display());
        for line in &file.lines {
            text +=
                &format!("\nLine {}: {}{}", line.number, line.text, if line.cut { " (line truncated)" } else { "" });
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn too_many_paths_are_cut_to_the_oldest_or_sampled_across_the_top_level() {
        let paths = ["src/b/1", "src/b/2", "src/b/3", "src/a/1", "src/c"];
        let entry = |(path, age): (&str, u64)| Listed::new(path.into(), false, UNIX_EPOCH + Duration::from_secs(age));
        let mut entries: Vec<_> = paths.into_iter().zip(0..).map(entry).collect();
        entries.reverse();

        assert_eq!(arrange(entries.clone(), 3, false).1, paths[..3]);
        assert_eq!(arrange(entries.clone(), 3, true).1, ["src/b/1", "src/a/1", "src/c"]);
        assert_eq!(arrange(entries, 3, true).0, paths);
    }
}
