//! Finding what a model means by a name that is not quite right.

use std::sync::Arc;

use troupe_kernel::Entries;
use troupe_messages::tools::{Tool, ToolError};
use troupe_text::nearest;

/// Each shipped tool, and the names that the same tool has in other harnesses.
const SAME_TOOL: [(&str, &str); 12] = [
    (
        "bash",
        "shell shell_command exec_command execute_bash execute_command run_command run_shell_command run_terminal_cmd",
    ),
    ("read", "read_file view_file"),
    ("read_image", "view_image"),
    ("write", "write_file write_to_file"),
    ("edit", "edit_file replace search_replace str_replace"),
    ("glob", "glob_file_search find_files"),
    ("grep", "grep_search search_file_content"),
    ("todo_write", "update_plan write_todos"),
    ("subagent", "task agent"),
    ("job_output", "bash_output task_output"),
    ("job_kill", "kill_bash kill_shell"),
    ("web_search", "google_web_search"),
];

/// Each shipped tool, and other harnesses' tools that do its job with other arguments.
const SAME_JOB: [(&str, &str); 3] = [
    ("edit", "apply_patch apply_diff multi_edit replace_in_file str_replace_editor str_replace_based_edit_tool"),
    ("glob", "ls list_dir list_directory list_files"),
    ("write", "create_file"),
];

/// The most names that an error lists.
const LISTED: usize = 50;

/// The tool that `name` means, among those that the agent sees.
pub(crate) fn find_tool<'a>(tools: &'a Entries<Tool>, name: &str) -> Option<&'a Arc<Tool>> {
    tools.named(name).or_else(|| {
        // OpenAI's models know their tools under this prefix.
        let name = name.strip_prefix("functions.").unwrap_or(name);
        let mut alike = tools.iter().filter(|tool| same_name(&tool.spec.name, name));
        match (alike.next(), alike.next()) {
            (None, _) => tools.named(ours(&SAME_TOOL, name)?),
            (only, None) => only,
            _ => None,
        }
    })
}

/// What the model is told when [`find_tool`] finds none.
pub(crate) fn unknown_tool(tools: &Entries<Tool>, name: &str) -> ToolError {
    let names: Vec<_> = tools.iter().map(|tool| tool.spec.name.as_str()).collect();
    let advice = match ours(&SAME_JOB, name)
        .filter(|ours| names.contains(ours))
        .or_else(|| nearest(name, names.iter().copied()))
    {
        Some(right) => format!("; use `{right}`"),
        None if (1..=LISTED).contains(&names.len()) => format!("; the tools are: {}", names.join(", ")),
        None => String::new(),
    };
    ToolError::new("UNKNOWN_TOOL", format!("there is no tool named `{name}`{advice}"))
}

fn ours(table: &[(&'static str, &str)], name: &str) -> Option<&'static str> {
    let (ours, _) = table.iter().find(|(_, theirs)| theirs.split(' ').any(|it| same_name(it, name)))?;
    Some(ours)
}

/// Whether two names differ only in letter case and separators, as `filePath` and `file_path` do.
pub(crate) fn same_name(one: &str, other: &str) -> bool {
    letters(one).eq(letters(other))
}

fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|letter| !matches!(letter, '_' | '-' | ' ')).map(|letter| letter.to_ascii_lowercase())
}
