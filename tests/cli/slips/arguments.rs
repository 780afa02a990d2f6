//! Names and values that are not quite those of the schema.

use serde_json::json;
use troupe_lab::{Call, Reply, script};

use super::{assert_has, told};

#[test]
fn a_command_runs_in_the_folder_that_was_meant_or_not_at_all() {
    let (provider, world) = crate::world();
    world.write("build/keep", "");
    world.write("sub/build/old", "");

    let [unknown, misspelt, twice, _] = told(
        &provider,
        &world,
        [
            ("bash", json!({"command": "rm -rf build", "inside": "sub"})),
            ("bash", json!({"command": "rm -rf build", "wrokdir": "sub"})),
            ("bash", json!({"command": "rm -rf build", "cwd": "sub", "workdir": "."})),
            ("Bash", json!({"cmd": ["rm", "-rf", "build", "a b"], "cwd": "sub", "timeout": 30})),
        ],
    );

    assert_has(&unknown, "bash has no parameter `inside`. It takes: description, command, timeoutMs, workdir");
    assert_has(&misspelt, "Did you mean `workdir`?");
    assert_has(&twice, "`cwd` means `workdir`, which has another value");
    assert!(world.path("build/keep").exists() && !world.path("sub/build").exists());
    let log = world.root_log();
    let ran = log.data("tool/call")[3];
    assert_eq!(ran["name"], "bash");
    assert_eq!(ran["arguments"], r#"{"command":"rm -rf build 'a b'","workdir":"sub","timeoutMs":30000}"#);
}

#[test]
fn other_harnesses_spellings_do_what_they_do_there() {
    let (provider, world) = crate::world();
    world.write("list.txt", "a\nB\nc\nd\n");
    world.write("other.md", "b\n");
    let todo = json!({"content": "Mend", "status": "in-progress", "activeForm": "Mending", "id": "1"});

    let [lines, found, _, todos, append, context] = told(
        &provider,
        &world,
        [
            ("read_file", json!({"path": "list.txt", "start_line": 2, "end_line": "3"})),
            ("Grep", json!({"pattern": "b", "glob": "*.txt", "-i": true, "-n": true, "output_mode": "content"})),
            ("edit", json!({"filePath": "list.txt", "oldText": "B", "newText": "b"})),
            ("TodoWrite", json!({"todos": [todo]})),
            ("write", json!({"file_path": "list.txt", "content": "e\n", "append": true})),
            ("grep", json!({"pattern": "b", "-C": 2})),
        ],
    );

    assert_has(&lines, "<content>\n2: B\n3: c\n\n");
    assert_eq!(found, "Found 1 match\n\nlist.txt\nLine 2: B");
    assert_has(&todos, "1 in progress");
    assert_has(&append, "write has no parameter `append`");
    assert_has(&context, "read the file from there");
    assert_eq!(world.read("list.txt"), "a\nb\nc\nd\n");
}

#[test]
fn a_command_may_come_as_a_list_in_any_of_its_forms() {
    let (provider, world) = crate::world();
    let forms = [json!(["echo a b"]), json!(r#"["echo", "a b"]"#), json!(r#"[ -n "x" ] && echo a b"#)];

    let calls = forms.map(|command| ("bash", json!({"command": command, "sandbox_permissions": "use_default"})));

    assert_eq!(told(&provider, &world, calls), ["a b\n"; 3]);
}

#[test]
fn a_tool_that_is_not_there_gets_the_right_one_and_a_hidden_one_stays_hidden() {
    let (provider, mut world) = crate::world();
    world.patch("- {id: tool-bash, disabled: true}");

    let calls = [("apply_patch", json!({})), ("todo_wirte", json!({})), ("shell", json!({"command": "touch ran"}))];
    let [patch, misspelt, shell] = told(&provider, &world, calls);

    assert_has(&patch, "there is no tool named `apply_patch`; use `edit`");
    assert_has(&misspelt, "use `todo_write`");
    assert_has(&shell, "the tools are: ");
    assert!(!shell.contains("bash") && !world.path("ran").exists());
}

#[test]
fn quoted_values_and_arguments_that_are_encoded_twice_are_read_by_their_types() {
    let (provider, world) = crate::world();
    world.write("list", "a\nb\na\n");
    let twice = json!(json!({"file_path": "list", "offset": "2", "limit": "1"}).to_string()).to_string();
    let edit = json!({"file_path": "list", "old_string": "a", "new_string": "[1,  2]", "replace_all": "true"});

    world.headless([script("t", [Reply::calls([Call::raw("read", &twice)]), Reply::call("edit", edit)])]).success();

    assert_has(provider.last_request().results()[0], "<content>\n2: b\n\n");
    assert_eq!(world.read("list"), "[1,  2]\nb\n[1,  2]\n");
}

#[test]
fn a_scripts_calls_are_read_in_the_same_way() {
    let (provider, mut world) = crate::world();
    world.set_env("TROUPE_TOOLS_MODE", "ptc").write("sub/keep", "");
    let code =
        "await tools.bash({command: 'touch made', cwd: 'sub'}); await tools.bash({command: 'touch bad', at: 'sub'})";

    let [result] = told(&provider, &world, [("run_code", json!({"code": code, "description": "d"}))]);

    assert_has(&result, "bash has no parameter `at`");
    assert!(world.path("sub/made").exists() && !world.path("made").exists() && !world.path("bad").exists());
}

#[test]
fn the_users_home_is_written_out_and_other_shell_forms_make_no_folder() {
    let (provider, world) = crate::world();
    let write = |path: &str| ("write", json!({"file_path": path, "content": "x"}));

    let [_, _, listed, place, variable, user, _] = told(
        &provider,
        &world,
        [
            write("~/workspace/one.txt"),
            write("$HOME/workspace/two.txt"),
            ("glob", json!({"pattern": "~/workspace/o*.txt"})),
            ("bash", json!({"command": "pwd", "workdir": "~"})),
            write("$TMPDIR/notes"),
            write("~someone/notes"),
            write("$id/route.tsx"),
        ],
    );

    assert_eq!(listed, "one.txt");
    assert_eq!(place.trim(), world.root().to_string_lossy());
    assert_has(&variable, "`$TMPDIR` is not expanded");
    assert_has(&user, "`~someone` is not expanded");
    let mut made: Vec<_> = world.workspace().read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
    made.sort();
    assert_eq!(made, ["$id", "one.txt", "two.txt"]);
}
