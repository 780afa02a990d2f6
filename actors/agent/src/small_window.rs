//! What a model with a small window is not told of the tools. It can still call them in full.
//!
//! Only the shipped tools listed here are ever left out, and each comes back once the conversation calls for it.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use troupe_kernel::Entries;
use troupe_messages::content::Message;
use troupe_messages::llm::{BYTES_PER_TOKEN, ToolSpec};
use troupe_messages::session::State;
use troupe_messages::tools::Tool;

/// The share of the window that the tools may take: one part in this many.
const SHARE: u64 = 10;
/// What the wire adds to each tool.
const FRAMING_BYTES: usize = 60;

/// Tools that are of use only together.
struct Group {
    tools: &'static [&'static str],
    /// Words with which a person asks for them.
    asked_by: &'static [&'static str],
    /// What the harness says, in a notice or a result, once they are needed.
    needed_after: &'static [&'static str],
}

/// The first go first.
const OPTIONAL: [Group; 12] = [
    Group { tools: &["ralph"], asked_by: &["ralph"], needed_after: &[] },
    Group { tools: &["workflow"], asked_by: &["workflow"], needed_after: &[] },
    Group { tools: &["subagent_fork"], asked_by: &["subagent_fork"], needed_after: &[] },
    Group { tools: &["create_goal", "get_goal", "update_goal"], asked_by: &["goal"], needed_after: &["update_goal"] },
    Group { tools: &["exit_plan_mode"], asked_by: &[], needed_after: &["exit_plan_mode"] },
    Group { tools: &["working_directory"], asked_by: &["working_directory"], needed_after: &[] },
    Group {
        tools: &["subagent", "wait_agents", "send_message", "list_agents", "interrupt_agent"],
        asked_by: &["subagent", "sub-agent"],
        needed_after: &["started subagent"],
    },
    Group { tools: &["read_image"], asked_by: &[".png", ".jpg", ".jpeg", ".webp", ".gif"], needed_after: &[] },
    Group { tools: &["web_search"], asked_by: &["the web", "online", "web_search"], needed_after: &[] },
    Group { tools: &["web_fetch"], asked_by: &["the web", "online", "http://", "https://"], needed_after: &[] },
    Group { tools: &["todo_write"], asked_by: &["todo list", "todo_write"], needed_after: &[] },
    Group { tools: &["job_output", "job_kill", "job_list"], asked_by: &[], needed_after: &["background job"] },
];

/// The tools that always stay. If even they are too large, they are offered in brief, since a model
/// with so small a window fills in every parameter and copies every example.
const CORE: [&str; 6] = ["bash", "edit", "glob", "grep", "read", "write"];
/// The optional parameters that come back to those, each once the harness has said this.
const PARAMETERS: [(&str, &str); 3] =
    [("offset", "Use offset="), ("sandbox_permissions", "[sandbox: "), ("justification", "[sandbox: ")];

/// What is cut from the tools. The default is nothing.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Cuts {
    left_out: Vec<&'static str>,
    /// If the core tools are offered in brief: the optional parameters that they keep.
    brief: Option<Vec<&'static str>>,
}

impl Cuts {
    /// Makes the tools fit their share of `window` as nearly as they can.
    pub(crate) fn to_fit(tools: &Entries<Tool>, window: u64, state: &State, context: &str) -> Self {
        let room = window / SHARE * BYTES_PER_TOKEN as u64;
        let mut taken: u64 = tools.iter().map(|tool| size(tool)).sum();
        let conversation = Conversation::of(state, context);
        let mut cuts = Self::default();
        for group in &OPTIONAL {
            if taken <= room {
                return cuts;
            }
            // Its size is given up even if it stays, so that one group's return never costs another its place.
            taken -= group.tools.iter().filter_map(|name| tools.named(name)).map(|tool| size(tool)).sum::<u64>();
            if !conversation.calls_for(group) {
                cuts.left_out.extend(group.tools);
            }
        }
        let needed = PARAMETERS.iter().filter(|(_, words)| conversation.by_others.contains(words));
        cuts.brief = (taken > room).then(|| needed.map(|(name, _)| *name).collect());
        cuts
    }

    pub(crate) fn leave_out(&self, name: &str) -> bool {
        self.left_out.contains(&name)
    }

    /// What the model is told of a tool, if anything.
    pub(crate) fn apply(&self, spec: &Arc<ToolSpec>) -> Option<Arc<ToolSpec>> {
        match &self.brief {
            _ if self.leave_out(&spec.name) => None,
            Some(optional) if CORE.contains(&spec.name.as_str()) => Some(Arc::new(in_brief(spec, optional))),
            _ => Some(spec.clone()),
        }
    }
}

/// Its first sentence, and the bare parameters that it cannot do without.
fn in_brief(spec: &ToolSpec, optional: &[&str]) -> ToolSpec {
    let sentence = spec.description.split_inclusive(". ").next().unwrap_or_default().trim_end();
    let required = spec.parameters["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    // `bash` asks for a description to show the user, and runs without one.
    let required: Vec<_> = required.filter(|name| (spec.name.as_str(), *name) != ("bash", "description")).collect();
    let bare = |name: &&str| {
        let mut property = spec.parameters["properties"].get(name)?.as_object()?.clone();
        property.shift_remove("description");
        Some(((*name).to_owned(), property.into()))
    };
    let properties: Map<_, _> = required.iter().chain(optional).filter_map(bare).collect();
    ToolSpec::new(&spec.name, sentence, json!({"type": "object", "properties": properties, "required": required}))
}

fn size(tool: &Tool) -> u64 {
    let spec = &tool.spec;
    (spec.name.len() + spec.description.len() + spec.parameters.to_string().len() + FRAMING_BYTES) as u64
}

/// All that has been said. It fits a small window, so reading it at each step is cheap.
struct Conversation {
    /// In lower case.
    by_people: String,
    by_others: String,
}

impl Conversation {
    fn of(state: &State, context: &str) -> Self {
        // The step has not claimed its input yet.
        let waiting = state.next_turn.iter().chain(&state.next_step).map(|queued| &queued.message);
        let messages = state.history.iter().map(|node| &node.message).chain(waiting);
        let mut conversation = Self { by_people: String::new(), by_others: context.to_owned() };
        messages.for_each(|message| conversation.add(message));
        conversation
    }

    fn add(&mut self, message: &Message) {
        match message.source.kind.as_str() {
            "user" => self.by_people += &message.text().to_lowercase(),
            _ => self.by_others += &message.text(),
        }
    }

    fn calls_for(&self, group: &Group) -> bool {
        group.asked_by.iter().any(|word| self.by_people.contains(word))
            || group.needed_after.iter().any(|words| self.by_others.contains(words))
    }
}
