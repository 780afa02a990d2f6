//! The argument names that models learn from other harnesses, and what each means to a shipped tool.
//!
//! A row names its tools, since a word that is harmless to one may carry another's data.

use serde_json::Value;
use troupe_text::quoted;

use self::Meaning::{Converts, Harmless, HarmlessAs, Instead, Same};
use super::Object;
use crate::names::same_name;

#[derive(Clone, Copy)]
pub(super) enum Meaning {
    /// Another name for this parameter.
    Same(&'static str),
    /// It gives this parameter a value, from its own and the other arguments.
    Converts(&'static str, fn(&Value, &Object) -> Option<Value>),
    /// The call does the same without it.
    Harmless,
    /// The same, but only with this value.
    HarmlessAs(&'static str),
    /// It is refused, with this advice.
    Instead(&'static str),
}

const FILES: &str = "read read_image write edit";
const SEARCHES: &str = "glob grep";
const SUBAGENTS: &str = "subagent subagent_fork";
const JOBS: &str = "job_output job_kill";

/// The tools, the names and their meaning. Letter case and separators do not count, so `-i` is `i`.
const SPELLINGS: &[(&str, &str, Meaning)] = &[
    ("bash", "cmd script", Same("command")),
    ("bash", "cwd dir dir_path directory working_dir working_directory", Same("workdir")),
    ("bash", "background is_background", Same("run_in_background")),
    ("bash", "timeout", Converts("timeoutMs", milliseconds)),
    ("bash", "description explanation login max_output_tokens yield_time_ms prefix_rule", Harmless),
    ("bash", "run_in_background tty requires_approval dangerously_disable_sandbox", HarmlessAs("false")),
    ("bash", "env", Instead("set variables in the command")),
    (FILES, "path file file_name absolute_path target_file", Same("file_path")),
    (FILES, "description explanation instruction", Harmless),
    ("read", "line start_line line_start", Same("offset")),
    ("read", "max_lines num_lines", Same("limit")),
    ("read", "end_line line_end", Converts("limit", lines_up_to)),
    ("read write", "encoding", HarmlessAs("utf-8")),
    ("write", "contents text file_text", Same("content")),
    ("write", "line_count", Harmless),
    ("write", "overwrite", HarmlessAs("true")),
    ("write", "append", HarmlessAs("false")),
    ("edit", "old old_str old_text search", Same("old_string")),
    ("edit", "new new_str new_text replacement", Same("new_string")),
    ("edit", "allow_multiple", Same("replace_all")),
    ("edit", "expected_replacements", HarmlessAs("1")),
    ("edit", "edits diff patch", Instead("make one call for each change, with old_string and new_string")),
    (SEARCHES, "dir dir_path directory target_directory", Same("path")),
    (SEARCHES, "description explanation head_limit limit max_results", Harmless),
    ("glob", "glob glob_pattern", Same("pattern")),
    ("grep", "query regex", Same("pattern")),
    ("grep", "file file_path", Same("path")),
    ("grep", "glob include_pattern file_pattern", Same("include")),
    ("grep", "-i ignore_case case_insensitive", Converts("pattern", |on, others| in_any_case(flag(on)?, others))),
    ("grep", "case_sensitive", Converts("pattern", |on, others| in_any_case(!flag(on)?, others))),
    // Each mode asks for a part of what is shown.
    ("grep", "-n line_numbers output_mode", Harmless),
    ("grep", "multiline literal", HarmlessAs("false")),
    ("grep", "-A -B -C context", Instead("to see the lines around a match, read the file from there")),
    ("grep", "type", Instead("choose files with `include`, such as `*.py`")),
    ("todo_write", "plan items", Same("todos")),
    ("todo_write", "explanation", Harmless),
    ("todo_write", "merge", HarmlessAs("false")),
    ("todo_write.todos", "step text title description", Same("content")),
    ("todo_write.todos", "active_form id priority", Harmless),
    ("web_search", "query search_term", Same("queries")),
    ("web_fetch", "prompt format", Harmless),
    ("skill", "skill command", Same("name")),
    (SUBAGENTS, "task message", Same("prompt")),
    (SUBAGENTS, "workdir", Same("cwd")),
    (SUBAGENTS, "run_in_background", HarmlessAs("true")),
    (SUBAGENTS, "subagent_type", HarmlessAs("general-purpose")),
    (JOBS, "id bash_id shell_id task_id", Same("job_id")),
    ("job_output", "block", Same("wait")),
    ("job_output wait_agents", "timeout", Converts("timeout_ms", milliseconds)),
    ("working_directory", "path dir directory cwd", Same("cd")),
    ("workflow", "run_in_background", HarmlessAs("false")),
];

pub(super) fn meaning(place: &str, name: &str) -> Option<Meaning> {
    let mut rows = SPELLINGS.iter().filter(|(places, ..)| places.split(' ').any(|it| it == place));
    let (.., meaning) = rows.find(|(_, names, _)| names.split(' ').any(|it| same_name(it, name)))?;
    Some(*meaning)
}

/// Whether `value` is `word`, quoted or not.
pub(super) fn is(value: &Value, word: &str) -> bool {
    value.as_str().map_or_else(|| same_name(&value.to_string(), word), |text| same_name(text, word))
}

/// Reads the values that Codex's models give, and tells whether this was one.
pub(super) fn respell_value(place: &str, name: &str, value: &mut Value) -> bool {
    let meant = match (place, name, value.as_str()) {
        ("bash", "command", _) => command_line(value),
        ("bash" | "write" | "edit", "sandbox_permissions", Some("use_default")) => Some(Value::Null),
        ("bash" | "write" | "edit", "sandbox_permissions", Some("require_escalated")) => {
            Some("danger-full-access".into())
        }
        _ => None,
    };
    meant.map(|meant| *value = meant).is_some()
}

/// One line for a command that is given as a list of words, even in a string.
fn command_line(value: &Value) -> Option<Value> {
    let words: Vec<String> = match value {
        Value::String(text) if text.starts_with('[') => serde_json::from_str(text).ok()?,
        Value::Array(_) => serde_json::from_value(value.clone()).ok()?,
        _ => return None,
    };
    Some(match &words[..] {
        [line] => line.as_str().into(),
        words => words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ").into(),
    })
}

fn flag(value: &Value) -> Option<bool> {
    [true, false].into_iter().find(|flag| is(value, &flag.to_string()))
}

fn number(value: &Value) -> Option<u64> {
    value.as_u64().or_else(|| value.as_str()?.trim().parse().ok())
}

/// Harnesses differ on the unit of `timeout`, but no model means to wait less than a second.
fn milliseconds(timeout: &Value, _: &Object) -> Option<Value> {
    let timeout = number(timeout)?;
    Some(if timeout < 1000 { timeout * 1000 } else { timeout }.into())
}

fn lines_up_to(last: &Value, others: &Object) -> Option<Value> {
    let first = others.get("offset").map_or(Some(1), number)?.max(1);
    let last = if last == -1 || last == "-1" { u32::MAX.into() } else { number(last)? };
    Some((last.checked_sub(first)? + 1).into())
}

fn in_any_case(wanted: bool, others: &Object) -> Option<Value> {
    let pattern = others.get("pattern")?.as_str()?;
    Some(if wanted { format!("(?i){pattern}") } else { pattern.to_owned() }.into())
}
