//! Reads what servers answer, in each of the shapes that the protocol allows.

use std::path::PathBuf;

use lsp_types::{DiagnosticSeverity, GotoDefinitionResponse, Hover, HoverContents, MarkedString, Range, Url};
use troupe_messages::lsp::{Diagnostic, Findings, Location, Position};

/// Servers differ in which characters of a URI they escape, so only paths can be compared.
pub(super) fn path(uri: &Url) -> PathBuf {
    uri.to_file_path().ok().filter(|_| uri.scheme() == "file").unwrap_or_else(|| uri.as_str().into())
}

fn start(range: Range) -> Position {
    Position::new(range.start.line.saturating_add(1), range.start.character.saturating_add(1))
}

pub(super) fn locations(answer: Option<GotoDefinitionResponse>) -> Findings {
    let location = |uri: &Url, range| Location::new(path(uri), start(range));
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

pub(super) fn diagnostics(items: Vec<lsp_types::Diagnostic>) -> Findings {
    let problem = |item: lsp_types::Diagnostic| {
        let severity = match item.severity {
            Some(DiagnosticSeverity::WARNING) => "warning",
            Some(DiagnosticSeverity::INFORMATION) => "information",
            Some(DiagnosticSeverity::HINT) => "hint",
            _ => "error",
        };
        Diagnostic::new(start(item.range), severity, item.message)
    };
    let mut problems: Vec<_> = items.into_iter().map(problem).collect();
    problems.sort_by_key(|problem| (problem.severity != "error", problem.position));
    Findings::Diagnostics(problems)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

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
}
