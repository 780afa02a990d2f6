//! Imports in instruction files, the `.claude` folders, and rules.

use std::os::unix::fs::symlink;

use serde_json::json;
use troupe_lab::{Reply, Request, Role, script};

use super::{assert_has, told};

/// What stands between the tags of each instruction message.
fn instructions(request: &Request) -> Vec<&str> {
    let bodies = request.texts(Role::User).into_iter().filter_map(|text| text.split_once("<instructions>\n"));
    bodies.filter_map(|(_, rest)| Some(rest.split_once("\n</instructions>")?.0)).collect()
}

fn read(path: &str) -> Reply {
    Reply::call("read", json!({"file_path": path}))
}

#[test]
fn imports_start_at_their_file_and_each_comes_once() {
    let (provider, world) = crate::world();
    let top = "See @docs/a.md. Ask me@b.md about @scope/package, @docs and `@b.md`.";
    world.write("AGENTS.md", top);
    world.write("CLAUDE.md", "\u{feff}@AGENTS.md\r\n");
    world.write("docs/a.md", "A: @deep/c.md");
    world.write("docs/deep/c.md", "C: @../a.md @../../AGENTS.md");
    world.write("docs/AGENTS.md", "for work in docs only");
    world.write("b.md", "never imported");
    symlink("AGENTS.md", world.path("CLAUDE.local.md")).unwrap();

    let output = world.headless(["hello"]).success();
    assert_eq!(instructions(&provider.last_request()), [top, "A: @deep/c.md", "C: @../a.md @../../AGENTS.md"]);
    assert_eq!(output.stderr, "");

    world.write("docs/a.md", "A, alone");
    world.headless(["--session-id", world.root_log().id(), "again"]).success();
    assert_eq!(instructions(&provider.last_request())[3..], ["A, alone"]);
    assert_has(&told(&provider.last_request()), "docs/deep/c.md no longer apply");
}

#[test]
fn a_code_block_imports_nothing_whatever_its_line_endings() {
    let (provider, world) = crate::world();
    world.write("sample.md", "only a sample");
    for ending in ["\n", "\r\n", "\r"] {
        world.write("AGENTS.md", ["Like so:", "```", "@sample.md", "```"].join(ending));
        world.headless(["hello"]).success();
        assert_eq!(instructions(&provider.last_request()), ["Like so:\n```\n@sample.md\n```"]);
    }
}

#[test]
fn imports_end_after_five_hops_and_never_crowd_out_their_file() {
    let (provider, mut world) = crate::world();
    world.write("AGENTS.md", "0 @1.md");
    (1..9).for_each(|n| _ = world.write(format!("{n}.md"), format!("{n} @{}.md", n + 1)));
    world.headless(["hello"]).success();
    assert_eq!(instructions(&provider.last_request()).last(), Some(&"5 @6.md"));

    world.patch("- {id: agent-instructions, config: {maxBytes: 10}}");
    world.write("1.md", "x".repeat(100));
    world.headless(["hello"]).success();
    assert_eq!(instructions(&provider.last_request()), ["0 @1.md", "xxx"]);
}

#[test]
fn a_project_reaches_outside_itself_only_once_trusted_and_never_into_hidden_files() {
    let (provider, world) = crate::world();
    let outside = |name: &str| world.write(world.root().join(name), format!("outside {name}"));
    let (hidden, absolute) = (world.write(world.home().join("key"), "hush"), outside("absolute"));
    ["tilde", "parent", "shared/rule.md"].into_iter().for_each(|name| _ = outside(name));
    world.write(
        "AGENTS.md",
        format!("Use @~/tilde @../parent @{} @linked @{} @key", absolute.display(), hidden.display()),
    );
    world.write(".claude/rules/.keep", "");
    symlink(outside("linked"), world.path("linked")).unwrap();
    symlink(outside("whole"), world.path("CLAUDE.md")).unwrap();
    symlink(world.root().join("shared"), world.path(".claude/rules/shared")).unwrap();
    symlink(&hidden, world.path("key")).unwrap();
    world.write(world.root().join(".claude/CLAUDE.md"), format!("Mine @{}", hidden.display()));

    let output = world.headless(["hello"]).success();
    assert_eq!(instructions(&provider.last_request()).len(), 2, "{}", told(&provider.last_request()));
    assert_has(&output.stderr, "tilde: it leads out of the project, and the folder is not trusted");

    world.run(["trust"]).success();
    let output = world.headless(["hello"]).success();
    let expected =
        ["tilde", "parent", "absolute", "linked", "whole", "shared/rule.md"].map(|name| format!("outside {name}"));
    assert_eq!(instructions(&provider.last_request())[2..], expected);
    assert!(!told(&provider.last_request()).contains("hush"));
    assert_has(&output.stderr, "hidden from agents");
}

#[test]
fn the_users_claude_folder_comes_before_the_projects() {
    let (provider, mut world) = crate::world();
    world.write(world.root().join(".claude/CLAUDE.md"), "mine @~/notes.md");
    world.write(world.root().join("notes.md"), "my notes");
    world.write(world.root().join(".claude/rules/a.md"), "my rule");
    world.write("CLAUDE.md", "project");
    world.write(".claude/CLAUDE.md", "in the folder");
    world.write(".claude/rules/back/end/db.MD", "---\r\ndescription: not: YAML\r\n---\r\nnested rule");
    world.write(".claude/rules/notes.txt", "no rule");
    world.write(".gitignore", ".claude\n");
    world.write("CLAUDE.local.md", "local");
    symlink(".", world.path(".claude/rules/loop")).unwrap();
    world.git_init();

    let output = world.headless(["hello"]).success();
    let expected = ["mine @~/notes.md", "my notes", "my rule", "project", "in the folder", "nested rule", "local"];
    assert_eq!((instructions(&provider.last_request()), &*output.stderr), (expected.into(), ""));

    world.patch("- {id: agent-instructions, config: {includeClaudeFolders: false}}");
    world.headless(["hello"]).success();
    assert_eq!(instructions(&provider.last_request()), ["project", "local"]);
}

#[test]
fn a_rule_with_paths_comes_once_a_matching_file_is_touched_and_stays() {
    let (provider, world) = crate::world();
    world.write(".claude/rules/types.md", "---\npaths: **/*.{ts,tsx}\n---\nno any");
    world.write(".claude/rules/sql.md", "---\npaths:\n  - \"db/**\"\n---\nno select star");
    world.write(world.root().join(".claude/rules/top.md"), "---\npaths: ['*.txt']\n---\nplain words");
    ["notes.md", "src/a.tsx", "a.txt"].into_iter().for_each(|file| _ = world.write(file, "x"));

    world.headless([script("t", [read("notes.md"), read("src/a.tsx"), read("a.txt")])]).success();

    assert_eq!(instructions(&provider.request("t", 1)), [""; 0]);
    assert_eq!(instructions(&provider.request("t", 2)), ["no any"]);
    world.headless(["--session-id", world.root_log().id(), "again"]).success();
    assert_eq!(instructions(&provider.last_request()), ["no any", "plain words"]);
    assert!(!told(&provider.last_request()).contains("no longer apply"));
}
