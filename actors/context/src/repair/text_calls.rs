//! Finding a tool call in the text of a reply, in the forms that models are trained on.

use std::ops::Range;

use pulldown_cmark::{Event, Parser, Tag};
use serde::Deserialize;
use serde_json::Value;
use troupe_messages::content::ToolCall;
use troupe_messages::ids::CallId;
use troupe_messages::llm::ToolSet;

/// What stands before a call in JSON, and what may stand after it.
const WRAPPERS: [(&str, &str); 9] = [
    ("<tool_call>", "</tool_call>"),
    ("<tool_calls>", "</tool_calls>"),
    ("<function_call>", "</function_call>"),
    ("<function_calls>", "</function_calls>"),
    ("<tool_use>", "</tool_use>"),
    ("<|tool_call|>", "<|/tool_call|>"),
    ("<|python_tag|>", "<|eom_id|>"),
    ("[TOOL_CALLS]", ""),
    ("[TOOL_REQUEST]", "[END_TOOL_REQUEST]"),
];

/// The other forms do not say where a value's whitespace ends, so they are never run. Each is known by
/// its first part at the start of a line, or by that and a second part later on.
const OTHER_FORMS: [(&str, &str); 9] = [
    ("<function=", "</function>"),
    ("<invoke name=", "</invoke>"),
    ("<arg_key>", "</arg_key>"),
    ("<｜DSML｜", "</｜DSML｜"),
    ("<｜tool▁call", "▁end｜>"),
    ("<|tool_call_begin|>", "<|tool_call_end|>"),
    ("<|tool_call_start|>", "<|tool_call_end|>"),
    ("to=functions.", "{\""),
    ("[ARGS]{", "}"),
];
/// The keys with which a call in JSON starts.
const FIRST_KEYS: [&str; 5] = ["\"name\"", "\"tool\"", "\"type\"", "\"function\"", "\"id\""];
/// Each try may read the rest of the reply.
const MOST_TRIES: usize = 64;

#[derive(Debug)]
pub(super) enum TextCall<'a> {
    /// The reply ends with these, each in a wrapper.
    Calls { before: &'a str, calls: Vec<ToolCall> },
    /// It seems to hold a call, but running that would be a guess.
    Ambiguous,
}

/// The call that `text` makes. One that it only shows, in code or a quotation within an answer, is none.
pub(super) fn find<'a>(text: &'a str, tools: &ToolSet) -> Option<TextCall<'a>> {
    if tools.specs.is_empty() {
        return None;
    }
    let starts = starts(text, tools);
    if starts.is_empty() {
        return None;
    }
    let shown = code_and_quotations(text);
    let around = |start: usize| {
        let later = shown.partition_point(|range| range.end <= start);
        shown.get(later).filter(|range| range.contains(&start))
    };
    if let Some(start) = starts.iter().copied().filter(|start| around(*start).is_none()).min() {
        return Some(match wrapped_calls(&text[start..]) {
            Some(calls) => TextCall::Calls { before: text[..start].trim_end(), calls },
            None => TextCall::Ambiguous,
        });
    }
    // Some models fence their calls. A wrapper in a fence after some words is more likely an example.
    let block = around(starts.into_iter().max()?)?;
    let (before, rest) = text.split_at(block.start);
    let (code, after) = rest.split_at(block.len());
    let is_example = !before.trim().is_empty() && (has_wrapper(code) || !code.starts_with("```"));
    (after.trim().is_empty() && !is_example).then_some(TextCall::Ambiguous)
}

pub(super) fn has_wrapper(text: &str) -> bool {
    WRAPPERS.iter().any(|(open, _)| text.contains(open))
}

/// Whether `text` opens as a chat template opens a tool's result.
pub(super) fn is_result(text: &str) -> bool {
    ["<tool_response>", "<tool_result>", "<function_results>", "[TOOL_RESULTS]"].iter().any(|tag| text.starts_with(tag))
}

/// Where a call may start.
fn starts(text: &str, tools: &ToolSet) -> Vec<usize> {
    // A wrapper that is followed by words is being talked about.
    let wrappers = WRAPPERS.iter().flat_map(|(open, _)| text.match_indices(open)).filter(|(at, open)| {
        let after = text[at + open.len()..].trim_start();
        after.is_empty() || after.starts_with(['{', '[', '<', '`']) || starts_with_call(after, tools)
    });
    let signs = OTHER_FORMS.iter().flat_map(|(first, second)| {
        let last_second = text.contains(first).then(|| text.rfind(second)).flatten();
        let opens_line = |at: usize| at == 0 || text[..at].ends_with('\n');
        text.match_indices(first).filter(move |(at, _)| opens_line(*at) || last_second > Some(*at))
    });
    let line_starts = std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1));
    let bare_lines = line_starts.filter(|at| starts_with_call(&text[*at..], tools));
    wrappers.chain(signs).map(|(at, _)| at).chain(bare_lines).chain(bare_json(text, tools)).collect()
}

/// Where JSON that calls one of `tools` starts.
fn bare_json(text: &str, tools: &ToolSet) -> impl Iterator<Item = usize> {
    let objects = text.match_indices('{').map(|(at, _)| at);
    let likely = objects.filter(|at| FIRST_KEYS.iter().any(|key| text[at + 1..].trim_start().starts_with(key)));
    likely.take(MOST_TRIES).filter(|at| {
        let call = serde_json::Deserializer::from_str(&text[*at..]).into_iter::<Call>().next().and_then(Result::ok);
        call.is_some_and(|call| call.arguments.is_some() && means_a_tool(&call.name, tools))
    })
}

/// Other harnesses' names are made of the same words, as `read_file` and `run_shell_command` are.
fn means_a_tool(name: &str, tools: &ToolSet) -> bool {
    let is_offered = |name: &str| tools.specs.iter().any(|tool| tool.name.eq_ignore_ascii_case(name));
    let means_bash = |word: &str| matches!(word, "shell" | "command") && is_offered("bash");
    is_offered(name) || name.split(['_', '.']).any(|word| is_offered(word) || means_bash(word))
}

/// The outermost of each, in order.
fn code_and_quotations(text: &str) -> Vec<Range<usize>> {
    let mut ranges: Vec<Range<usize>> = Vec::new();
    for (event, range) in Parser::new(text).into_offset_iter() {
        let is_outermost = ranges.last().is_none_or(|last| last.end <= range.start);
        if is_outermost && matches!(event, Event::Code(_) | Event::Start(Tag::CodeBlock(_) | Tag::BlockQuote(_))) {
            ranges.push(range);
        }
    }
    ranges
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Call {
    #[serde(alias = "tool")]
    name: String,
    #[serde(alias = "parameters", alias = "args", alias = "input")]
    arguments: Option<Value>,
    #[serde(rename = "id")]
    _id: Option<Value>,
    #[serde(rename = "type")]
    _type: Option<Value>,
}

/// One call, or a list of them.
fn calls_in(json: Value) -> Option<Vec<Call>> {
    let items = match json {
        Value::Array(items) => items,
        one => vec![one],
    };
    let calls: Option<Vec<_>> = items.into_iter().map(|it| Call::deserialize(it.as_object()?).ok()).collect();
    calls.filter(|calls| !calls.is_empty())
}

/// The calls, if `text` is nothing but calls in wrappers.
fn wrapped_calls(mut text: &str) -> Option<Vec<ToolCall>> {
    let mut calls = Vec::new();
    while !text.is_empty() {
        let (inside, close) = WRAPPERS.iter().find_map(|(open, close)| Some((text.strip_prefix(open)?, close)))?;
        let mut values = serde_json::Deserializer::from_str(inside).into_iter();
        calls.extend(calls_in(values.next()?.ok()?)?);
        let after = inside[values.byte_offset()..].trim_start();
        text = after.strip_prefix(close).unwrap_or(after).trim_start();
    }
    let arguments = |call: &Call| call.arguments.as_ref().map_or("{}".to_owned(), Value::to_string);
    Some(calls.iter().map(|call| ToolCall::new(CallId::random(), &call.name, arguments(call))).collect())
}

/// Whether `text` starts as `read(file_path=…`, `read {"…` or `<read><file_path>` does.
fn starts_with_call(text: &str, tools: &ToolSet) -> bool {
    let text = ["[", "<", "print(", "default_api."].iter().fold(text, |text, it| text.strip_prefix(it).unwrap_or(text));
    tools.specs.iter().any(|tool| {
        let Some(rest) = text.strip_prefix(&tool.name) else { return false };
        let names_a_parameter = |rest: &str, then: char| {
            let name = rest.trim_start_matches(|it: char| it.is_alphanumeric() || it == '_');
            name.starts_with(then) && tool.parameters["properties"].get(&rest[..rest.len() - name.len()]).is_some()
        };
        let inner_tag = rest.strip_prefix('>').and_then(|rest| rest.trim_start().strip_prefix('<'));
        rest.trim_start_matches([' ', '(']).starts_with("{\"")
            || rest.strip_prefix('(').is_some_and(|rest| names_a_parameter(rest, '='))
            || inner_tag.is_some_and(|rest| names_a_parameter(rest, '>'))
    })
}

#[cfg(test)]
mod tests {
    use troupe_messages::llm::ToolSpec;

    use super::*;

    const CALL: &str = r#"{"name": "bash", "arguments": {"command": "echo `a` </tool_call>"}}"#;

    fn verdict(text: &str) -> String {
        let tools =
            ToolSet::new(vec![ToolSpec::new("bash", "", serde_json::json!({"properties": {"command": {}}})).into()]);
        match find(&text.replace("CALL", CALL), &tools) {
            None => "answer".to_owned(),
            Some(TextCall::Ambiguous) => "repair".to_owned(),
            Some(TextCall::Calls { before, calls }) => {
                assert!(calls.iter().all(|call| call.arguments == r#"{"command":"echo `a` </tool_call>"}"#));
                format!("{before}|{} to run", calls.len())
            }
        }
    }

    #[test]
    fn wrapped_json_at_the_end_of_a_reply_is_run() {
        assert_eq!(verdict("<tool_call>\nCALL\n</tool_call>\n"), "|1 to run");
        assert_eq!(verdict("Let me `look`.<tool_call>[CALL, CALL]"), "Let me `look`.|2 to run");
        assert_eq!(verdict("<tool_call>CALL</tool_call> <|python_tag|>CALL"), "|2 to run");
    }

    #[test]
    fn a_call_that_would_take_a_guess_goes_back() {
        for text in [
            "<tool_call>CALL</tool_call>\nIt printed a.",
            r#"<tool_call>{"name": "bash", "arguments": {"command": "ls"}</tool_call>"#,
            r#"<tool_call>{"name": "bash", "command": "ls"}</tool_call>"#,
            "<tool_call>[]</tool_call>",
            "I will look.\n<tool_call>",
            "<function=bash>\n<parameter=command>\nls\n</parameter>\n</function>",
            "<function_calls>\n<invoke name=\"bash\">",
            "<tool_call>bash<arg_key>command</arg_key>",
            "CALL",
            "I will run:\n```json\n[\n  CALL\n]\n```",
            "```\n<tool_call>CALL</tool_call>\n```",
            r#"[bash(command="ls")]"#,
            "I will run it.\nbash(command=\"ls\")",
            "```tool_code\nprint(default_api.bash(command=\"ls\"))\n```",
            "<bash>\n<command>ls</command>\n</bash>",
            "<tools>\nCALL\n</tools>",
            "I will run it. CALL\n\nThat prints a.",
            r#"{"type": "function", "function": CALL}"#,
            r#"{"tool": "run_shell_command", "arguments": {}}"#,
        ] {
            assert_eq!(verdict(text), "repair", "{text}");
        }
    }

    #[test]
    fn a_call_that_is_only_shown_or_talked_about_is_an_answer() {
        for text in [
            "The form is:\n```\n<tool_call>CALL</tool_call>\n```",
            "It writes `<function=bash>` first.",
            "The log says:\n\n> <tool_call>CALL</tool_call>",
            "Qwen puts calls in <tool_call> tags.",
            "```json\nCALL\n```\nis what I would send.",
            "It now takes Qwen's <function=name> form, and lines with to=functions.bash in them.",
            r#"{"name": "Ada", "arguments": {}}"#,
            r#"{"name": "bash"}"#,
            "bash(1) describes that (see its end)",
        ] {
            assert_eq!(verdict(text), "answer", "{text}");
        }
    }
}
