//! Finding a tool call in the text of a reply, in the forms that models are trained on.

use std::ops::Range;

use pulldown_cmark::{Event, Parser, Tag};
use serde::Deserialize;
use serde_json::Value;
use troupe_messages::content::ToolCall;
use troupe_messages::ids::CallId;
use troupe_messages::llm::ToolSet;

/// What stands before a call in JSON, and what may stand after it.
const WRAPPERS: [(&str, &str); 8] = [
    ("<tool_call>", "</tool_call>"),
    ("<tool_calls>", "</tool_calls>"),
    ("<function_call>", "</function_call>"),
    ("<function_calls>", "</function_calls>"),
    ("<tool_use>", "</tool_use>"),
    ("<|tool_call|>", "<|/tool_call|>"),
    ("<|python_tag|>", "<|eom_id|>"),
    ("[TOOL_CALLS]", ""),
];

/// Parts of the other forms. Those do not say where a value's whitespace ends, so they are never run.
const SIGNS: [&str; 9] = [
    "<function=",
    "<invoke name=",
    "<arg_key>",
    "｜DSML｜",
    "<｜tool▁call",
    "<|tool_call_begin|>",
    "<|tool_call_start|>",
    " to=functions.",
    "[ARGS]{",
];

#[derive(Debug)]
pub(super) enum Written<'a> {
    /// The reply ends with these, each in a wrapper.
    Calls { before: &'a str, calls: Vec<ToolCall> },
    /// It seems to hold a call, but running that would be a guess.
    Doubtful,
}

/// The call that `text` makes. One that it only shows, in code or a quotation within an answer, is none.
pub(super) fn find<'a>(text: &'a str, tools: &ToolSet) -> Option<Written<'a>> {
    if tools.specs.is_empty() {
        return None;
    }
    let starts = starts(text, tools);
    let shown = if starts.is_empty() { Vec::new() } else { code_and_quotations(text) };
    let is_shown = |start: &&usize| {
        let later = shown.partition_point(|range| range.end <= **start);
        shown.get(later).is_some_and(|range| range.contains(start))
    };
    match starts.iter().filter(|start| !is_shown(start)).min() {
        Some(start) => Some(match wrapped_calls(&text[*start..]) {
            Some(calls) => Written::Calls { before: text[..*start].trim_end(), calls },
            None => Written::Doubtful,
        }),
        None => {
            let only_code = shown.first().is_some_and(|range| text[range.clone()].trim() == text.trim());
            (only_code || ends_with_bare_call(text, tools)).then_some(Written::Doubtful)
        }
    }
}

/// Whether `text` opens as a chat template opens a tool's result.
pub(super) fn is_result(text: &str) -> bool {
    ["<tool_response>", "<tool_result>", "<function_results>", "[TOOL_RESULTS]"].iter().any(|tag| text.starts_with(tag))
}

/// Where a call may start. A wrapper that is followed by words is being talked about.
fn starts(text: &str, tools: &ToolSet) -> Vec<usize> {
    let wrappers = WRAPPERS.iter().flat_map(|(open, _)| text.match_indices(open)).filter(|(at, open)| {
        let after = text[at + open.len()..].trim_start();
        after.is_empty() || after.starts_with(['{', '[', '<', '`']) || starts_with_call_of(after, tools)
    });
    wrappers.chain(SIGNS.iter().flat_map(|sign| text.match_indices(sign))).map(|(at, _)| at).collect()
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

/// Whether the reply ends with a call of an offered tool that has no wrapper: as JSON, or as Python.
fn ends_with_bare_call(text: &str, tools: &ToolSet) -> bool {
    let text = text.trim();
    let text = text.strip_suffix("```").unwrap_or(text).trim_end();
    if !text.ends_with(['}', ']', ')']) {
        return false;
    }
    if starts_with_call_of(text.trim_start_matches('['), tools) && !text.contains("\n\n") {
        return true;
    }
    let is_offered = |call: &Call| tools.specs.iter().any(|tool| tool.name.eq_ignore_ascii_case(&call.name));
    let is_call = |json: &str| {
        let calls = serde_json::from_str(json).ok().and_then(calls_in);
        calls.is_some_and(|calls| calls.iter().all(|call| call.arguments.is_some() && is_offered(call)))
    };
    // JSON that is laid out over lines indents all but its first and last.
    let line_starts = text.rmatch_indices('\n').map(|(at, _)| at + 1).chain([0]);
    line_starts.map(|at| &text[at..]).filter(|rest| rest.starts_with(['{', '['])).take(2).any(is_call)
}

/// As in `read(file_path=…`, `read({…` or `read {…`.
fn starts_with_call_of(text: &str, tools: &ToolSet) -> bool {
    let opens_arguments = |rest: &str| {
        let keyword = rest.strip_prefix('(').map(|it| it.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_'));
        rest.trim_start().starts_with("{\"") || keyword.is_some_and(|after| after.starts_with(['=', '{']))
    };
    tools.specs.iter().filter_map(|tool| text.strip_prefix(&tool.name)).any(opens_arguments)
}

#[cfg(test)]
mod tests {
    use troupe_messages::llm::ToolSpec;

    use super::*;

    const CALL: &str = r#"{"name": "bash", "arguments": {"command": "echo `a` </tool_call>"}}"#;

    fn verdict(text: &str) -> String {
        let tools = ToolSet::new(vec![ToolSpec::new("bash", "", true.into()).into()]);
        match find(&text.replace("CALL", CALL), &tools) {
            None => "answer".to_owned(),
            Some(Written::Doubtful) => "repair".to_owned(),
            Some(Written::Calls { before, calls }) => {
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
            "CALL\nis what I would send.",
            r#"{"name": "Ada", "arguments": {}}"#,
            r#"{"name": "bash"}"#,
            "bash(1) describes that (see its end)",
        ] {
            assert_eq!(verdict(text), "answer", "{text}");
        }
    }
}
