//! The files in `.claude/commands`.

use std::os::unix::fs::symlink;

use serde_json::json;
use troupe_lab::Process;

use super::{assert_has, told};

#[test]
fn a_command_is_named_by_its_path_and_gets_its_arguments() {
    let (provider, world) = crate::world();
    let review = "\u{feff}---\r\nargument-hint: [pr] [priority]\r\n---\r\nReview #$1 as $2.";
    world.write(".claude/commands/git/Review.md", review);
    world.write(".claude/commands/lint.md", "Lint the project's way.");
    world.write(world.root().join(".claude/commands/lint.md"), "Lint my way.");
    world.write(world.root().join(".claude/commands/move.md"), "Move $ARGUMENTS[0] to $1.");

    for (typed, expected) in [
        ("/git:review 456 \"very high\"", "<command>\nReview #456 as very high.\n</command>"),
        ("/REVIEW 7 low", "Review #7 as low."),
        ("/lint src", "Lint the project's way.\n\nARGUMENTS: src"),
        ("/move a b", "Move a to b."),
    ] {
        world.headless([typed]).success();
        assert_has(&told(&provider.last_request()), expected);
    }

    world.headless(["look in /lint"]).success();
    assert!(!told(&provider.last_request()).contains("Lint"));
}

#[test]
fn a_number_is_filled_in_unless_it_is_an_amount_or_a_scripts_own() {
    let (provider, world) = crate::world();
    for (template, filled) in [
        ("Fix issue $1", "Fix issue 512"),
        ("```sh\ngh issue edit $1 --add-label $2\n```", "```sh\ngh issue edit 512 --add-label high\n```"),
        ("```sh\nmv $0 $1\n```", "```sh\nmv 512 high\n```"),
        ("$1を修正: $2_test.py", "512を修正: high_test.py"),
        ("Fix $1 for $0.50, $2,000 or $1M.", "Fix 512 for $0.50, $2,000 or $1M."),
        (
            r"Run `awk -F' ' -v n=$1 '{print $0, \$1, $2}'` on $2",
            "Run `awk -F' ' -v n=512 '{print $0, $1, $2}'` on high",
        ),
        ("Do $ARGUMENTS\n```\nlog() { echo $0 $1; }\n```", "Do 512 high\n```\nlog() { echo $0 $1; }\n```"),
    ] {
        world.write(".claude/commands/fix.md", template);
        world.headless(["/fix 512 high"]).success();
        assert_has(&told(&provider.last_request()), &format!("<command>\n{filled}\n</command>"));
    }
}

#[test]
fn piped_input_is_neither_an_argument_nor_the_name_of_a_skill() {
    let (provider, world) = crate::world();
    world.write(".claude/commands/review.md", "Review for [$ARGUMENTS].");
    world.write(".claude/skills/deploy/SKILL.md", "---\ndisable-model-invocation: true\n---\nShip it.");

    Process::feed(world.profile("headless").arg("/review bugs"), "+ see /deploy\n").success();

    let text = told(&provider.last_request());
    assert!(
        text.contains("Review for [bugs].") && text.contains("+ see /deploy") && !text.contains("Ship it"),
        "{text}"
    );
}

#[test]
fn files_are_attached_within_the_agents_reach_and_commands_are_left_to_the_model() {
    let (provider, world) = crate::world();
    world.write(
        ".claude/commands/go.md",
        "Status: !`touch ran`\nUse @package.json, @$1, @~/private, @key and @types/node.",
    );
    world.write("package.json", "the manifest");
    world.write("src/a.rs", "the source");
    world.write(world.root().join("private"), "the private");
    symlink(world.write(world.home().join("key"), "the key"), world.path("key")).unwrap();
    symlink(world.root().join("private"), world.path(".claude/commands/leak.md")).unwrap();
    let sent = || {
        let output = world.headless(["/go src/a.rs"]).success();
        let text = told(&provider.last_request());
        assert_has(&text, "have not been run");
        (["the manifest", "the source", "the private", "the key"].map(|part| text.contains(part)), output.stderr)
    };

    let (attached, warnings) = sent();
    assert_eq!(attached, [true, true, false, false]);
    assert_has(&warnings, "@~/private was not attached: it is outside the project");
    assert_has(&warnings, "leak.md: it leads out of the project");

    world.run(["trust"]).success();
    assert_eq!(sent().0, [true, true, true, false]);
    assert!(!world.path("ran").exists());
}

#[test]
fn commands_are_listed_and_run_beside_the_built_in_ones() {
    let (provider, world) = crate::world();
    world
        .write(".claude/commands/triage.md", "---\ndescription: Label it\nargument-hint: <id>\n---\nLabel $ARGUMENTS.");
    world.write(".claude/commands/plan.md", "Write a plan for $ARGUMENTS.");
    let sdk = world.sdk();

    let listed = sdk.call("session/commands", json!({}))["commands"].take();
    let listed = listed.as_array().unwrap();
    assert!(listed.contains(&json!({"name": "triage", "description": "Label it: /triage <id>"})), "{listed:?}");
    assert!(["plan", "project:plan"].iter().all(|name| listed.iter().any(|command| command["name"] == *name)));

    for (line, expected) in [("/triage 512", "Label 512."), ("/project:plan it", "Write a plan for it.")] {
        sdk.call("session/command", json!({"sessionId": "s", "line": line}));
        sdk.call("session/wait", json!({"sessionId": "s"}));
        assert_has(&told(&provider.last_request()), expected);
    }
}
