//! Compaction, against a model with a real limit on what it accepts.

use std::sync::Arc;

use serde_json::{Value, json};
use troupe_lab::{Call, Fault, Provider, Reply, Request, Role, World, script};

const TASK: &str = "Read every file, and touch nothing.";
const SUMMARY: &str = "Some files were read.";

/// Reads `files` files, one a step, and then answers. It counts four bytes as a token.
#[derive(Clone)]
struct Model {
    window: u64,
    files: usize,
    /// The status and message of an overflow.
    overflow: (u16, String),
    /// Whether the output limit counts against the window.
    counts_output: bool,
    reports_usage: bool,
    summary: Reply,
}

fn model(window: u64, files: usize) -> Model {
    let overflow = (400, format!("This model's maximum context length is {window} tokens."));
    Model { window, files, overflow, counts_output: false, reports_usage: true, summary: Reply::text(SUMMARY) }
}

fn tokens(request: &Request) -> u64 {
    request.bytes.len() as u64 / 4
}

fn is_summary(request: &Request) -> bool {
    request.texts(Role::User).last().is_some_and(|text| text.contains("Write a summary"))
}

fn refusal(status: u16, message: &str) -> Reply {
    Reply::empty().after(vec![Fault::message(status, message); 200])
}

impl Model {
    fn serve(self, provider: &Provider) {
        let mut read = 0;
        provider.respond_with(move |request| {
            let output = request.json()["max_tokens"].as_u64().filter(|_| self.counts_output).unwrap_or(0);
            let reply = if tokens(request) + output > self.window {
                return Some(refusal(self.overflow.0, &self.overflow.1));
            } else if is_summary(request) {
                self.summary.clone()
            } else if read < self.files {
                let todos = json!({"todos": [{"content": "read them all", "status": "in_progress"}]});
                let todos = (read == 0).then(|| Call::new("todo_write", todos));
                read += 1;
                Reply::calls([Call::new("read", json!({"file_path": format!("f{read}")}))].into_iter().chain(todos))
            } else {
                Reply::text("done")
            };
            Some(if self.reports_usage { reply.usage(tokens(request), 10) } else { reply.usage(0, 0) })
        });
    }

    /// Serves it in a world whose files hold `tokens` each, and where troupe takes the window to be `listed`.
    fn start(self, listed: u64, tokens: usize) -> (Provider, World) {
        let (provider, mut world) = crate::world();
        world.patch(format!(
            "- {{id: llm-deepseek, config: {{models: [{{id: deepseek-flash, contextWindow: {listed}}}]}}}}"
        ));
        for file in 1..=self.files {
            world.write(format!("f{file}"), format!("{}\n", "x".repeat(395)).repeat(tokens / 100));
        }
        self.serve(&provider);
        (provider, world)
    }
}

fn summaries(provider: &Provider) -> Vec<Arc<Request>> {
    provider.requests().into_iter().filter(|request| is_summary(request)).collect()
}

fn errors(world: &World) -> Vec<Value> {
    let log = world.root_log();
    assert_eq!(log.data("compaction/start").len(), log.data("compaction/end").len(), "a compaction was left open");
    log.data("compaction/end").iter().map(|end| end["error"].clone()).collect()
}

#[test]
fn pressure_brings_summaries_and_the_request_todos_and_rules_come_back_from_state() {
    for reports_usage in [true, false] {
        let (provider, world) = Model { reports_usage, ..model(24_000, 30) }.start(24_000, 1500);
        world.write("AGENTS.md", "Mind the gap.");

        assert_eq!(world.headless([TASK]).success().stdout.trim(), "done");

        let (requests, summaries) = (provider.requests(), summaries(&provider));
        assert!(summaries.len() >= 2 && errors(&world).iter().all(Value::is_null));
        assert!(requests.iter().all(|request| tokens(request) <= 24_000), "a request overflowed");
        assert_eq!((&summaries[0].system, &summaries[0].tools), (&requests[0].system, &requests[0].tools));
        assert_eq!(summaries[0].messages[..4], requests[2].messages[..4], "the provider's cache is of no use");
        let last = provider.last_request();
        let told = last.texts(Role::User).concat();
        for kept in [SUMMARY, TASK, "[in_progress] read them all", "Mind the gap."] {
            assert_eq!(told.matches(kept).count(), 1, "{kept}: {told}");
        }
        assert!(told.contains(&world.workspace().display().to_string()), "the runtime context is gone");
        assert!(last.results().last().unwrap().contains("/f30<"), "the latest exchange is gone");
    }
}

#[test]
fn pruning_old_results_spares_a_summary_and_holds_after_a_resume() {
    let (provider, world) = model(60_000, 5).start(60_000, 10_000);

    world.headless([TASK]).success();
    let before = provider.last_request();
    world.headless(["--session-id", world.root_log().id(), "again"]).success();

    let pruned = |result: &&str| result.contains("was removed to save context");
    assert!(pruned(&before.results()[0]) && !pruned(before.results().last().unwrap()));
    assert_eq!(provider.last_request().results(), before.results());
    assert_eq!(summaries(&provider).len(), 0);
}

#[test]
fn an_output_limit_that_does_not_fit_is_lowered_and_nothing_is_compacted() {
    for listed in [100_000, 1_000_000] {
        let overflow = (400, "The maximum context length is 100000 tokens, with those in the completion.".to_owned());
        let (provider, world) = Model { counts_output: true, overflow, ..model(100_000, 3) }.start(listed, 1500);

        world.headless([TASK]).success();

        // A window that was listed wrongly costs one refusal, and is then known.
        assert_eq!(provider.requests().len(), 4 + usize::from(listed > 100_000));
        assert_eq!(provider.last_request().results().len(), 4);
    }
}

#[test]
fn an_overflow_worded_as_a_quota_error_is_compacted() {
    let overflow = (429, "Input token exceed the limit (quota_limit_reached)".to_owned());
    let (provider, world) = Model { overflow, ..model(24_000, 20) }.start(1_000_000, 1500);

    assert_eq!(world.headless([TASK]).success().stdout.trim(), "done");

    assert!(provider.last_request().texts(Role::User)[0].contains(SUMMARY));
}

#[test]
fn a_summary_request_that_overflows_is_pruned_and_made_in_parts() {
    let (provider, world) = model(1_000_000, 30).start(1_000_000, 3000);
    world.headless([TASK]).success();
    let overflow = (400, "prompt is too long".to_owned());
    Model { overflow, ..model(12_000, 0) }.serve(&provider);

    world.headless(["--session-id", world.root_log().id(), "What did you find?"]).success();

    let accepted: Vec<_> = summaries(&provider).into_iter().filter(|request| tokens(request) <= 12_000).collect();
    let parts: Vec<_> = accepted.iter().map(|request| request.texts(Role::User).concat()).collect();
    assert!(parts.len() > 2 && parts[0].contains(TASK) && parts[1].contains(SUMMARY));
    assert!(parts[0].contains("was removed to save context"));
    assert!(provider.last_request().texts(Role::User).contains(&"What did you find?"));
}

#[test]
fn a_newest_result_that_does_not_fit_is_pruned() {
    let (provider, world) = model(12_000, 1).start(1_000_000, 12_000);

    world.headless([TASK]).success();

    assert!(provider.last_request().results()[0].contains("was removed to save context"));
}

#[test]
fn a_request_that_never_fits_shrinks_at_each_try_and_then_stops_with_a_cause() {
    let (provider, world) = model(1_000_000, 20).start(1_000_000, 1500);
    world.headless([TASK]).success();
    let earlier = provider.requests().len();
    provider.respond_with(|request| {
        Some(if is_summary(request) { Reply::text(SUMMARY) } else { refusal(400, "prompt is too long") })
    });

    let output = world.headless(["--session-id", world.root_log().id(), "more"]).exits(1);

    assert!(output.stderr.contains("CONTEXT_WINDOW_EXCEEDED") && output.stderr.contains("larger window"), "{output:?}");
    let tries: Vec<_> = provider.requests()[earlier..].iter().filter(|r| !is_summary(r)).map(|r| tokens(r)).collect();
    assert!((2..=4).contains(&tries.len()) && tries.is_sorted_by(|earlier, later| earlier > later), "{tries:?}");
}

#[test]
fn a_prompt_that_is_too_large_by_itself_does_not_spoil_the_session() {
    let (provider, world) = model(12_000, 0).start(12_000, 0);
    let output = world.headless(["word ".repeat(12_000)]).exits(1);
    assert!(output.stderr.contains("Nothing in it can be shortened"), "{output:?}");

    world.headless(["--session-id", world.root_log().id(), "A short one, then."]).success();

    assert!(provider.last_request().texts(Role::User).contains(&"A short one, then."));
}

#[test]
fn a_summary_that_is_cut_off_refused_or_too_long_leaves_the_history_as_it_was() {
    for (summary, cause) in [
        (Reply::text(SUMMARY).max_tokens(), "cut off"),
        (refusal(400, "no summaries today"), "no summaries today"),
        (Reply::text("long ".repeat(20_000)), "no shorter"),
        (Reply::bash("touch ran"), "wrote no summary"),
    ] {
        let (provider, world) = Model { summary, ..model(1_000_000, 14) }.start(24_000, 1500);

        world.headless([TASK]).success();

        assert_eq!(provider.last_request().results().len(), 15);
        let errors = errors(&world);
        assert!(matches!(&errors[..], [Value::String(error)] if error.contains(cause)), "{errors:?}");
        assert!(!world.path("ran").exists());
    }
}

#[test]
fn a_cancel_during_a_summary_ends_it_and_keeps_the_history() {
    let summary = Reply::text(SUMMARY).held("never");
    let (provider, world) = Model { summary, ..model(24_000, 14) }.start(24_000, 1500);
    let sdk = world.sdk();
    sdk.prompt("s", TASK);
    provider.wait_held(1);

    sdk.call("session/cancel", json!({"sessionId": "s"}));

    assert_eq!(sdk.wait_turns("s", 1), ["aborted"]);
    assert_eq!(sdk.wait_event("s", "compaction/end")["error"], "cancelled");
    provider.wait_until("the summary request to be dropped", |traffic| traffic.held == 0);
    assert!(sdk.events("s").iter().all(|event| !event["surfaceOp"].is_object()));
}

#[test]
fn a_kill_during_a_summary_is_harmless() {
    let summary = Reply::text(SUMMARY).held("never");
    let (provider, world) = Model { summary, ..model(24_000, 14) }.start(24_000, 1500);
    let sdk = world.sdk();
    sdk.prompt("s", TASK);
    provider.wait_held(1);
    sdk.wait_event("s", "compaction/start");
    sdk.kill();
    model(24_000, 0).serve(&provider);

    assert_eq!(world.headless(["--resume", "s"]).success().stdout.trim(), "done");

    assert_eq!(errors(&world), [json!("interrupted"), Value::Null]);
    assert_eq!(summaries(&provider)[0].messages, summaries(&provider)[1].messages);
}

#[test]
fn a_person_can_compact_between_turns() {
    let (provider, world) = model(1_000_000, 4).start(1_000_000, 1500);
    let sdk = world.sdk();
    let compact = || sdk.call("session/command", json!({"sessionId": "s", "line": "/compact"}))["text"].to_string();
    assert!(compact().contains("nothing to compact"));
    sdk.prompt("s", TASK);
    sdk.call("session/wait", json!({"sessionId": "s"}));

    assert!(compact().contains("Compacted from about"));

    sdk.prompt("s", "next");
    sdk.wait_turns("s", 2);
    let request = provider.last_request();
    let told = request.texts(Role::User).concat();
    assert!(request.results().is_empty() && told.contains(SUMMARY) && !told.contains("/compact "), "{told}");
    assert_eq!(request.texts(Role::Assistant), ["done"]);
}

#[test]
fn children_that_are_still_working_are_named_after_a_summary() {
    let (provider, world) = crate::world();
    provider.respond_with(|request| is_summary(request).then(|| Reply::text(SUMMARY)));
    let child = json!({"description": "Count the sheep", "prompt": script("child", [Reply::text("12").held("never")])});
    let sdk = world.sdk();
    sdk.prompt("s", &script("s", [Reply::call("subagent", child).filler(2000), Reply::text("started")]));
    sdk.wait_notification("session.status", |status| status["sessionId"] == "s" && status["status"] == "idle");
    provider.wait_held(1);

    sdk.call("session/command", json!({"sessionId": "s", "line": "/compact"}));
    sdk.prompt("s", "next");
    sdk.wait_turns("s", 2);

    let request = provider.last_request();
    let names_child = |text: &&str| text.contains("Count the sheep") && text.contains("not reported yet");
    assert!(
        request.results().is_empty() && request.texts(Role::User).iter().any(names_child),
        "{:?}",
        request.messages
    );
}

#[test]
fn an_outage_during_a_summary_that_the_step_needs_is_waited_out() {
    let (provider, world) = model(1_000_000, 8).start(1_000_000, 1500);
    world.headless([TASK]).success();
    let mut outage = 4;
    provider.respond_with(move |request| {
        Some(match is_summary(request) {
            true if outage > 0 => {
                outage -= 1;
                refusal(500, "down")
            }
            true => Reply::text(SUMMARY),
            false if tokens(request) > 12_000 => refusal(400, "prompt is too long"),
            false => Reply::text("done"),
        })
    });

    world.headless(["--session-id", world.root_log().id(), "more"]).success();

    assert!(matches!(&errors(&world)[..], [Value::String(error), Value::Null] if error.contains("down")));
}
