//! The set-up that users bring from other agents, and folder trust.

mod commands;
mod hooks;
mod instructions;
mod kinds;
mod mcp;
mod settings;
mod skills;

use serde_json::json;
use troupe_lab::{Call, Reply, Request, Role, script};

/// Everything that a request has in the user's role.
fn told(request: &Request) -> String {
    request.texts(Role::User).join("\n")
}

fn child(name: &str, replies: impl IntoIterator<Item = Reply>) -> Call {
    Call::new("subagent", json!({"description": name, "prompt": script(name, replies)}))
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}
