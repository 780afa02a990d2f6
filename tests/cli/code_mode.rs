//! `run_code`, with real tools behind it.

use serde_json::{Value, json};
use troupe_lab::{Provider, Reply, World, script};

fn world() -> (Provider, World) {
    let (provider, mut world) = crate::world();
    world.set_env("DSH_TOOLS_MODE", "ptc");
    (provider, world)
}

fn run_code(code: &str) -> Reply {
    Reply::call("run_code", json!({"code": code, "description": "Try it"}))
}

/// What the model was told of each call.
fn results(provider: &Provider, world: &World, calls: impl IntoIterator<Item = Reply>) -> Vec<String> {
    world.headless([script("code", calls.into_iter().chain([Reply::text("done")]))]).success();
    provider.last_request().results().into_iter().map(str::to_owned).collect()
}

#[test]
fn a_script_calls_tools_and_each_call_is_logged() {
    let (provider, world) = world();
    world.write("a.txt", "één\n");
    let code =
        "const [file, found] = await Promise.all([tools.read({file_path: 'a.txt'}), tools.glob({pattern: '*.txt'})]);
                console.log('has it:', file.text.includes('één'), {lines: file.totalLines});
                tools.write({file_path: 'b.txt', content: 'not awaited'});
                return {found: found.paths.length};";

    assert_eq!(results(&provider, &world, [run_code(code)]), ["has it: true {\"lines\":1}\n{\n  \"found\": 1\n}"]);

    assert_eq!(world.read("b.txt"), "not awaited");
    let (first, last) = (provider.request("code", 0), provider.last_request());
    assert_eq!((&first.tools, &first.json()["tools"]), (&vec!["run_code".to_owned()], &last.json()["tools"]));
    assert!(first.json()["tools"].to_string().contains("read(args: {"));
    let log = world.root_log();
    let outer = &log.data("tool/call")[0]["callId"];
    let started = log.data("tool/ptc-dispatch-start");
    assert_eq!(started.iter().map(|call| &call["name"]).collect::<Vec<_>>(), ["read", "glob", "write"]);
    let id = format!("{}:ptc:3", outer.as_str().unwrap_or_default());
    let arguments = json!({"file_path": "b.txt", "content": "not awaited"});
    let expected =
        json!({"rootCallId": outer, "parentCallId": outer, "subCallId": id, "name": "write", "arguments": arguments});
    assert_eq!(started[2], &expected);
    assert_eq!(log.data("tool/ptc-dispatch").iter().map(|call| &call["isError"]).collect::<Vec<_>>(), [false; 3]);
}

#[test]
fn policy_holds_for_a_script_as_for_the_model() {
    let (provider, mut world) = world();
    world.set_env("DSH_PERMISSION_MODE", "read-only");
    let code = "const calls = [tools.write({file_path: 'no', content: ''}), tools.absent(), tools.run_code({}), tools.read({})];
                return (await Promise.allSettled(calls)).map((call) => call.reason.code).join()";

    let codes = results(&provider, &world, [run_code(code)]);

    assert_eq!(codes, ["FS_SANDBOX_DENIED,UNKNOWN_TOOL,UNKNOWN_TOOL,INVALID_ARGS"]);
    assert!(!world.path("no").exists());
}

#[test]
fn a_broken_script_fails_alone_and_says_why() {
    let (provider, mut world) = world();
    world.patch("- {id: ptc-runtime, config: {maxOldGenerationSizeMb: 16, maxOutputBytes: 1000, maxPendingCalls: 5}}");
    let hurried = |code| Reply::call("run_code", json!({"code": code, "description": "Hang", "timeoutMs": 200}));
    let cases = [
        (run_code("console.log('so far');\nthrow new Error('boom')"), "Error: boom (line 2)\nso far"),
        (run_code("const a: number = 1"), "SyntaxError"),
        (run_code("await new Promise(() => {})"), "can never happen"),
        (run_code("const f = () => f() + 1; f()"), "stack"),
        (run_code("const all = []; for (;;) all.push(new ArrayBuffer(1 << 20))"), "out of memory"),
        (run_code("for (;;) console.log('again')"), "over 1000 bytes"),
        (run_code("for (;;) tools.bash({command: 'sleep 0.2', description: 'Wait'})"), "calls were waiting"),
        (run_code("await import('fs')"), "fs"),
        (hurried("for (;;) try { for (;;); } catch {}"), "stopped after 200ms"),
        (hurried("await tools.bash({command: 'sleep 600', description: 'Wait'})"), "stopped after 200ms"),
    ];
    let (calls, reasons): (Vec<_>, Vec<_>) = cases.into_iter().unzip();

    let results = results(&provider, &world, calls);

    assert_eq!(results.len(), reasons.len());
    for (result, reason) in results.iter().zip(reasons) {
        assert!(result.starts_with("Error: ") && result.contains(reason), "no `{reason}` in: {result}");
    }
}

#[test]
fn endless_computing_is_stopped_however_it_is_written() {
    let (provider, mut world) = world();
    world.patch("- {id: ptc-runtime, config: {timeoutMs: 200}}");
    let chain = "const f = () => { Promise.resolve().then(f).catch(f) }; f(); await new Promise(() => {})";
    let swallowed = "for (;;) new Promise(() => { for (;;); })";

    let results = results(&provider, &world, ["for (;;);", "for (;;) await 0", chain, swallowed].map(run_code));

    assert_eq!(results, ["Error: the script was stopped after 200ms"; 4]);
}

#[test]
fn a_killed_script_has_its_call_on_disk_and_is_not_run_again() {
    let (provider, world) = world();
    let code = "await tools.bash({command: 'echo once >> effects; sleep 600', description: 'Act'})";
    let running = world.spawn_headless([script("code", [run_code(code), Reply::text("done")])]);
    world.wait_file("effects");
    running.kill();
    assert_eq!(world.root_log().data("tool/ptc-dispatch-start").len(), 1);

    world.run(["resume"]).success();

    assert_eq!(world.read("effects"), "once\n");
    assert!(provider.last_request().results()[0].contains("outcome is unknown"));
}

#[test]
fn a_cancel_ends_the_running_call_and_starts_no_other() {
    let (_provider, world) = world();
    let code = "await Promise.allSettled([tools.bash({command: 'echo on > began; sleep 600', description: 'Wait'}),
                                          tools.write({file_path: 'late', content: ''})])";
    let sdk = world.sdk();
    sdk.prompt("s", &script("code", [run_code(code)]));
    world.wait_file("began");

    sdk.call("session/cancel", json!({"sessionId": "s"}));
    sdk.call("session/wait", json!({"sessionId": "s"}));

    let log = world.root_log();
    let ended: Vec<&Value> = log.data("tool/ptc-dispatch").iter().map(|call| &call["name"]).collect();
    assert_eq!((ended, world.path("late").exists()), (vec![&json!("bash")], false));
}

#[test]
fn the_row_or_a_preset_turns_it_on_and_a_wrong_mode_is_named() {
    let (provider, mut world) = crate::world();
    let child = script("child", [run_code("return 'workflow' in tools"), Reply::text("$RESULT")]);
    let start = Reply::call("subagent", json!({"description": "Code", "prompt": child, "preset": "ptc"}));
    world.headless([script("root", [start, Reply::call("wait_agents", json!({}))])]).success();
    let child = provider.request("child", 1);
    assert_eq!((&child.tools, child.results()), (&vec!["run_code".to_owned()], vec!["false"]));
    assert!(!provider.request("root", 0).tools.contains(&"run_code".to_owned()));

    world.set_env("DSH_TOOLS_MODE", "code");
    assert!(world.headless(["hi"]).exits(1).stderr.contains("`native` or `ptc`"));

    world.patch("- {id: tools, config: {mode: ptc}}");
    assert_eq!(results(&provider, &world, [run_code("return 6 * 7")]), ["42"]);
}
