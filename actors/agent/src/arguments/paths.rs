//! Paths that a model writes as it would for a shell. Taken as they are, they would make a folder named `~`.

use serde_json::Value;

/// The shipped tools' parameters that are paths on the host where tools run.
fn path_parameters(tool: &str) -> &'static [&'static str] {
    match tool {
        "read" | "read_image" | "write" | "edit" | "lsp" => &["file_path"],
        "glob" => &["path", "pattern"],
        "grep" | "str_replace_editor" => &["path"],
        "bash" => &["workdir"],
        "working_directory" => &["cd"],
        "subagent" | "subagent_fork" | "terminal_open" => &["cwd"],
        _ => &[],
    }
}

/// Writes out the user's home in each path, and tells whether any had it.
pub(super) fn expand(tool: &str, arguments: &mut Value, home: impl Fn() -> Option<String>) -> Result<bool, String> {
    let mut changed = false;
    for name in path_parameters(tool) {
        if let Some(Value::String(path)) = arguments.get_mut(name)
            && let Some(expanded) = expanded(path, &home)?
        {
            *path = expanded;
            changed = true;
        }
    }
    Ok(changed)
}

fn expanded(path: &str, home: impl Fn() -> Option<String>) -> Result<Option<String>, String> {
    let (first, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
    // Frameworks name folders such as `$id`, so only upper case is taken for a variable.
    let is_variable = first.strip_prefix('$').is_some_and(|name| !name.contains(char::is_lowercase));
    match first {
        "~" | "$HOME" | "${HOME}" => match home() {
            Some(home) => Ok(Some(home + rest)),
            None => Err(format!("HOME is not set, so `{first}` has no meaning; give the whole path.")),
        },
        "file:" if rest.starts_with("///") => Err("give a path, without `file://`.".to_owned()),
        _ if !rest.is_empty() && (is_variable || first.starts_with('~')) => Err(format!(
            "`{first}` is not expanded in a path. Write it out, or start with `./` for a folder of that name."
        )),
        _ => Ok(None),
    }
}
