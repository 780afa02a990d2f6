//! Tool calls and their results, as a person is shown them.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value;
use troupe_messages::ids::CallId;
use troupe_messages::records::{ToolCalled, ToolResult};
use troupe_text::glimpse;

/// The arguments that say most about a call, best first.
const SUBJECTS: [&str; 11] = [
    "command",
    "file_path",
    "pattern",
    "path",
    "description",
    "objective",
    "question",
    "url",
    "name",
    "agent_id",
    "job_id",
];

/// A call that has started.
#[derive(Debug)]
pub struct Call {
    /// Its result cites this.
    pub id: CallId,
    /// The tool.
    pub name: String,
    /// A string with what the model wrote, if that is not JSON.
    pub arguments: Value,
}

impl Call {
    /// The tool and what it acts on, on one short line.
    pub fn headline(&self) -> String {
        headline(&self.name, &self.arguments)
    }
}

impl From<ToolCalled> for Call {
    fn from(ToolCalled { call_id, name, arguments, .. }: ToolCalled) -> Self {
        let arguments = serde_json::from_str(&arguments).unwrap_or(Value::String(arguments));
        Self { id: call_id, name, arguments }
    }
}

/// What a call with these arguments acts on.
pub fn subject(arguments: &Value) -> &str {
    SUBJECTS.iter().find_map(|key| arguments[key].as_str()).unwrap_or_default()
}

/// A call on one short line: the tool, and what it acts on.
pub fn headline(tool: &str, arguments: &Value) -> String {
    glimpse(&format!("{tool} {}", subject(arguments)))
}

/// One changed part of a file, with the lines around it.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Edit {
    /// The file.
    pub path: PathBuf,
    /// Nothing for a new file.
    pub old_text: Option<String>,
    /// The same stretch after the change.
    pub new_text: String,
}

/// The changes to files that a call reports.
pub fn edits(result: &ToolResult) -> Vec<Edit> {
    result.meta.as_ref().and_then(|meta| Vec::deserialize(meta.get("diffs")?).ok()).unwrap_or_default()
}
