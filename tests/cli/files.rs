//! The file tools, spilled output and instruction files.

use std::os::unix::fs::symlink;

use serde_json::{Value, json};
use troupe_lab::{Call, Log, Provider, Reply, Role, script};

fn read(path: &str) -> Call {
    Call::new("read", json!({"file_path": path}))
}

fn write(path: &str, content: &str) -> Call {
    Call::new("write", json!({"file_path": path, "content": content}))
}

fn edit(path: &str, old: &str, new: &str) -> Call {
    Call::new("edit", json!({"file_path": path, "old_string": old, "new_string": new}))
}

/// One step for each call.
fn steps(calls: impl IntoIterator<Item = Call>) -> String {
    script("files", calls.into_iter().map(|call| Reply::calls([call])))
}

/// The code of each result, or `ok`.
fn codes(log: &Log) -> Vec<&str> {
    log.data("tool/result").iter().map(|result| result["error"]["code"].as_str().unwrap_or("ok")).collect()
}

fn metas(log: &Log) -> Vec<Value> {
    log.data("tool/result").iter().map(|result| result["meta"].clone()).collect()
}

#[test]
fn results_and_their_meta_have_dshs_layout() {
    let (provider, world) = crate::world();
    let path = world.write("notes.md", "one\ntwo\nthree\n").display().to_string();
    let made = world.path("a/new.txt").display().to_string();

    let calls = [
        read("notes.md"),
        Call::new("read", json!({"file_path": "notes.md", "offset": 2, "limit": 1})),
        edit("notes.md", "two", "2"),
        write("a/new.txt", "three"),
        Call::new("glob", json!({"pattern": "*.txt"})),
        Call::new("grep", json!({"pattern": "thr+ee"})),
        read("missing"),
    ];
    world.headless([steps(calls)]).success();

    let envelope =
        |path: &str, body: &str| format!("<path>{path}</path>\n<type>file</type>\n<content>\n{body}\n</content>");
    assert_eq!(
        provider.last_request().results(),
        [
            envelope(&path, "1: one\n2: two\n3: three\n\n(End of file - total 3 lines)"),
            envelope(&path, "2: two\n\n(Showing lines 2-2 of 3. Use offset=3 to continue.)"),
            format!("The file {path} has been updated successfully."),
            envelope(&made, "Created file"),
            "a/new.txt".to_owned(),
            "Found 2 matches\n\na/new.txt\nLine 1: three\n\nnotes.md\nLine 3: three".to_owned(),
            format!("Error: cannot read \"{}\": not found", world.path("missing").display()),
        ]
    );
    let hit = |path, line| json!({"path": path, "matches": [{"lineNumber": line, "line": "three"}]});
    assert_eq!(
        metas(&world.root_log())[1..6],
        [
            json!({"path": path, "offset": 2, "lines": [{"number": 2, "text": "two"}], "totalLines": 3, "lang": "md"}),
            json!({"path": path, "diffs": [{"path": path, "oldText": "one\ntwo\nthree", "newText": "one\n2\nthree"}]}),
            json!({"path": made, "diffs": [], "operation": "create"}),
            json!({"shape": "paths", "paths": ["a/new.txt"], "truncated": false, "total": 1}),
            json!({"shape": "matches", "files": [hit("a/new.txt", 1), hit("notes.md", 3)], "truncated": false, "total": 2}),
        ]
    );
}

#[test]
fn a_file_is_changed_only_as_it_was_last_seen() {
    let (_provider, world) = crate::world();
    world.write("f", "a a b");
    let all = Call::new("edit", json!({"file_path": "f", "old_string": "a", "new_string": "c", "replace_all": true}));

    let (calls, expected): (Vec<_>, Vec<_>) = [
        (edit("f", "b", "x"), "FS_NOT_OBSERVED"),
        (write("f", "x"), "FS_NOT_OBSERVED"),
        (read("f"), "ok"),
        (edit("f", "z", "x"), "FS_EDIT_NOT_FOUND"),
        (edit("f", "a", "x"), "FS_AMBIGUOUS_EDIT"),
        (Call::bash("printf ' d' >> f"), "ok"),
        (edit("f", "b", "x"), "FS_STALE_VERSION"),
        (read("./f"), "ok"),
        (all, "ok"),
        (edit("f", "b", "e"), "ok"),
        (Call::new("read", json!({"file_path": "f", "offset": 2})), "FS_NOT_FOUND"),
    ]
    .into_iter()
    .unzip();
    world.headless([steps(calls)]).success();

    assert_eq!((codes(&world.root_log()), &*world.read("f")), (expected, "c c e d"));
}

#[test]
fn what_was_read_is_remembered_by_the_next_process() {
    let (_provider, world) = crate::world();
    world.write("f", "old");
    world.headless([steps([read("f")])]).success();

    world.headless(["--session-id", world.root_log().id(), &steps([edit("f", "old", "new")])]).success();

    assert_eq!(world.read("f"), "new");
}

#[test]
fn of_two_agents_that_read_one_file_the_second_to_write_must_reread() {
    let (provider, world) = crate::world();
    world.write("f", "one two");
    let sdk = world.sdk();
    let late = Reply::calls([edit("f", "two", "2")]);
    sdk.prompt(
        "slow",
        &script("slow", [Reply::calls([read("f")]), late.clone().held("gate"), Reply::calls([read("f")]), late]),
    );
    provider.wait_held(1);
    sdk.prompt("quick", &steps([read("f"), edit("f", "one", "1")]));
    sdk.wait_turns("quick", 1);

    provider.open("gate");
    sdk.wait_turns("slow", 1);
    sdk.shutdown();

    assert_eq!((codes(&world.log("slow")), &*world.read("f")), (vec!["ok", "FS_STALE_VERSION", "ok", "ok"], "1 2"));
}

#[test]
fn an_edit_of_a_large_file_keeps_it_out_of_the_log() {
    let (_provider, world) = crate::world();
    let filler = format!("{}\n", "x".repeat(99)).repeat(60_000);
    world.write("big", format!("{filler}old\n{filler}"));

    world
        .headless([steps([Call::new("read", json!({"file_path": "big", "limit": 1})), edit("big", "old", "new")])])
        .success();

    assert!(world.read("big") == format!("{filler}new\n{filler}"));
    let logged: usize = world.root_log().events.iter().map(|event| event.to_string().len()).sum();
    assert!(logged < 100_000, "{logged} bytes were logged");
}

#[test]
fn file_tools_stay_within_the_sandbox() {
    let (provider, mut world) = crate::world();
    world.git_init();
    let secret = world.write(world.home().join("secret"), "hush").display().to_string();
    let outside = world.root().join("outside").display().to_string();
    let escalated = json!({"file_path": outside, "content": "x", "sandbox_permissions": "danger-full-access", "justification": "why"});
    let search = Call::new("grep", json!({"pattern": "hus[h]", "path": world.root()}));

    let calls = [
        read(&secret),
        write(&outside, "x"),
        write(".git/hooks/pre-commit", "x"),
        search,
        Call::new("write", escalated),
    ];
    world.headless([steps(calls)]).success();

    let log = world.root_log();
    assert_eq!(codes(&log)[..3], ["FS_SANDBOX_DENIED"; 3]);
    assert_eq!(provider.last_request().results()[3], "No matches found");
    assert_eq!(log.data("approval/decided")[0]["outcome"], "unavailable");

    world.set_env("TROUPE_PERMISSION_MODE", "read-only").headless([steps([write("inside", "x")])]).success();
    assert!(provider.last_request().results()[0].contains("[sandbox: file access denied under read-only mode]"));
    assert!(!world.path("inside").exists() && !world.path(outside).exists());
}

#[test]
fn the_editor_tool_views_creates_replaces_and_inserts() {
    let (provider, mut world) = crate::world();
    world.patch("- {id: tool-str-replace-editor, disabled: false}");
    let editor = |arguments| Call::new("str_replace_editor", arguments);
    let create = editor(json!({"command": "create", "path": "src/f", "file_text": "a\n\tb\n"}));

    let calls = [
        create.clone(),
        editor(json!({"command": "str_replace", "path": "src/f", "old_str": "a", "new_str": "A"})),
        editor(json!({"command": "insert", "path": "src/f", "insert_line": 2, "new_str": "c"})),
        editor(json!({"command": "view", "path": "src/f", "view_range": [2, -1]})),
        editor(json!({"command": "view", "path": "."})),
        create,
        editor(json!({"command": "insert", "path": "src/f", "new_str": "c"})),
    ];
    world.headless([steps(calls)]).success();

    let request = provider.last_request();
    assert_eq!(world.read("src/f"), "A\n\tb\nc\n");
    assert!(request.results()[3].ends_with("has 3 lines:\n     2\t\tb\n     3\tc\n"), "{:?}", request.results());
    assert!(request.results()[4].ends_with(":\nsrc/\nsrc/f\n"), "{:?}", request.results());
    assert_eq!(codes(&world.root_log())[5..], ["FS_NOT_OBSERVED", "INVALID_ARGS"]);
}

/// The spill file that a result names.
fn spill_file(result: &str) -> String {
    let (_, rest) = result.split_once("The whole result is in ").expect("a spill file");
    rest.split_once(';').expect("the end of its path").0.to_owned()
}

#[test]
fn an_oversize_result_is_cut_and_only_its_own_tree_can_read_the_whole() {
    let (provider, mut world) = crate::world();
    world.patch("- {id: spill-policy, config: {maxInlineTokens: 200}}");
    world.write("f", (1..=200).map(|n| format!("é line {n}\n")).collect::<String>());
    provider.respond_with(|request| {
        let path = (request.script == "files" && request.step == 1).then(|| spill_file(request.results()[0]))?;
        Some(Reply::calls([read(&path), Call::bash(&format!("grep -c é '{path}'"))]))
    });

    world.headless([steps([Call::new("grep", json!({"pattern": "line"}))])]).success();

    let request = provider.last_request();
    let [cut, whole, counted] = request.results()[..] else { panic!("{:?}", request.results()) };
    assert!(cut.starts_with("Found 200 matches") && cut.ends_with("é line 200") && !cut.contains("line 100"), "{cut}");
    assert!(whole.contains("Line 100: é line 100"), "{whole}");
    assert_eq!(counted.trim(), "200");

    world.headless([script("other", [Reply::calls([read(&spill_file(cut))])])]).success();
    assert!(provider.last_request().results()[0].contains("file access denied"));
}

#[test]
fn a_search_with_too_many_results_shows_the_first_and_saves_all() {
    let (provider, mut world) = crate::world();
    world.patch("- {id: tool-fs-search, config: {globMaxResults: 2, grepMaxMatches: 2}}");
    for name in ["a", "b", "c"] {
        world.write(name, "hit");
    }

    let calls = [Call::new("glob", json!({"pattern": "*"})), Call::new("grep", json!({"pattern": "hit"}))];
    world.headless([steps(calls)]).success();

    let request = provider.last_request();
    assert!(request.results()[0].starts_with("a\nb\n\n(Showing 2 of 3 paths."));
    assert!(request.results()[1].starts_with("Found 2 of 3 matches"));
    assert_eq!(world.read(spill_file(request.results()[0])), "a\nb\nc");
    assert!(world.read(spill_file(request.results()[1])).ends_with("\n\nc\nLine 1: hit"));
}

/// What stands between the tags of each instruction message of the latest request.
fn instructions(provider: &Provider) -> Vec<String> {
    let body = |text: &&str| Some(text.split_once("<instructions>\n")?.1.split_once("\n</instructions>")?.0.to_owned());
    provider.last_request().texts(Role::User).iter().filter_map(body).collect()
}

#[test]
fn instructions_load_once_from_the_home_the_project_and_the_directories_worked_in() {
    let (provider, world) = crate::world();
    world.write(world.home().join("AGENTS.md"), "personal");
    world.write("AGENTS.md", "\u{feff}project\r\nrules\r\n");
    world.write("CLAUDE.md", "project\nrules");
    world.write("AGENTS.local.md", "");
    world.write("claude.local.md", "local");
    world.write("src/AGENTS.md", "nested");
    world.write("src/deep/f", "");
    world.write("docs/AGENTS.md", "never needed");

    world.headless([steps([read("src/deep/f"), read("src/AGENTS.md")])]).success();
    assert_eq!(instructions(&provider), ["personal", "project\nrules", "local", "nested"]);

    world.write("src/AGENTS.md", "changed");
    std::fs::remove_file(world.path("claude.local.md")).unwrap();
    let id = world.root_log().id().to_owned();
    for _ in 0..2 {
        world.headless(["--session-id", &id, "again"]).success();
        assert_eq!(instructions(&provider)[4..], ["changed"]);
        let request = provider.last_request();
        assert_eq!(request.texts(Role::User).iter().filter(|text| text.contains("no longer apply")).count(), 1);
    }
}

#[test]
fn instructions_start_at_the_projects_root_and_the_nearest_get_the_room() {
    let (provider, mut world) = crate::world();
    world.patch("- {id: agent-instructions, config: {maxBytes: 10}}");
    world.write(world.root().join(".git/HEAD"), "");
    world.write(world.root().join("AGENTS.md"), "general");
    world.write("AGENTS.md", "nearest");

    world.headless(["hello"]).success();

    assert_eq!(instructions(&provider), ["gen", "nearest"]);
    assert!(provider.last_request().texts(Role::User).concat().contains("The file goes on"));
}

#[test]
fn an_instruction_file_that_cannot_be_used_is_named_with_the_cause() {
    let (provider, world) = crate::world();
    symlink(world.write(world.home().join("secret"), "hush"), world.path("AGENTS.md")).unwrap();
    world.write("CLAUDE.md", b"caf\xe9");

    let output = world.headless(["hello"]).success();

    let told = provider.last_request().texts(Role::User).concat();
    assert!(
        !told.contains("hush") && told.contains("hidden from agents") && told.contains("not valid UTF-8"),
        "{told}"
    );
    assert!(output.stderr.contains("CLAUDE.md"), "{output:?}");
}
