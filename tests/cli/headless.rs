//! `troupe headless`: what it reads, prints and exits with.

use std::io::{Read, Write};
use std::process::Stdio;

use serde_json::{Value, json};
use troupe_lab::{Call, Fault, Process, Reply, Role, Signal, script};

use crate::world;

#[test]
fn the_answer_goes_to_stdout_and_the_reasoning_to_stderr() {
    let (_provider, world) = world();
    let task = script("t", [Reply::bash("echo 42").saying("Looking."), Reply::text("It is $RESULT").reasoning("hm")]);

    let output = world.headless([task]).success();

    assert_eq!((output.stdout.trim_end(), output.stderr.as_str()), ("It is 42", "troupe: reasoning:\nhm\n"));
}

#[test]
fn the_task_is_the_words_or_else_stdin() {
    let (provider, world) = world();
    let first_words = || provider.last_request().texts(Role::User)[0].to_owned();

    world.headless(["two", "words"]).success();
    assert_eq!(first_words(), "two words");
    Process::feed(&mut world.profile("headless"), "\u{feff}piped").success();
    assert_eq!(first_words(), "piped");
    Process::feed(world.profile("headless").arg("-"), "dashed").success();
    assert_eq!(first_words(), "dashed");
}

#[test]
fn a_task_may_start_with_a_dash() {
    let (provider, world) = world();
    for task in ["- [ ] mend the build", "--force is ignored", "-5"] {
        for flags in [&["--"][..], &["--json", "--"], &["--", "--"]] {
            world.headless([flags, &[task]].concat()).success();
            assert_eq!(provider.last_request().texts(Role::User)[0], task);
        }
    }
    assert_eq!(world.headless(["--", "--json", "hi"]).success().json_lines()[0]["type"], "session");
}

#[test]
fn input_from_a_pipe_or_a_file_is_added_to_the_task() {
    let (provider, world) = world();
    let task = || provider.last_request().texts(Role::User)[0].to_owned();

    let output = Process::feed(world.profile("headless").arg("review"), *b"+caf\xe9\n").success();
    assert_eq!(task(), "review\n\n<stdin>\n+caf\u{fffd}\n</stdin>");
    assert!(output.stderr.contains("from stdin to the task"), "{output:?}");

    let file = std::fs::File::open(world.write("log", "\u{feff}failed\r\n")).unwrap();
    Process::spawn(world.profile("headless").arg("explain").stdin(file)).wait().success();
    assert_eq!(task(), "explain\n\n<stdin>\nfailed\n</stdin>");

    let output = Process::feed(world.profile("headless").arg("alone"), "").success();
    assert_eq!((&*task(), &*output.stderr), ("alone", ""));

    for (input, cause) in [(b"a\0b\0".to_vec(), "not UTF-8"), (vec![b'x'; (32 << 20) + 1], "over 32 MiB")] {
        assert!(Process::feed(world.profile("headless").arg("review"), input).exits(1).stderr.contains(cause));
    }
}

#[test]
fn a_silent_pipe_is_left_alone_and_the_user_is_told() {
    let (_provider, world) = world();
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    let run = Process::spawn(world.profile("headless").arg("hello").stdin(reader.try_clone().unwrap()));

    run.wait_stderr("the task runs without it");
    writer.write_all(b"late").unwrap();
    run.wait().success();

    drop(writer);
    let mut left = String::new();
    reader.read_to_string(&mut left).unwrap();
    assert_eq!(left, "late");
}

#[test]
fn a_slow_producer_is_read_to_its_end() {
    let (provider, world) = world();
    for (arguments, start) in [(&["fix"][..], "compiling\n"), (&["--stdin", "fix"], "")] {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(start.as_bytes()).unwrap();
        let run = Process::spawn(world.profile("headless").args(arguments).stdin(reader));

        run.wait_stderr("waiting for the end of stdin");
        writer.write_all(b"failed").unwrap();
        drop(writer);

        run.wait().success();
        assert_eq!(provider.last_request().texts(Role::User)[0], format!("fix\n\n<stdin>\n{start}failed\n</stdin>"));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_command_in_the_pipeline_is_awaited_however_long_it_is_silent() {
    let (provider, world) = world();
    let mut producer = world.program("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let run = Process::spawn(world.profile("headless").arg("fix").stdin(producer.stdout.take().unwrap()));

    run.wait_stderr("waiting for the end of stdin");
    producer.stdin.take().unwrap().write_all(b"failed").unwrap();
    producer.wait().unwrap();

    run.wait().success();
    assert_eq!(provider.last_request().texts(Role::User)[0], "fix\n\n<stdin>\nfailed\n</stdin>");
}

#[test]
fn bad_input_is_named_and_makes_no_session() {
    let (provider, world) = world();
    world.write("schema.json", "{");
    world.write("banana.json", r#"{"type": "banana"}"#);
    let cases: [(&[&str], &str); 8] = [
        (&[], "no task"),
        (&["  "], "no task"),
        (&["--max-step=3", "x"], "--max-steps"),
        (&["--max-time", "soon", "x"], "90s"),
        (&["--session-id", "nope", "x"], "no session nope"),
        (&["--preset", "nope", "x"], "nope"),
        (&["--output-schema", "schema.json", "x"], "not JSON"),
        (&["--output-schema", "banana.json", "x"], "not a valid JSON Schema"),
    ];
    for (arguments, cause) in cases {
        let output = world.headless(arguments).exits(1);
        assert!(output.stdout.is_empty() && output.stderr.contains(cause), "{arguments:?}: {output:?}");
    }
    assert!(Process::feed(&mut world.profile("headless"), *b"\xff\xfe").exits(1).stderr.contains("UTF-8"));
    assert_eq!((provider.traffic().received, world.logs().len()), (0, 0));
}

#[test]
fn a_limit_that_could_not_be_kept_is_refused() {
    let (provider, mut world) = world();

    assert!(world.headless(["--model", "openai/unknown", "--max-cost=1", "hi"]).exits(1).stderr.contains("price"));
    world.patch("- id: budget\n  disabled: true\n");
    assert!(world.headless(["--max-steps=1", "hi"]).exits(1).stderr.contains("budget"));

    assert_eq!(provider.traffic().received, 0);
}

#[test]
fn json_gives_whole_blocks_in_dshs_shapes() {
    let (_provider, world) = world();
    let calls = [Call::bash("echo hi").id("a"), Call::raw("nope", "{}").id("b")];
    let task = script("t", [Reply::calls(calls).reasoning("hm"), Reply::text("done").filler(2)]);

    let output = world.headless(["--json", &task]).success();

    let mut lines = output.json_lines();
    assert!(lines[7]["result"].take().as_str().unwrap().starts_with("Error: "), "{lines:#?}");
    let usage = json!({"inputTokens": 100, "outputTokens": 10, "cacheReadTokens": 0, "cacheWriteTokens": 0, "totalTokens": 110});
    let input = json!({"description": "Run a command", "command": "echo hi"});
    let expected = json!([
        {"type": "session", "sessionId": world.root_log().id(), "cwd": world.workspace()},
        {"type": "status", "phase": "turn_start", "turn": 1},
        {"type": "status", "phase": "step_start", "turn": 1, "step": 1},
        {"type": "thinking", "text": "hm"},
        {"type": "tool_call", "callId": "a", "tool": "bash", "input": input},
        {"type": "tool_result", "callId": "a", "status": "completed", "result": "hi\n"},
        {"type": "tool_call", "callId": "b", "tool": "nope", "input": {}},
        {"type": "tool_result", "callId": "b", "status": "error", "result": null},
        {"type": "status", "phase": "step_end", "turn": 1, "step": 1, "usage": usage},
        {"type": "status", "phase": "step_start", "turn": 1, "step": 2},
        {"type": "text", "text": "f0 f1 done"},
        {"type": "status", "phase": "step_end", "turn": 1, "step": 2, "usage": usage},
        {"type": "status", "phase": "turn_end", "turn": 1, "reason": {"kind": "completed"}},
        {"type": "final", "text": "f0 f1 done"},
    ]);
    assert_eq!((Value::from(lines), output.stderr.as_str()), (expected, ""));
}

#[test]
fn json_reports_a_bad_flag_as_json() {
    let (_provider, world) = world();

    let lines = world.headless(["--json", "--bogus"]).exits(1).json_lines();

    assert!(matches!(&lines[..], [line] if line["type"] == "error"), "{lines:?}");
}

#[test]
fn a_model_error_or_a_cut_reply_is_a_failure() {
    let (provider, world) = world();

    let refused = world.headless([script("key", [Reply::text("x").after([Fault::status(401)])])]).exits(1);
    let broke = world.headless([script("quota", [Reply::text("x").after([Fault::status(402)])])]).exits(1);
    let cut = world.headless([script("cut", [Reply::text("half").max_tokens()])]).exits(1);

    assert!(refused.stderr.starts_with("troupe: AUTH: "), "{refused:?}");
    assert!(broke.stderr.starts_with("troupe: QUOTA: "), "{broke:?}");
    assert!(cut.stdout == "half\n" && cut.stderr.contains("MAX_TOKENS"), "{cut:?}");
    assert_eq!(provider.traffic().received, 3);
}

#[test]
fn a_retry_is_announced_and_its_lost_text_is_not_the_answer() {
    let (_provider, world) = world();

    let output = world.headless([script("t", [Reply::text("once").after([Fault::Truncate])])]).success();

    assert!(output.stdout == "once\n" && output.stderr.starts_with("troupe: retrying in "), "{output:?}");
}

#[test]
fn an_answer_that_cannot_be_written_is_a_failure() {
    let (_provider, world) = world();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);

    let output = world.profile("headless").arg("hi").stdout(writer).stderr(Stdio::piped()).output().unwrap();

    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write"));
}

#[test]
fn a_stored_session_takes_another_task_in_its_own_workspace_only() {
    let (provider, world) = world();
    world.headless([script("first", [Reply::text("one")])]).success();
    let log = world.root_log();

    let elsewhere =
        Process::spawn(world.profile("headless").current_dir(world.root()).args(["--session-id", log.id(), "x"]));
    assert!(elsewhere.wait().exits(1).stderr.contains(world.workspace().to_str().unwrap()));
    let task = script("second", [Reply::text("two").after([Fault::status(400)])]);
    assert_eq!(world.headless(["--session-id", log.id(), &task]).exits(1).stdout, "\n", "no stale answer");
    let task = script("third", [Reply::text("three")]);
    assert_eq!(
        world.headless(["--model", "openai/other", "--session-id", log.id(), &task]).success().stdout,
        "three\n"
    );

    let request = provider.last_request();
    assert_eq!((request.texts(Role::Assistant), request.model.as_str()), (vec!["one"], "other"));
}

#[test]
fn it_waits_for_subagents_and_the_turns_that_they_start() {
    let (provider, world) = world();
    let child = script("child", [Reply::text("found").held("go")]);
    let spawn = Reply::call("subagent", json!({"description": "look", "prompt": child}));
    let run = world.spawn_headless(["--json", &script("root", [spawn, Reply::text("sent"), Reply::text("all done")])]);

    run.wait_stdout("turn_end");
    provider.open("go");

    assert_eq!(run.wait().success().json_lines().pop(), Some(json!({"type": "final", "text": "all done"})));
    let child = world.logs().pop().unwrap();
    assert!(world.headless(["--session-id", child.id(), "x"]).exits(1).stderr.contains("subagent"));
}

#[test]
fn it_waits_for_a_goals_rounds_and_fails_if_they_run_out() {
    let (provider, world) = world();
    let goal = Reply::call("create_goal", json!({"objective": "never enough", "max_goal_rounds": 2}));

    let output = world.headless([script("t", [goal])]).exits(1);

    assert!(output.stderr.contains("GOAL_BLOCKED"), "{output:?}");
    assert_eq!(provider.traffic().received, 4);
}

#[test]
fn an_output_schema_makes_the_answer_json_and_its_absence_a_failure() {
    let (_provider, world) = world();
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    world.write("schema.json", format!("\u{feff}{schema:#}").replace('\n', "\r\n"));
    let run = |task: &str| world.headless(["--output-schema", "schema.json", task]);

    assert_eq!(run(&script("t", [Reply::call("structured_output", json!({"n": 7}))])).success().stdout, "{\"n\":7}\n");
    assert!(run("just talk").exits(1).stderr.contains("NO_STRUCTURED_OUTPUT"));
}

#[test]
fn a_signal_leaves_the_turn_open_and_says_how_to_resume() {
    for (signal, code) in [(Signal::TERM, 143), (Signal::INT, 130)] {
        let (_provider, world) = world();
        let run = world.spawn_headless([script("t", [Reply::text("half").reasoning("thinking").held("never")])]);
        run.wait_stderr("thinking");

        run.signal(signal);

        let (output, log) = (run.wait().exits(code), world.root_log());
        assert!(output.stderr.ends_with(&format!("troupe resume {}\n", log.id())), "{output:?}");
        assert!(log.types().contains(&"turn/start") && !log.types().contains(&"turn/end"), "{:?}", log.types());
    }
}

#[test]
fn a_signal_ends_the_wait_for_stdin() {
    let (_provider, world) = world();
    let (reader, mut writer) = std::io::pipe().unwrap();
    let run = Process::spawn(world.profile("headless").stdin(reader));
    // More than a pipe holds, so this returns only once the run is reading.
    writer.write_all(&vec![b'x'; 2 << 20]).unwrap();

    run.signal(Signal::TERM);

    run.wait().exits(143);
}

#[cfg(target_os = "linux")]
#[test]
fn a_terminal_gets_progress_and_no_escape_code_from_the_model() {
    let (_provider, mut world) = world();
    let evil = "\u{1b}]0;title\u{7}";
    let replies = [Reply::call("read", json!({"file_path": evil})).reasoning(evil), Reply::text(format!("bye{evil}"))];
    world.set_env("TROUPE", env!("CARGO_BIN_EXE_troupe")).set_env("TASK", script("t", replies));

    // util-linux's `script` gives the command a terminal.
    let mut command = world.program("script");
    command.args(["--quiet", "--return", "--command", r#""$TROUPE" headless "$TASK""#, "/dev/null"]);
    let screen = Process::spawn(&mut command).wait().success().stdout;

    assert!(!screen.contains(['\u{1b}', '\u{7}']), "{screen:?}");
    assert!(
        screen.contains(r"· read \u{1b}]0;title") && screen.trim_end().ends_with(r"bye\u{1b}]0;title\u{7}"),
        "{screen}"
    );
}
