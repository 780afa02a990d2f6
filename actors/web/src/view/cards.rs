//! Tool calls as cards, and as proposals for a person to approve.

use std::time::Duration;

use maud::{Markup, html};
use serde_json::Value;
use similar::{ChangeTag, TextDiff};
use troupe_messages::records::ToolResult;
use troupe_text::plain;

use super::Markdown;

/// The most of a result that a card shows. The trajectory has all of it.
const MAX_OUTPUT: usize = 32 << 10;
const MAX_SUBJECT: usize = 300;
/// The arguments that say what a call is about, best first.
const SUBJECTS: [&str; 9] =
    ["command", "file_path", "pattern", "path", "url", "description", "name", "agent_id", "job_id"];

pub(super) struct Card {
    pub(super) name: String,
    /// As the model wrote them, if they are not JSON.
    pub(super) arguments: Value,
    pub(super) asking: bool,
    pub(super) verdict: Option<String>,
    pub(super) result: Option<ToolResult>,
}

impl Card {
    pub(super) fn render(&self, markdown: &Markdown) -> Markup {
        let (output, status) = (self.result.as_ref().map(|result| result.message.text()), self.status());
        let meta = self.result.as_ref().and_then(|result| result.meta.as_ref()).unwrap_or(&Value::Null);
        let (hunks, arguments, failed) = (list(&meta["diffs"]), &self.arguments, status.0 == "error");
        let shows_input = matches!(&*self.name, "todo_write" | "exit_plan_mode");
        // While a person is asked, the queue shows the same.
        let asking = status.0 == "asking";
        let open =
            !asking && (failed || shows_input || !hunks.is_empty() || matches!(&*self.name, "bash" | "workflow"));
        html! {
            details.card open[open] data-tool=(self.name) {
                summary {
                    span.tool { (self.title()) }
                    span.subject { (visible(cut(&self.subject(), MAX_SUBJECT))) }
                    @if let Some(verdict) = &self.verdict { span.verdict { (verdict.replace('-', " ")) } }
                    span.state data-state=(status.0) { (status.1) }
                }
                @if !hunks.is_empty() {
                    @for hunk in hunks { (diff(text(&hunk["oldText"]), text(&hunk["newText"]))) }
                } @else {
                    @match &*self.name {
                        "todo_write" => (todos(list(&arguments["todos"]))),
                        "exit_plan_mode" => (markdown.render(text(&arguments["plan"]))),
                        "workflow" => (markdown.code("js", text(&arguments["script"]))),
                        "read" | "glob" | "grep" => {},
                        _ => (input(&self.name, arguments, "")),
                    }
                    @if let Some(lines) = meta["lines"].as_array() {
                        @let content = lines.iter().flat_map(|line| [text(&line["text"]), "\n"]).collect::<String>();
                        (preformatted("output", &content))
                    } @else if let Some(output) = output.filter(|_| failed || !shows_input) {
                        (preformatted("output", &output))
                    }
                }
                @if let Some(child) = meta["childId"].as_str() {
                    footer { button.quiet type="button" data-action="open" data-id=(child) { "Watch this agent" } }
                }
            }
        }
    }

    fn title(&self) -> &str {
        match &*self.name {
            "exit_plan_mode" => "plan",
            "todo_write" => "todos",
            "ask_user_question" => "question",
            other => other,
        }
    }

    /// A state for the style sheet, and its name for people.
    fn status(&self) -> (&'static str, &'static str) {
        let Some(result) = &self.result else {
            let asking = self.asking || matches!(&*self.name, "exit_plan_mode" | "ask_user_question");
            return if asking { ("asking", "needs you") } else { ("running", "running") };
        };
        // A command that fails is no failure of the tool, and says so only in its last lines.
        let is_exit =
            |line: &str| ["[exit code: ", "[killed by ", "[timed out"].iter().any(|end| line.starts_with(end));
        let exited = self.name == "bash" && result.message.text().lines().rev().take(3).any(is_exit);
        if exited || result.message.is_error == Some(true) { ("error", "failed") } else { ("completed", "done") }
    }

    fn subject(&self) -> String {
        let arguments = &self.arguments;
        let first = if self.name == "bash" { &arguments["description"] } else { &arguments["meta"]["name"] };
        let mut subjects = std::iter::once(first).chain(SUBJECTS.iter().map(|key| &arguments[key]));
        subjects.find_map(Value::as_str).and_then(|subject| subject.lines().next()).unwrap_or_default().to_owned()
    }
}

/// What a call would do, exactly: nothing is cut, and no argument is left out.
pub(crate) fn proposal(name: &str, arguments: &Value, reason: &str) -> Markup {
    html! { p.reason { (visible(reason)) } .proposal { (input(name, arguments, reason)) } }
}

/// A call's arguments, less a request for a wider sandbox that `reason` has quoted.
fn input(name: &str, arguments: &Value, reason: &str) -> Markup {
    let Some(fields) = arguments.as_object() else { return preformatted("output", text(arguments)) };
    let has = |keys: &[&str]| keys.iter().all(|key| arguments[key].is_string());
    let change = |old: &str, new: &str| diff(text(&arguments[old]), text(&arguments[new]));
    let (shown, main): (&[&str], _) = match name {
        "bash" if has(&["command"]) => {
            (&["command", "description"], html! { pre.command tabindex="0" { (visible(text(&arguments["command"]))) } })
        }
        "write" if has(&["content"]) => (&["content"], diff("", text(&arguments["content"]))),
        _ if has(&["old_string", "new_string"]) => (&["old_string", "new_string"], change("old_string", "new_string")),
        _ if has(&["old_str", "new_str"]) => (&["old_str", "new_str"], change("old_str", "new_str")),
        _ => (&[], html! {}),
    };
    let is_quoted = |key: &str, value: &Value| {
        matches!(key, "sandbox_permissions" | "justification")
            && value.as_str().is_some_and(|value| reason.contains(value))
    };
    let rest: Vec<_> =
        fields.iter().filter(|(key, value)| !shown.contains(&key.as_str()) && !is_quoted(key, value)).collect();
    html! {
        (main)
        @if !rest.is_empty() {
            dl.arguments {
                @for (key, value) in rest {
                    dt { (visible(&key.replace('_', " "))) }
                    dd { (visible(&value.as_str().map_or_else(|| format!("{value:#}"), String::from))) }
                }
            }
        }
    }
}

fn diff(old: &str, new: &str) -> Markup {
    let (old, new): (Vec<_>, Vec<_>) = (old.lines().collect(), new.lines().collect());
    let diff = TextDiff::configure().timeout(Duration::from_millis(500)).diff_slices(&old, &new);
    html! {
        pre.diff tabindex="0" {
            @for change in diff.iter_all_changes() {
                @let line = visible(change.value()) + "\n";
                @match change.tag() {
                    ChangeTag::Delete => { del { (line) } },
                    ChangeTag::Insert => { ins { (line) } },
                    ChangeTag::Equal => { span { (line) } },
                }
            }
        }
    }
}

fn todos(items: &[Value]) -> Markup {
    html! {
        ul.todos {
            @for item in items {
                @let status = text(&item["status"]);
                li data-status=(status) { span.unseen { (status.replace('_', " ")) ": " } (text(&item["content"])) }
            }
        }
    }
}

pub(super) fn preformatted(class: &str, content: &str) -> Markup {
    let shown = cut(content, MAX_OUTPUT);
    html! {
        pre class=(class) tabindex="0" {
            (plain(shown.trim_end()))
            @if shown.len() < content.len() { "\n… " (content.len() - shown.len()) " more bytes are in the trajectory" }
        }
    }
}

/// Spells out the characters that would hide or reorder text, so that what is read is what runs.
fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let invisible = matches!(character, '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}');
        let reorders = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}');
        if invisible || reorders || (character.is_control() && !matches!(character, '\n' | '\t')) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_proposal_hides_nothing() {
        let command = format!("echo {}\u{202e}\r; rm -rf <b>", "a".repeat(2 * MAX_OUTPUT));
        let html = proposal("bash", &json!({"command": command, "workdir": "/etc"}), "").into_string();
        assert!(html.contains(r"a\u{202e}\r; rm -rf &lt;b&gt;</pre>"));
        assert!(html.contains("<dt>workdir</dt><dd>/etc</dd>"));
    }

    #[test]
    fn an_edit_is_proposed_as_a_diff() {
        let html =
            proposal("edit", &json!({"file_path": "a", "old_string": "x\ny", "new_string": "x\nz"}), "").into_string();
        assert!(html.contains("<span>x\n</span><del>y\n</del><ins>z\n</ins>"), "{html}");
    }
}
