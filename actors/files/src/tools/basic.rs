//! `read`, `read_image`, `write` and `edit`.

use std::fmt::Write;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::fs::{Change, Page, Window};
use troupe_messages::policy::Escalation;
use troupe_messages::tools::{Call, Effects, Output, Tool, ToolError};

use super::{Files, diff_meta};
use crate::count;

/// Gives the model `read`, `write` and `edit`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct ToolFs {
    /// Whether to offer `read`.
    read: bool,
    /// Whether to offer `write`.
    write: bool,
    /// Whether to offer `edit`.
    edit: bool,
    /// The most lines that one read gives.
    read_limit: NonZeroUsize,
    /// The most characters shown of one line.
    read_max_line_length: NonZeroUsize,
    /// The most bytes of lines that one read gives.
    read_max_bytes: NonZeroUsize,
    /// Whether to offer `read_image`.
    read_image: bool,
}

impl Default for ToolFs {
    fn default() -> Self {
        Self {
            read: true,
            write: true,
            edit: true,
            read_limit: count(2000),
            read_max_line_length: count(2000),
            read_max_bytes: count(50 << 10),
            read_image: true,
        }
    }
}

impl Plugin for ToolFs {
    const NAME: &'static str = "tool-fs";
    const INJECT: &'static [&'static str] = &["fs"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let shared = Files::new(self, &ctx)?;
        if shared.config.read {
            let files = shared.clone();
            let limit = shared.config.read_limit;
            let about = format!("Read a text file as numbered lines, up to {limit} at a time.");
            let tool = Tool::new("read", &about, move |arguments, call| read(files.clone(), arguments, call));
            ctx.register(tool.effects(Effects::None).parallel())?;
        }
        if shared.config.read_image {
            ctx.register(super::image::tool(shared.clone()))?;
        }
        if shared.config.write {
            let files = shared.clone();
            let about = "Create a text file and its folders, or replace one that you have read whole.";
            ctx.register(Tool::new("write", about, move |arguments, call| write(files.clone(), arguments, call)))?;
        }
        if shared.config.edit {
            let about = "Replace exact text in a file that you have read.";
            ctx.register(Tool::new("edit", about, move |arguments, call| edit(shared.clone(), arguments, call)))?;
        }
        Ok(())
    }
}

#[derive(Deserialize, JsonSchema)]
struct ReadArguments {
    file_path: String,
    /// The first line, from 1.
    offset: Option<usize>,
    /// How many lines.
    limit: Option<NonZeroUsize>,
}

async fn read(files: Arc<Files<ToolFs>>, arguments: ReadArguments, call: Call) -> Result<Output, ToolError> {
    let ToolFs { read_limit, read_max_line_length, read_max_bytes, .. } = files.config;
    // Some models count from 0.
    let offset = arguments.offset.unwrap_or(1).max(1);
    let limit = arguments.limit.map_or(read_limit, |limit| limit.min(read_limit));
    let window = Window::new(offset, limit.get(), read_max_line_length.get(), read_max_bytes.get());
    let Page { observed, lines, total_lines: total, .. } = files.read(&call, &arguments.file_path, window).await?;

    let last = offset - 1 + lines.len();
    let mut content = String::with_capacity(lines.iter().map(|line| line.text.len() + 8).sum::<usize>() + 128);
    let mut rows = Vec::with_capacity(lines.len());
    for mut line in lines {
        if line.cut {
            write!(line.text, "... (line truncated to {read_max_line_length} chars)")?;
        }
        writeln!(content, "{}: {}", line.number, line.text)?;
        rows.push(object([("number", line.number.into()), ("text", line.text.into())]));
    }
    if !rows.is_empty() {
        content.push('\n');
    }
    if last < total && rows.len() < limit.get() {
        write!(content, "(Output capped. Showing lines {offset}-{last}. Use offset={} to continue.)", last + 1)?;
    } else if last < total {
        write!(content, "(Showing lines {offset}-{last} of {total}. Use offset={} to continue.)", last + 1)?;
    } else {
        write!(content, "(End of file - total {total} lines)")?;
    }

    let output = envelope(&observed.path, &content);
    let lang = language(&observed.path);
    let facts = [("path", observed.path.into()), ("offset", offset.into()), ("lines", rows.into())];
    let lang = lang.map(|lang| ("lang", lang.into()));
    Ok(output.with_meta(object(facts.into_iter().chain([("totalLines", total.into())]).chain(lang))))
}

/// Unlike `json!`, this moves its values.
fn object(fields: impl IntoIterator<Item = (&'static str, Value)>) -> Value {
    fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect::<Map<_, _>>().into()
}

/// A hint for syntax highlighting.
fn language(path: &str) -> Option<String> {
    let extension = Path::new(path).extension()?.to_str()?.to_ascii_lowercase();
    match extension.as_str() {
        "txt" => None,
        "yml" => Some("yaml".to_owned()),
        _ => Some(extension),
    }
}

fn envelope(path: &str, content: &str) -> Output {
    ["<path>", path, "</path>\n<type>file</type>\n<content>\n", content, "\n</content>"].concat().into()
}

#[derive(Deserialize, JsonSchema)]
struct WriteArguments {
    file_path: String,
    content: String,
    #[serde(flatten)]
    escalation: Escalation,
}

async fn write(files: Arc<Files<ToolFs>>, arguments: WriteArguments, call: Call) -> Result<Output, ToolError> {
    let WriteArguments { file_path, content, escalation } = arguments;
    let changed = files.change(&call, &escalation, &file_path, Change::Write(content)).await?;
    let (operation, done) = if changed.created { ("create", "Created file") } else { ("update", "Updated file") };
    let mut meta = diff_meta(&changed);
    meta["operation"] = operation.into();
    Ok(envelope(&changed.observed.path, done).with_meta(meta))
}

#[derive(Deserialize, JsonSchema)]
struct EditArguments {
    file_path: String,
    /// Without line numbers. It must occur once, unless replace_all is set.
    old_string: String,
    new_string: String,
    replace_all: Option<bool>,
    #[serde(flatten)]
    escalation: Escalation,
}

async fn edit(files: Arc<Files<ToolFs>>, arguments: EditArguments, call: Call) -> Result<Output, ToolError> {
    let EditArguments { file_path, old_string: old, new_string: new, replace_all, escalation } = arguments;
    let all = replace_all == Some(true);
    let changed = files.change(&call, &escalation, &file_path, Change::Replace { old, new, all }).await?;
    let how = if all { ". All occurrences were successfully replaced" } else { " successfully" };
    let done = format!("The file {} has been updated{how}.", changed.observed.path);
    Ok(Output::from(done).with_meta(diff_meta(&changed)))
}
