//! Images, the web, terminals, and what needs no real language server; `tests/lsp` has one.

mod images;
mod terminals;
mod web;

use serde_json::{Value, json};
use troupe_lab::{Call, Provider, Reply, World, script};

/// What the model is told of these calls, which it makes in one step.
fn results(provider: &Provider, world: &World, tool: &str, calls: impl IntoIterator<Item = Value>) -> Vec<String> {
    let calls = calls.into_iter().map(|arguments| Call::new(tool, arguments));
    world.headless([script("t", [Reply::calls(calls)])]).success();
    provider.last_request().results().into_iter().map(String::from).collect()
}

#[track_caller]
fn assert_each_has(texts: &[String], parts: &[&str]) {
    let fits = texts.len() == parts.len() && texts.iter().zip(parts).all(|(text, part)| text.contains(part));
    assert!(fits, "{texts:#?} do not hold {parts:#?}");
}

#[test]
fn a_language_server_that_cannot_run_is_explained_and_harms_nothing() {
    let (provider, mut world) = crate::world();
    // As a patch for dsh has it.
    world.patch(
        "- insert:
  - {id: lsp, name: '@deepseek-ai/dsh-lsp'}
  - {id: tool-lsp, name: '@deepseek-ai/dsh-tool-lsp'}
  - id: lsp-stdio
    name: '@deepseek-ai/dsh-lsp-stdio'
    config:
      servers:
        absent: {command: no-such-server, extensionToLanguage: {.a: a}}
        broken: {command: sh, args: [-c, 'echo no licence >&2'], extensionToLanguage: {.b: b}}
",
    );
    for file in ["x.a", "x.B", "x.c"] {
        world.write(file, "é😀\r\n");
    }
    let places = [("x.a", 1, 1), ("x.B", 1, 4), ("x.c", 1, 1), ("x.a", 2, 1), ("x.a", 1, 5)];
    let hover = |(file, line, at)| json!({"operation": "hover", "file_path": file, "line": line, "character": at});
    assert_each_has(
        &results(&provider, &world, "lsp", places.map(hover)),
        &["no `no-such-server` on PATH", "no licence", "no language server", "lines 1 to 1", "characters 1 to 4"],
    );
}
