//! `str_replace_editor`: the same operations as one tool, in the form that many models were trained on.

use std::fmt::Write;
use std::num::NonZeroUsize;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::fs::{Change, Changed, Expect, Walk, Window};
use troupe_messages::policy::Escalation;
use troupe_messages::tools::{Call, Output, Tool, ToolError};

use super::{Files, NOT_OBSERVED, diff_meta, named};
use crate::count;

const CLIPPED: &str = "<response clipped>";

/// Gives the model `str_replace_editor`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct StrReplaceEditor {
    /// About the most that one view shows.
    max_output_chars: NonZeroUsize,
    /// What the model is told of the tool.
    description: String,
}

impl Default for StrReplaceEditor {
    fn default() -> Self {
        let description = "View a file or a directory, create a new file, or change one that you have viewed.";
        Self { max_output_chars: count(16_000), description: description.to_owned() }
    }
}

impl Plugin for StrReplaceEditor {
    const NAME: &'static str = "tool-str-replace-editor";
    const INJECT: &'static [&'static str] = &["fs"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let about = self.description.clone();
        let files = Files::new(self, &ctx)?;
        let tool = Tool::new("str_replace_editor", &about, move |arguments, call| run(files.clone(), arguments, call));
        Ok(ctx.register(tool)?)
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Command {
    View,
    Create,
    StrReplace,
    Insert,
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    command: Command,
    path: String,
    /// For create: the file's text.
    file_text: Option<String>,
    /// For str_replace: the text to replace, which must occur exactly once.
    old_str: Option<String>,
    /// For str_replace and insert: the new text.
    new_str: Option<String>,
    /// For insert: the line after which to add; 0 is the top.
    insert_line: Option<usize>,
    /// For view: the first and last line, from 1. A last of -1 is the end.
    view_range: Option<Vec<i64>>,
}

async fn run(files: Arc<Files<StrReplaceEditor>>, arguments: Arguments, call: Call) -> Result<Output, ToolError> {
    let Arguments { command, path, file_text, old_str, new_str, insert_line, view_range } = arguments;
    let escalation = Escalation::default();
    let changed = match command {
        Command::View => return view(&files, &call, &path, view_range.as_deref()).await,
        Command::Create => create(&files, &call, &path, needed(file_text, "file_text")?).await?,
        Command::StrReplace => {
            let change =
                Change::Replace { old: needed(old_str, "old_str")?, new: new_str.unwrap_or_default(), all: false };
            files.change(&call, &escalation, &path, change).await?
        }
        Command::Insert => {
            let change =
                Change::Insert { after: needed(insert_line, "insert_line")?, text: needed(new_str, "new_str")? };
            files.change(&call, &escalation, &path, change).await?
        }
    };
    let done = match (changed.created, &changed.observed.path) {
        (true, path) => format!("New file created successfully at: {path}"),
        (false, path) => format!("The file {path} has been edited successfully."),
    };
    Ok(Output::from(done).with_meta(diff_meta(&changed)))
}

async fn create(files: &Files<StrReplaceEditor>, call: &Call, path: &str, text: String) -> Result<Changed, ToolError> {
    let access = files.access(call, &Escalation::default()).await?;
    match files.apply(call, &access, named(path)?, Change::Write(text), Expect::Absent, true).await {
        Err(error) if error.code == NOT_OBSERVED => {
            Err(ToolError::new(error.code, format!("{path} exists, and create never overwrites; edit it")))
        }
        created => created,
    }
}

fn needed<T>(argument: Option<T>, name: &str) -> Result<T, ToolError> {
    argument.ok_or_else(|| ToolError::invalid(format_args!("this command needs {name}")))
}

async fn view(
    files: &Files<StrReplaceEditor>,
    call: &Call,
    path: &str,
    range: Option<&[i64]>,
) -> Result<Output, ToolError> {
    let (first, lines) = match *range.unwrap_or(&[1, -1]) {
        [first @ (1..), -1] => (first, i64::MAX),
        [first @ (1..), last] if last >= first => (first, last - first + 1),
        _ => {
            return Err(ToolError::invalid(
                "view_range must be [first, last] with 1 <= first <= last, or with a last of -1",
            ));
        }
    };
    let [first, lines] = [first, lines].map(|number| usize::try_from(number).unwrap_or(usize::MAX));
    let limit = files.config.max_output_chars.get();
    let page = match files.read(call, path, Window::new(first, lines, limit, limit)).await {
        Err(error) if error.code == "FS_NOT_REGULAR_FILE" => return view_directory(files, call, path, error).await,
        page => page?,
    };
    let mut text = format!("{} has {} lines:\n", page.observed.path, page.total_lines);
    for line in &page.lines {
        writeln!(text, "{:>6}\t{}", line.number, line.text)?;
    }
    if page.lines.len() < lines.min(page.total_lines + 1 - first) || page.lines.iter().any(|line| line.cut) {
        write!(text, "{CLIPPED} Use view_range to see more.")?;
    }
    Ok(text.into())
}

/// Lists two levels. `not_a_file` is the answer if the path is no directory either.
async fn view_directory(
    files: &Files<StrReplaceEditor>,
    call: &Call,
    path: &str,
    not_a_file: ToolError,
) -> Result<Output, ToolError> {
    let access = files.access(call, &Escalation::default()).await?;
    let mut walk = Walk::new(path, 20_000_000);
    walk.max_depth = Some(2);
    let entries = files.fs.list(&access, walk).await?.items;
    // Listing anything but a directory gives that thing itself.
    if let [only] = &entries[..]
        && access.cwd.join(&only.path) == files.fs.resolve(&access, path.as_ref()).await?
    {
        return Err(not_a_file);
    }
    let mut text = format!("Two levels of {path}, without hidden and ignored entries:\n");
    for entry in entries {
        if text.len() > files.config.max_output_chars.get() {
            text.push_str(CLIPPED);
            break;
        }
        writeln!(text, "{}{}", entry.path.display(), if entry.is_directory { "/" } else { "" })?;
    }
    Ok(text.into())
}
