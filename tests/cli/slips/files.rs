//! Writes that would lose something, edits and paths that nearly match, and searches in a real project's tree.

use serde_json::{Value, json};
use troupe_lab::{Reply, script};

use super::{assert_has, told};

fn read(path: &str, offset: usize) -> (&'static str, Value) {
    ("read", json!({"file_path": path, "offset": offset}))
}

fn write(path: &str, content: &str) -> (&'static str, Value) {
    ("write", json!({"file_path": path, "content": content}))
}

fn edit(path: &str, old: &str, new: &str) -> (&'static str, Value) {
    ("edit", json!({"file_path": path, "old_string": old, "new_string": new}))
}

fn glob(pattern: &str) -> (&'static str, Value) {
    ("glob", json!({"pattern": pattern}))
}

#[test]
fn a_file_is_replaced_only_once_all_of_it_has_been_shown() {
    let (provider, mut world) = crate::world();
    world.patch("- {id: tool-fs, config: {readLimit: 2}}");
    world.write("long", "1\n2\n3\n4\n5\n");

    let [_, early, _, gap, _, _, _, again] = told(
        &provider,
        &world,
        [
            read("long", 0),
            write("long", "lost"),
            read("long", 4),
            write("long", "lost"),
            read("long", 3),
            edit("long", "5", "five"),
            write("long", "a\nb\nc\n"),
            write("long", "whole"),
        ],
    );

    assert_has(&early, "that would lose lines 3-5 of it");
    assert_has(&gap, "that would lose line 3 of it");
    assert_has(&again, "Updated file");
    assert_eq!(world.read("long"), "whole");
}

#[test]
fn a_cut_line_outlives_an_edit_and_goes_only_with_its_file() {
    let (provider, world) = crate::world();
    let key = "k".repeat(3000);
    world.write("wide", format!("debug = no\n{key}\n"));

    let [_, cut, _, edited, kept, _, made] = told(
        &provider,
        &world,
        [
            read("wide", 1),
            write("wide", "debug = yes\n"),
            edit("wide", "no", "yes"),
            write("wide", "debug = yes\n"),
            ("bash", json!({"command": "cat wide"})),
            ("bash", json!({"command": "rm wide"})),
            write("wide", "new"),
        ],
    );

    assert_has(&cut, "that would lose line 2 of it");
    assert_has(&edited, "that would lose parts of it");
    assert_eq!(kept, format!("debug = yes\n{key}\n"));
    assert_has(&made, "Created file");
}

#[test]
fn a_near_miss_and_copied_line_numbers_change_nothing() {
    let (provider, world) = crate::world();
    let code = "func f() {\r\n\treturn 1\r\n}\r\n";
    world.write("f.go", code);

    let calls = [read("f.go", 1), edit("f.go", "    return 1\n}", "x"), write("f.go", "1: func f() {\n2: }\n")];
    let [_, miss, numbered] = told(&provider, &world, calls);

    assert_has(&miss, "The nearest is:\n2: \treturn 1\n3: }\nLine 2 differs in tabs against spaces.");
    assert_has(&numbered, "leave those out");
    assert_eq!(world.read("f.go"), code);
}

#[test]
fn a_missing_path_gets_the_nearest_that_the_agent_may_see() {
    let (provider, world) = crate::world();
    world.write("Screenshot 9.41\u{202f}AM.png", "");
    world.write("packages/app/src/Config.ts", "one line");
    let secret = world.write(world.home().join("secret.txt"), "").with_file_name("secret.tx");

    let [shot, case, moved, folder, hidden, past_end] = told(
        &provider,
        &world,
        [
            ("read_image", json!({"file_path": "Screenshot 9.41 AM.png"})),
            read("package/app/src/config.js", 1),
            edit("src/Config.ts", "a", "b"),
            ("grep", json!({"pattern": "x", "path": "app/src"})),
            read(&secret.to_string_lossy(), 1),
            read("packages/app/src/Config.ts", 9),
        ],
    );

    assert_has(&shot, r#"(in JSON, "Screenshot 9.41\u202fAM.png")"#);
    assert_has(&case, r#"Did you mean "packages/app/src/Config.ts"?"#);
    assert_has(&moved, r#"Did you mean "packages/app/src/Config.ts"?"#);
    assert_has(&folder, r#"Did you mean "packages/app/src"?"#);
    assert!(!hidden.contains("secret.txt") && !past_end.contains("mean"), "{hidden} {past_end}");
}

#[test]
fn searches_find_the_projects_own_files_with_git_or_without() {
    for with_git in [true, false] {
        let (provider, world) = crate::world();
        world.write(".gitignore", "dist/\n.env\n");
        for path in [".github/ci.yml", "app/[user-id]/page.ts", "dist/page.ts", "node_modules/p/dist/page.ts", ".env"] {
            world.write(path, "needle");
        }
        if with_git {
            world.git_init();
        }

        let results = told(
            &provider,
            &world,
            [
                glob("**/*.ts"),
                glob("app/[user-id]/*.[jt]s"),
                glob("**/*.yml"),
                glob(".env"),
                glob("dist/*"),
                glob("**/node_modules/**/page.ts"),
                ("grep", json!({"pattern": "needle"})),
                ("grep", json!({"pattern": "needle", "path": "node_modules/p"})),
            ],
        );

        assert_eq!(
            results,
            [
                "app/[user-id]/page.ts",
                "app/[user-id]/page.ts",
                ".github/ci.yml",
                ".env",
                "dist/page.ts",
                "node_modules/p/dist/page.ts",
                "Found 2 matches\n\n.github/ci.yml\nLine 1: needle\n\napp/[user-id]/page.ts\nLine 1: needle",
                "Found 1 match\n\nnode_modules/p/dist/page.ts\nLine 1: needle",
            ]
        );
    }
}

#[test]
fn ignored_files_that_are_asked_for_are_found_beside_the_projects_own() {
    let (provider, world) = crate::world();
    world.write(".gitignore", "/log/*\n!/log/.keep\n.env\n");
    for path in ["log/.keep", ".env.example", "README.md"] {
        world.write(path, "");
    }
    world.git_init();
    for path in ["log/dev.log", ".env", "../above.md"] {
        world.write(path, "ERROR");
    }

    let grep = ("grep", json!({"pattern": "ERROR", "path": "log"}));
    let [found, logs, settings, above] = told(&provider, &world, [grep, glob("log/*"), glob(".env*"), glob("../*.md")]);

    assert_eq!(found, "Found 1 match\n\nlog/dev.log\nLine 1: ERROR");
    assert_eq!((&*logs, &*settings), ("log/.keep\nlog/dev.log", ".env.example\n.env"));
    assert_eq!(above, world.root().join("above.md").to_string_lossy());
}

#[test]
fn a_read_that_a_summary_has_replaced_no_longer_allows_a_write() {
    let (provider, world) = crate::world();
    world.write("f", "a line that is worth keeping\n".repeat(400));
    told(&provider, &world, [read("f", 1)]);
    let id = world.root_log().id().to_owned();
    let sdk = world.sdk();
    sdk.call("session/resume", json!({"sessionId": id}));
    sdk.call("session/command", json!({"sessionId": id, "line": "/compact"}));
    sdk.shutdown();

    let (tool, arguments) = write("f", "from memory");
    world.headless(["--session-id", &id, &script("later", [Reply::call(tool, arguments)])]).success();

    assert_has(provider.last_request().results().last().unwrap(), "that would lose parts of it");
}
