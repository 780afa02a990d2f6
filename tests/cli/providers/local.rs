//! Servers that would cut the prompt or drop the tools, unless they are asked first.

use serde_json::{Value, json};
use troupe_lab::{Fault, Provider, Reply, Wire, World, script};

use super::{WIRES, world};

fn props(window: u64, takes_tools: bool) -> Value {
    json!({"default_generation_settings": {"n_ctx": window}, "chat_template_caps": {"supports_tools": takes_tools}})
}

fn show(provider: &Provider, parameters: &str, trained: u64, capabilities: &[&str]) {
    let info = json!({"general.architecture": "qwen3", "qwen3.context_length": trained});
    let shown = json!({"parameters": parameters, "model_info": info, "capabilities": capabilities});
    provider.serve_page("/api/show", 200, shown);
}

fn logged_window(world: &World) -> Value {
    world.root_log().data("request/context")[0]["contextWindow"].clone()
}

#[test]
fn llama_servers_window_is_known_before_the_first_request_and_asked_for_once() {
    for route in WIRES.into_iter().chain(["deepseek-official"]) {
        let (provider, mut world) = world();
        provider.serve_page("/props", 200, props(40_000, true));
        world.set_env("TROUPE_CONTEXT_WINDOW", "900000");
        let task = script("t", [Reply::bash("true"), Reply::text("ok")]);
        world.headless(["--model", &format!("{route}/mock"), &task]).success();

        assert_eq!(logged_window(&world), 40_000, "{route}");
        assert_eq!(world.root_log().data("request/header")[0]["header"]["config"]["maxTokens"], 20_000, "{route}");
        assert_eq!(provider.traffic().pages, ["/props"], "{route}");
    }
}

#[test]
fn a_template_without_tools_stops_the_turn_until_the_server_is_mended() {
    let (provider, world) = world();
    provider.serve_page("/props", 200, json!({"role": "router"}));
    provider.serve_page("/props?model=mock", 200, props(40_000, false));
    for route in WIRES {
        let stderr = world.headless(["--model", &format!("{route}/mock"), "hi"]).exits(1).stderr;
        assert!(stderr.contains("--chat-template-file"), "{stderr}");
    }
    let sdk = world.sdk();
    let prompt = json!({"sessionId": "s", "model": "openai/mock", "contentBlocks": [{"type": "text", "text": "hi"}]});
    sdk.call("session/prompt", prompt.clone());
    assert_eq!(sdk.wait_turns("s", 1)[0], "error");
    assert_eq!(provider.traffic().received, 0);

    provider.serve_page("/props?model=mock", 200, props(40_000, true));
    sdk.call("session/prompt", prompt);
    assert_eq!(sdk.wait_turns("s", 2)[1], "completed");
    sdk.shutdown();
}

#[test]
fn a_server_that_is_still_loading_is_asked_again() {
    for (status, body) in [(503, r#"{"error":{"message":"Loading model"}}"#), (502, "Bad Gateway")] {
        let (provider, world) = world();
        provider.serve_page("/props", status, body);
        let run = world.spawn_headless([script("t", [Reply::bash("true").held("loaded"), Reply::text("ok")])]);
        provider.wait_held(1);
        provider.serve_page("/props", 200, props(40_000, false));
        provider.open("loaded");
        assert!(run.wait().exits(1).stderr.contains("--chat-template-file"));
    }
}

#[test]
fn ollama_is_asked_for_the_window_that_troupe_counts_on() {
    for (suffix, variable, parameters, trained, window) in [
        ("/v1", "", "", 262_144, 32_768),
        ("", "", "", 30_000, 30_000),
        ("/", "", "stop \"x\"\nnum_ctx      50000", 262_144, 50_000),
        ("/api", "64000", "num_ctx      50000", 262_144, 64_000),
        ("/v1/", "64000", "", 40_000, 40_000),
    ] {
        let (provider, mut world) = world();
        show(&provider, parameters, trained, &["tools"]);
        world.set_env("OLLAMA_BASE_URL", provider.url() + suffix).set_env("OLLAMA_CONTEXT_LENGTH", variable);
        world.patch("- {id: llm-pi-ai, config: {providers: {ollama: {reasoningEffort: high}}}}");
        world.headless(["--model", "ollama/qwen3", "hi"]).success();

        let (request, body) = (provider.last_request(), provider.last_request().json());
        assert_eq!((request.path.as_str(), &body["truncate"], body.get("think")), ("/api/chat", &json!(false), None));
        assert_eq!([&body["options"]["num_ctx"], &logged_window(&world)], [window, window]);
    }
}

#[test]
fn ollama_is_recognised_behind_any_route() {
    for route in WIRES {
        let (provider, world) = world();
        provider.serve_page("/props", 404, "404 page not found");
        provider.serve_page("/", 200, "Ollama is running");
        world.headless(["--model", &format!("{route}/qwen3"), "hi"]).success();
        assert_eq!(provider.last_request().wire, Wire::Ollama, "{route}");
    }
}

#[test]
fn what_ollama_lacks_is_named_with_the_remedy() {
    let (provider, world) = world();
    let stderr = || world.headless(["--model", "ollama/qwen3", "hi"]).exits(1).stderr;
    provider.begin_outage(Fault::body(404, r#"{"error":"model 'qwen3' not found"}"#));
    assert!(stderr().contains("ollama pull qwen3"));
    show(&provider, "", 40_000, &["completion"]);
    assert!(stderr().contains("cannot call tools"));
}

#[test]
fn a_proxy_that_hides_ollamas_own_api_still_works() {
    let (provider, world) = world();
    provider.serve_page("/api/chat", 404, "Not Found");
    let stderr = world.headless(["--model", "ollama/qwen3", "hi"]).success().stderr;
    assert_eq!(provider.last_request().path, "/v1/chat/completions");
    assert!(stderr.contains("OLLAMA_CONTEXT_LENGTH"), "{stderr}");
}

#[test]
fn lm_studio_gives_the_window_that_a_model_was_loaded_with() {
    let (provider, mut world) = world();
    let model = json!({"state": "loaded", "loaded_context_length": 40_000, "max_context_length": 131_072});
    provider.serve_page("/api/v0/models/org/m", 200, model);
    world.set_env("LMSTUDIO_BASE_URL", provider.url()).headless(["--model", "lmstudio/org/m", "hi"]).success();
    assert_eq!((logged_window(&world), provider.last_request().path.as_str()), (json!(40_000), "/v1/chat/completions"));
}

#[test]
fn only_the_answer_is_printed_when_a_server_sends_tags_in_one_json_body() {
    for content in ["<think>Let me see.</think>\n\nFix the typo", "Let me see.\n</think>\n\nFix the typo"] {
        let (provider, world) = world();
        provider.serve_page("/v1/chat/completions", 200, json!({"choices": [{"message": {"content": content}}]}));
        assert_eq!(world.headless(["--model", "openai-compatible/m", "hi"]).success().stdout, "Fix the typo\n");
    }
}

#[test]
fn an_answer_about_a_closing_tag_is_printed_whole() {
    for (task, answer) in [
        ("hi", "The parser stops at this line:\n</think>\n\nRemove it."),
        ("hi", "It is fixed.\n</think> is now skipped."),
        ("hi", "Here it is.\n\n</think>\n\nThat ends a thought."),
        ("Where does </think> go?", "After the last sentence.\n</think>\n\nLike so."),
    ] {
        let (provider, world) = world();
        provider.serve_page("/v1/chat/completions", 200, json!({"choices": [{"message": {"content": answer}}]}));
        assert_eq!(world.headless(["--model", "openai-compatible/m", task]).success().stdout.trim_end(), answer);
    }
}

#[test]
fn ollamas_own_window_is_raised_and_never_lowered() {
    for (loaded, own, window) in
        [("qwen3:latest", 4096, 32_768), ("qwen3:latest", 131_072, 131_072), ("other", 131_072, 32_768)]
    {
        let (provider, world) = world();
        show(&provider, "", 262_144, &["tools"]);
        provider.serve_page("/api/ps", 200, json!({"models": [{"name": loaded, "context_length": own}]}));
        world.headless(["--model", "ollama/qwen3", "hi"]).success();
        assert_eq!(provider.last_request().json()["options"]["num_ctx"], window);
        assert_eq!(provider.traffic().pages.contains(&"/api/generate".to_owned()), loaded == "other");
    }
}
