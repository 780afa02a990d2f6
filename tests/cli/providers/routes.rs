use serde_json::json;
use troupe_lab::{Call, Fault, Reply, Usage, script};

use super::{ROUTES, WIRES, retried, world};

#[test]
fn every_route_runs_a_tool_turn_and_gets_its_reasoning_back() {
    for route in ROUTES {
        let (provider, world) = world();
        world.write("note", "forty-two");
        let usage = Usage { input: 10, output: 7, cache_read: 64, cache_write: 0 };
        let read = Reply::call("read", json!({"file_path": "note"})).reasoning("peek first").full_usage(usage);
        let task = script("t", [read, Reply::text("$RESULT")]);

        let output = world.headless(["--model", &format!("{route}/mock"), &task]).success();

        assert!(output.stdout.contains("forty-two"), "{route}");
        let (first, second) = (provider.request("t", 0), provider.request("t", 1));
        let mentions = |bytes: &[u8]| String::from_utf8_lossy(bytes).matches("peek first").count();
        assert!(mentions(&second.bytes) > mentions(&first.bytes), "{route} got no reasoning back");
        assert!(second.bytes.starts_with(&first.bytes[..first.bytes.len() - 4]), "{route}: the prefix changed");
        let counted = json!(troupe::messages::llm::Usage::new(10, 7, 64, 0));
        assert_eq!(world.root_log().data("assistant/message")[0]["usage"], counted, "{route}");
        assert_eq!(provider.traffic().connections, 1, "{route} did not keep its connection");
    }
}

#[test]
fn a_request_carries_no_identifier() {
    let (provider, world) = world();
    world.headless([script("t", [Reply::text("hi")])]).success();
    let request = provider.last_request();
    let mut headers: Vec<_> = request.headers.iter().map(|(name, _)| name.as_str()).collect();
    headers.sort_unstable();
    assert_eq!(
        headers,
        ["accept", "anthropic-version", "content-length", "content-type", "host", "user-agent", "x-api-key"]
    );
    assert!(!String::from_utf8_lossy(&request.bytes).contains(world.root_log().id()));
}

#[test]
fn broken_arguments_and_bad_ids_do_not_end_a_turn() {
    for route in WIRES {
        let (provider, world) = world();
        let calls = Reply::calls([Call::raw("read", r#"{"file_path":"#).id(""), Call::raw("no.such", "{}").id("x:1")]);
        world.headless(["--model", &format!("{route}/mock"), &script("t", [calls, Reply::text("ok")])]).success();
        assert_eq!(provider.request("t", 1).results().len(), 2, "{route}");
    }
}

#[test]
fn a_session_moves_from_one_provider_to_another() {
    let (provider, world) = world();
    world.write("note", "forty-two");
    let sdk = world.sdk();
    for (turn, route) in ["anthropic", "openai", "openai-compatible", "deepseek-official"].into_iter().enumerate() {
        let read = Reply::call("read", json!({"file_path": "note"})).reasoning(format!("thought {turn}"));
        let text = script(route, [read, Reply::text("ok")]);
        let blocks = json!([{"type": "text", "text": text}]);
        let prompt = json!({"sessionId": "s", "model": format!("{route}/mock"), "contentBlocks": blocks});
        sdk.call("session/prompt", prompt);
        assert_eq!(sdk.wait_turns("s", turn + 1)[turn], "completed");

        let opening = provider.request(route, 0);
        assert_eq!(opening.results().len(), turn);
        assert!(!String::from_utf8_lossy(&opening.bytes).contains("signed:"), "{route} got a foreign signature");
    }
    sdk.shutdown();
}

#[test]
fn a_patch_adds_a_provider_and_overrides_the_table() {
    let (provider, mut world) = world();
    world.set_env("OWN_KEY", "own-secret-key").patch(format!(
        "- id: llm-pi-ai
  config:
    providers:
      own:
        api: openai-completions
        baseURL: {}/gateway/?version=2
        apiKeyEnv: OWN_KEY
        displayName: A key of dsh's
        headers: {{x-team: blue}}
        compat: {{maxTokensField: max_completion_tokens, supportsStore: false}}
        models: [{{id: org/big, contextWindow: 50000, maxTokens: 900, price: {{input: 1, output: 2}}}}]
",
        provider.url()
    ));
    world.headless(["--model", "own/org/big", "--max-cost", "1", &script("t", [Reply::text("hi")])]).success();

    let request = provider.last_request();
    assert!(request.path.starts_with("/gateway/chat/completions"), "{}", request.path);
    assert_eq!(
        [request.header("authorization"), request.header("x-team")],
        [Some("Bearer own-secret-key"), Some("blue")]
    );
    assert_eq!((request.model.as_str(), &request.json()["max_completion_tokens"]), ("org/big", &json!(900)));
    assert_eq!(world.root_log().data("request/context")[0]["contextWindow"], 50_000);
}

#[test]
fn a_misspelt_provider_is_refused_with_the_real_ones() {
    let (provider, world) = world();
    let output = world.headless(["--model", "antropic/claude", "hi"]).exits(1);
    assert!(output.stderr.contains("no provider `antropic`; use anthropic"), "{}", output.stderr);
    assert!(world.headless(["--model", "anthropic", "hi"]).exits(1).stderr.contains("anthropic/<model>"));
    assert_eq!(provider.traffic().received, 0);
}

#[test]
fn a_limit_or_fallback_for_a_misspelt_provider_is_pointed_out() {
    let (_provider, mut world) = world();
    world.patch("- {id: llm, config: {limits: {deepseek: {maxConcurrent: 1}, '*': {}}}}");
    world.patch("- {id: llm-retry, config: {fallbacks: {openai: olama/qwen3}}}");
    let stderr = world.headless(["hi"]).success().stderr;
    assert!(stderr.contains("no provider `deepseek`") && stderr.contains("no provider `olama`"), "{stderr}");
    assert_eq!(stderr.matches("no provider").count(), 2, "{stderr}");
}

#[test]
fn a_prompt_that_ollama_cut_short_is_pointed_out() {
    for (read, warned) in [(100, true), (100_000, false)] {
        let (_provider, world) = world();
        let task = script("t", [Reply::text("hi").usage(read, 1)]);
        let stderr = world.headless(["--model", "ollama/mock", &task]).success().stderr;
        assert_eq!(stderr.contains("OLLAMA_CONTEXT_LENGTH"), warned, "{stderr}");
    }
}

#[test]
fn the_cap_is_lowered_when_only_prompt_and_cap_together_overflow() {
    let (provider, world) = world();
    let overflow = "This model's maximum context length is 1000000 tokens. \
                    However, you requested 1016000 tokens (760000 in the messages, 256000 in the completion).";
    world.headless([script("t", [Reply::text("hi").after([Fault::message(400, overflow)])])]).success();

    let caps: Vec<_> = provider.requests().iter().map(|request| request.json()["max_tokens"].clone()).collect();
    assert_eq!(caps, [256_000, 240_000]);
    assert!(retried(&world).is_empty() && world.root_log().data("compaction/start").is_empty());
}
