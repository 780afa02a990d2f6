//! Reads what servers answer, in each of the shapes that the protocol allows.

use std::path::PathBuf;

use lsp_types::{DiagnosticSeverity, GotoDefinitionResponse, Hover, HoverContents, MarkedString, Url};
use serde::Deserialize;
use serde_json::Value;
use troupe_messages::lsp::{Diagnostic, Findings, Location, Position};
use troupe_messages::tools::ToolError;

/// Servers differ in which characters of a URI they escape, so only paths can be compared.
pub(super) fn path(uri: &Url) -> PathBuf {
    uri.to_file_path().ok().filter(|_| uri.scheme() == "file").unwrap_or_else(|| uri.as_str().into())
}

fn from_one(at: lsp_types::Position) -> Position {
    Position::new(at.line.saturating_add(1), at.character.saturating_add(1))
}

pub(super) fn locations(answer: Option<GotoDefinitionResponse>) -> Findings {
    let location = |uri: &Url, range: lsp_types::Range| Location::new(path(uri), from_one(range.start));
    let mut locations = match answer {
        None => Vec::new(),
        Some(GotoDefinitionResponse::Scalar(one)) => vec![location(&one.uri, one.range)],
        Some(GotoDefinitionResponse::Array(all)) => all.iter().map(|one| location(&one.uri, one.range)).collect(),
        Some(GotoDefinitionResponse::Link(links)) => {
            links.iter().map(|link| location(&link.target_uri, link.target_selection_range)).collect()
        }
    };
    locations.sort();
    locations.dedup();
    Findings::Locations(locations)
}

pub(super) fn hover(answer: Option<Hover>) -> Findings {
    let markdown = |part| match part {
        MarkedString::String(text) => text,
        MarkedString::LanguageString(code) => format!("```{}\n{}\n```", code.language, code.value),
    };
    let text = match answer.map(|hover| hover.contents) {
        None => String::new(),
        Some(HoverContents::Scalar(part)) => markdown(part),
        Some(HoverContents::Array(parts)) => parts.into_iter().map(markdown).collect::<Vec<_>>().join("\n\n"),
        Some(HoverContents::Markup(markup)) => markup.value,
    };
    Findings::Text(text.trim().to_owned())
}

/// Only what is shown of each item is read, so that an oddity elsewhere cannot hide a problem.
pub(super) fn diagnostics(items: &Value) -> Result<Findings, ToolError> {
    let problem = |item: &Value| {
        let severity = match DiagnosticSeverity::deserialize(&item["severity"]) {
            Ok(DiagnosticSeverity::WARNING) => "warning",
            Ok(DiagnosticSeverity::INFORMATION) => "information",
            Ok(DiagnosticSeverity::HINT) => "hint",
            _ => "error",
        };
        let start = lsp_types::Position::deserialize(&item["range"]["start"]).ok()?;
        let message = item["message"].as_str().or(item["message"]["value"].as_str())?;
        Some(Diagnostic::new(from_one(start), severity, message.to_owned()))
    };
    let problems: Option<Vec<_>> = items.as_array().and_then(|items| items.iter().map(problem).collect());
    let unreadable =
        || ToolError::new("LSP_FAILED", "the server's diagnostics cannot be read, so the file is unchecked");
    let mut problems = problems.ok_or_else(unreadable)?;
    problems.sort_by_key(|problem| (problem.severity != "error", problem.position));
    Ok(Findings::Diagnostics(problems))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn each_shape_of_an_answer_gives_the_same_findings() {
        let range = json!({"start": {"line": 0, "character": 4}, "end": {"line": 0, "character": 5}});
        let plain = json!({"uri": "file:///caf%C3%A9%20a.py", "range": range});
        let link = json!({"targetUri": "file:///café a.py", "targetRange": range, "targetSelectionRange": range});
        for answer in [json!([plain, plain]), json!([link]), plain] {
            let expected = Findings::Locations(vec![Location::new("/café a.py".into(), Position::new(1, 5))]);
            assert_eq!(locations(from_value(answer).unwrap()), expected);
        }
        assert_eq!(locations(from_value(Value::Null).unwrap()), Findings::Locations(Vec::new()));

        let fenced = "```c\nint x\n```";
        let markup = json!({"kind": "markdown", "value": fenced});
        for contents in [json!(fenced), markup, json!([{"language": "c", "value": "int x"}])] {
            assert_eq!(hover(from_value(json!({"contents": contents})).unwrap()), Findings::Text(fenced.into()));
        }
    }

    #[test]
    fn an_odd_diagnostic_never_makes_a_file_clean() {
        let start = json!({"start": {"line": 0, "character": 4}});
        let odd = json!([{"range": start, "message": {"value": "bad"}, "codeDescription": {"href": ""}}]);
        let expected = Diagnostic::new(Position::new(1, 5), "error", "bad".to_owned());
        assert_eq!(diagnostics(&odd), Ok(Findings::Diagnostics(vec![expected])));
        assert!(diagnostics(&json!([{"message": "nowhere"}])).is_err());
    }
}
