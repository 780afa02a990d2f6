//! What a server offers, with names and schemas that every provider takes.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use troupe_messages::llm::ToolSpec;
use troupe_text::plain;

use super::schema::{self, Renamed};
use crate::project::{digest, shorten};

/// The longest name that every provider takes.
const MAX_NAME: usize = 64;
const MAX_DESCRIPTION_CHARS: usize = 8000;
/// Of one server's tools together. At about 130,000 tokens, more would leave few models room for a task.
const MAX_LISTING_BYTES: usize = 512 << 10;

/// What a server offers.
#[derive(Default, PartialEq)]
pub(super) struct Listing {
    pub(super) tools: BTreeMap<String, Arc<ListedTool>>,
    /// The tools that were left out, each with the reason.
    dropped: Vec<String>,
    pub(super) instructions: Option<String>,
    pub(super) has_resources: bool,
}

#[derive(PartialEq)]
pub(super) struct ListedTool {
    /// The server's own name for it.
    pub(super) name: String,
    pub(super) spec: Arc<ToolSpec>,
    pub(super) renamed: Renamed,
    pub(super) read_only: bool,
    /// Its schema lists no names, where that of a tool without parameters has an empty list.
    pub(super) takes_anything: bool,
}

impl Listing {
    pub(super) fn new(server: &str, listed: Vec<Value>, instructions: Option<&str>, has_resources: bool) -> Self {
        let instructions = instructions.map(str::trim).filter(|text| !text.is_empty());
        let instructions = instructions.map(|text| shorten(text, MAX_DESCRIPTION_CHARS));
        let mut listing = Self { instructions, has_resources, ..Self::default() };
        let mut room = MAX_LISTING_BYTES;
        for tool in listed {
            let why = match read_tool(server, &tool) {
                Ok(offered) if listing.tools.contains_key(&offered.spec.name) => "it is listed twice",
                Ok(offered) => {
                    let bytes = offered.spec.description.len() + offered.spec.parameters.to_string().len();
                    if let Some(left) = room.checked_sub(bytes) {
                        room = left;
                        listing.tools.insert(offered.spec.name.clone(), Arc::new(offered));
                        continue;
                    }
                    "the server's tools take more than 512 KiB"
                }
                Err(why) => why,
            };
            listing.dropped.push(format!("{} ({why})", shorten(&tool["name"].to_string(), MAX_NAME)));
        }
        listing
    }

    pub(super) fn warn_of_dropped(&self, server: &str) {
        if !self.dropped.is_empty() {
            tracing::warn!("{}", plain(&format!("MCP server `{server}`: left out {}", self.dropped.join(", "))));
        }
    }
}

fn read_tool(server: &str, tool: &Value) -> Result<ListedTool, &'static str> {
    let name = tool["name"].as_str().filter(|name| !name.is_empty()).ok_or("it has no name")?;
    let mut texts = ["description", "title"].into_iter().filter_map(|key| tool[key].as_str());
    let description = shorten(texts.find(|text| !text.trim().is_empty()).unwrap_or(name), MAX_DESCRIPTION_CHARS);
    let (parameters, renamed) = schema::mend(&tool["inputSchema"])?;
    let takes_anything = tool["inputSchema"].get("properties").is_none()
        && parameters["properties"].as_object().is_none_or(|names| names.is_empty())
        && parameters["additionalProperties"] != false;
    Ok(ListedTool {
        takes_anything,
        name: name.into(),
        spec: Arc::new(ToolSpec::new(public_name(server, name), description, parameters)),
        renamed,
        read_only: tool["annotations"]["readOnlyHint"] == true,
    })
}

/// `mcp__<server>__<tool>`. One that has to be changed gets a hash, so that no two become one.
fn public_name(server: &str, tool: &str) -> String {
    let name = format!("mcp__{server}__{tool}");
    if name.len() <= MAX_NAME && name.chars().all(fits) {
        return name;
    }
    format!("{}_{}", stem(&name), &digest(format!("{server}\0{tool}"))[..12])
}

fn fits(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '-')
}

/// What is left of a name that has to be changed.
fn stem(name: &str) -> String {
    name.chars().map(|letter| if fits(letter) { letter } else { '_' }).take(MAX_NAME - 13).collect()
}

/// The pattern for a tool as a user's list names it, where `mcp__<server>` stands for all of a server's tools.
pub(crate) fn tool_pattern(entry: &str) -> String {
    let Some(rest) = entry.strip_prefix("mcp__") else { return entry.to_owned() };
    match (entry.strip_suffix('*'), rest.split_once("__")) {
        (Some(start), _) => stem(start) + "*",
        (None, Some((server, tool))) => public_name(server, tool),
        (None, None) => stem(&format!("{entry}__")) + "*",
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn names_that_must_change_stay_distinct_and_within_the_limit() {
        let long = "x".repeat(80);
        let names =
            ["a_b", "a.b", "a/b", "é", &format!("{long}1"), &format!("{long}2")].map(|tool| public_name("s", tool));

        assert_eq!(names[0], "mcp__s__a_b");
        assert_eq!(names.iter().collect::<std::collections::BTreeSet<_>>().len(), names.len());
        assert!(names.iter().all(|name| name.len() <= MAX_NAME && name.is_ascii() && !name.contains(['.', '/'])));
    }

    #[test]
    fn tools_that_would_fill_the_window_are_left_out() {
        let tools = (0..100).map(|n| json!({"name": n.to_string(), "description": "x".repeat(8000)}));

        let listing = Listing::new("s", tools.collect(), None, false);

        assert_eq!((listing.tools.len(), listing.dropped.len()), (65, 35));
    }
}
