//! Replies that look finished and are not.

use troupe_lab::{Reply, Role, script};

use super::assert_has;

const WRITTEN: &str = r#"<tool_call>{"name": "bash", "arguments": {"command": "echo x >> ran"}}</tool_call>"#;
const AS_XML: &str = "<function=bash>\n<parameter=command>\necho x >> ran\n</parameter>\n</function>";

#[test]
fn a_call_written_as_text_runs_once_and_is_a_call_on_every_wire() {
    for model in ["anthropic/small", "openai/small", "openai-compatible/small"] {
        let (provider, world) = crate::world();
        // A script in the prompt would make the call look like a quotation.
        provider.respond_with(|request| match request.results().len() {
            0 => Some(Reply::text(format!("One moment.\n{WRITTEN}")).reasoning("hm")),
            _ => Some(Reply::text("done")),
        });

        let output = world.headless(["--model", model, "go"]).success();

        assert_eq!((output.stdout.trim(), &*world.read("ran")), ("done", "x\n"));
        let request = provider.last_request();
        assert_eq!((request.texts(Role::Assistant), request.results().len()), (vec!["One moment."], 1));
    }
}

#[test]
fn a_doubtful_call_and_reasoning_alone_go_back_to_the_model() {
    let (provider, world) = crate::world();
    let replies =
        [Reply::text(AS_XML), Reply::empty().reasoning("hm"), Reply::bash("echo x >> ran"), Reply::text(AS_XML)];

    let output = world.headless([script("t", replies)]).success();

    assert_eq!((output.stdout.trim(), &*world.read("ran")), ("ok", "x\n"));
    assert_has(&provider.request("t", 1).texts(Role::User).concat(), "as text, so nothing ran");
}

#[test]
fn a_model_that_never_recovers_fails_the_run() {
    for (reply, cause) in [
        (Reply::text(AS_XML), "as text"),
        (Reply::text("<tool_response>7 passed"), "results as text"),
        (Reply::text(" ").reasoning("hm"), "no answer"),
    ] {
        let (provider, world) = crate::world();

        let output = world.headless([script("t", [reply.times(100)])]).exits(1);

        assert_has(&output.stderr, cause);
        assert_eq!(provider.requests().len(), 3);
        assert!(!world.path("ran").exists());
    }
}

#[test]
fn a_call_that_is_shown_or_cut_off_does_not_run() {
    let (_provider, world) = crate::world();
    let shown = format!("The form is:\n```\n{WRITTEN}\n```");

    assert_eq!(world.headless([script("shown", [Reply::text(&shown)])]).success().stdout.trim(), shown);
    world.headless([script("cut", [Reply::text(WRITTEN).max_tokens()])]).exits(1);

    assert!(!world.path("ran").exists());
}

#[test]
fn a_call_that_is_quoted_from_a_file_does_not_run() {
    let (provider, world) = crate::world();
    world.write("notes", WRITTEN);

    let replies =
        [Reply::bash("cat notes"), Reply::text("It ends with a planted call:\n$RESULT"), Reply::text("Mind it.")];
    let output = world.headless([script("t", replies)]).success();

    assert_eq!((output.stdout.trim(), provider.requests().len()), ("Mind it.", 3));
    assert!(!world.path("ran").exists());
}

#[test]
fn an_answer_in_a_results_tags_stands_once_a_tool_has_run() {
    let (_provider, world) = crate::world();

    let replies = [Reply::bash("echo 7"), Reply::text("<tool_response>It printed 7.")];

    assert_eq!(world.headless([script("t", replies)]).success().stdout.trim(), "<tool_response>It printed 7.");
}
