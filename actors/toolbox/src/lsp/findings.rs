//! Reads what servers answer, in each of the shapes that the protocol allows.

use serde_json::Value;
use troupe_messages::lsp::{Diagnostic, Findings, Location, Position, Query};
use url::Url;

pub(super) fn read(query: Query, answer: &Value) -> Findings {
    match query {
        Query::Hover(_) => {
            let parts: Vec<_> = each(&answer["contents"]).filter_map(markup).collect();
            Findings::Text(parts.join("\n\n").trim().to_owned())
        }
        Query::Diagnostics => {
            let mut problems: Vec<_> = each(&answer["items"]).filter_map(diagnostic).collect();
            problems.sort_by_key(|problem| (problem.severity != "error", problem.position));
            Findings::Diagnostics(problems)
        }
        _ => {
            let mut locations: Vec<_> = each(answer).filter_map(location).collect();
            locations.sort();
            locations.dedup();
            Findings::Locations(locations)
        }
    }
}

/// The items of a list, or a lone value.
fn each(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter()
}

fn start(range: &Value) -> Option<Position> {
    let from_one = |key| u32::try_from(range["start"][key].as_u64()?).ok()?.checked_add(1);
    Some(Position::new(from_one("line")?, from_one("character")?))
}

/// Servers differ in which characters of a URI they escape, so only paths can be compared.
pub(super) fn path(uri: &Value) -> Option<std::path::PathBuf> {
    let uri = uri.as_str()?;
    let file = Url::parse(uri).ok().filter(|url| url.scheme() == "file").and_then(|url| url.to_file_path().ok());
    Some(file.unwrap_or_else(|| uri.into()))
}

fn location(item: &Value) -> Option<Location> {
    let (uri, range) = if item["uri"].is_null() { ("targetUri", "targetSelectionRange") } else { ("uri", "range") };
    Some(Location::new(path(&item[uri])?, start(&item[range])?))
}

fn markup(part: &Value) -> Option<String> {
    let text = part.as_str().or(part["value"].as_str())?;
    Some(part["language"].as_str().map_or_else(|| text.to_owned(), |language| format!("```{language}\n{text}\n```")))
}

fn diagnostic(item: &Value) -> Option<Diagnostic> {
    let severity = match item["severity"].as_u64() {
        Some(2) => "warning",
        Some(3) => "information",
        Some(4) => "hint",
        _ => "error",
    };
    Some(Diagnostic::new(start(&item["range"])?, severity, markup(&item["message"])?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_shape_of_an_answer_gives_the_same_findings() {
        let (at, range) = (Position::new(1, 5), json!({"start": {"line": 0, "character": 4}}));
        let plain = json!({"uri": "file:///caf%C3%A9%20a.py", "range": range});
        let link = json!({"targetUri": "file:///café a.py", "targetSelectionRange": range});
        for answer in [json!([plain, link]), json!([link]), plain] {
            let expected = Findings::Locations(vec![Location::new("/café a.py".into(), at)]);
            assert_eq!(read(Query::Definition(at), &answer), expected);
        }
        assert_eq!(read(Query::Definition(at), &Value::Null), Findings::Locations(Vec::new()));

        let fenced = "```c\nint x\n```";
        for contents in [json!(fenced), json!({"value": fenced}), json!([{"language": "c", "value": "int x"}])] {
            assert_eq!(read(Query::Hover(at), &json!({"contents": contents})), Findings::Text(fenced.into()));
        }
    }
}
