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
        // Ollama does not say what it had cached.
        let cached = if route == "ollama" { 0 } else { 64 };
        let counted = json!(troupe::messages::llm::Usage::new(74 - cached, 7, cached, 0));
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
fn a_refused_signature_is_left_out_from_then_on() {
    for (route, refusal) in [
        ("anthropic", "messages.1.content.0: Invalid `signature` in `thinking` block"),
        ("openai", "The encrypted content could not be verified."),
    ] {
        let (provider, world) = world();
        let step = |thought: &str| Reply::bash("true").reasoning(thought);
        let replies = [step("stale"), step("fresh").after([Fault::message(400, refusal)]), Reply::text("ok")];
        world.headless(["--model", &format!("{route}/mock"), &script("t", replies)]).success();

        let signed = provider.requests().into_iter().map(|request| {
            ["signed:stale", "signed:fresh"]
                .map(|signature| String::from_utf8_lossy(&request.bytes).contains(signature))
        });
        assert_eq!(Vec::from_iter(signed), [[false, false], [true, false], [false, false], [false, true]], "{route}");
    }
}

#[test]
fn ids_that_a_server_refuses_are_replaced() {
    let (provider, world) = world();
    let refusal = Fault::message(400, "Tool call id was call_1 but must be a-z, A-Z, 0-9, with a length of 9.");
    let replies = [Reply::calls([Call::bash("true").id("call_1")]), Reply::text("ok").after([refusal])];
    world.headless(["--model", "openai-compatible/local", &script("t", replies)]).success();
    assert_eq!(provider.last_request().messages[1].calls[0].id.len(), 9);
    assert_eq!(world.root_log().data("tool/call")[0]["callId"], "call_1");
}

#[test]
fn extra_fields_go_into_the_body() {
    let (provider, mut world) = world();
    world.patch(
        "- id: llm-pi-ai
  config:
    providers:
      openrouter:
        reasoningEffort: low
        extraBody: {provider: {zdr: true, sort: price}, reasoning: {exclude: true}, stream_options: null}
        modelOverrides: {a/b: {extraBody: {provider: {sort: latency}}}}
",
    );
    world.headless(["--model", "openrouter/a/b", "hi"]).success();
    let body = provider.last_request().json();
    assert_eq!(body["provider"], json!({"zdr": true, "sort": "latency"}));
    assert_eq!((&body["reasoning"], body.get("stream_options")), (&json!({"effort": "low", "exclude": true}), None));

    world.patch("- {id: llm-deepseek, config: {extraBody: {messages: []}}}");
    assert!(world.headless(["hi"]).exits(1).stderr.contains("must not hold `messages`"));
}

#[test]
fn each_hosted_route_has_its_variables_path_and_header() {
    for (route, key, url, path, header) in [
        ("gemini", "GEMINI_API_KEY", "GEMINI_BASE_URL", "/chat/completions", "authorization"),
        ("azure", "AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", "/openai/v1/responses", "authorization"),
        ("foundry", "ANTHROPIC_FOUNDRY_API_KEY", "ANTHROPIC_FOUNDRY_BASE_URL", "/anthropic/v1/messages", "x-api-key"),
        ("bedrock", "AWS_BEARER_TOKEN_BEDROCK", "BEDROCK_BASE_URL", "/anthropic/v1/messages", "authorization"),
        ("vertex", "VERTEX_ACCESS_TOKEN", "VERTEX_BASE_URL", "/chat/completions", "authorization"),
    ] {
        let (provider, mut world) = world();
        let arguments = ["--model", &format!("{route}/mock"), &script("t", [Reply::bash("env"), Reply::text("ok")])];
        assert!(world.set_env(url, provider.url()).headless(arguments).exits(1).stderr.contains(key), "{route}");
        world.set_env(key, "the-key-of-this-route").headless(arguments).success();
        let request = provider.last_request();
        assert_eq!(request.path, path);
        assert!(request.header(header).is_some_and(|value| value.ends_with("the-key-of-this-route")), "{route}");
        assert!(!request.results()[0].contains("the-key-of-this-route"), "{route}: a command saw the key");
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

#[test]
fn an_own_provider_that_shares_a_services_name_gets_neither_its_key_nor_its_wire() {
    for name in ["azure", "bedrock", "groq"] {
        let (provider, mut world) = world();
        let settings = json!({"providers": {name: {"baseURL": provider.url()}}});
        world.set_env("GROQ_API_KEY", "the-key-of-groq").patch(format!("- {{id: llm-pi-ai, config: {settings}}}"));
        world.headless(["--model", &format!("{name}/mock"), "hi"]).success();
        let request = provider.last_request();
        assert_eq!((request.path.as_str(), request.header("authorization")), ("/chat/completions", None), "{name}");
    }
}
