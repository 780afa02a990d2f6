//! What is known of models: their vendors, efforts, windows and prices.

use serde_json::{Value, json};
use troupe_lab::{Reply, World, script};

use super::world;

fn spent(world: &World) -> f64 {
    let cost = world.root_log().data("budget/spent").last().and_then(|spent| spent["cost"].as_f64());
    (cost.expect("the budget was charged") * 1e6).round() / 1e6
}

fn start_on(world: &mut World, provider: &str, more: &str) {
    world.patch(format!("- {{id: agent-default-model, config: {{provider: {provider}, model: mock, {more}}}}}"));
}

#[test]
fn a_bare_name_goes_to_its_vendor_or_names_the_key_that_it_lacks() {
    let (provider, mut world) = world();
    world.headless(["--model", "claude-opus-5-5", "hi"]).success();
    assert_eq!(world.root_log().data("request/context")[0]["provider"], "anthropic");

    world.unset_env("OPENAI_API_KEY");
    for (model, key) in [("gpt-6.2-sol", "OPENAI_API_KEY"), ("gemini-9-pro", "GEMINI_API_KEY")] {
        assert!(world.headless(["--model", model, "hi"]).exits(1).stderr.contains(key), "{model}");
    }
    assert_eq!(provider.traffic().received, 1);
}

#[test]
fn a_bare_name_stays_on_a_gateway_or_local_server_that_the_user_chose() {
    // Here `openai` has a base URL of the user's.
    for route in ["ollama", "openrouter", "openai-compatible", "openai"] {
        let (_provider, mut world) = world();
        start_on(&mut world, route, "");
        world.headless(["--model", "claude-opus-5-5", "hi"]).success();
        assert_eq!(world.root_log().data("request/context")[0]["provider"], route);
    }
}

/// With no key for them, nothing can be sent to the vendors' own addresses.
#[test]
fn a_vendors_own_service_is_not_sent_another_vendors_model() {
    let (_provider, mut world) = world();
    world.unset_env("DEEPSEEK_API_KEY").unset_env("DEEPSEEK_BASE_URL");
    for model in ["llama3:8b", "deepseek-official/claude-opus-5-5"] {
        assert!(world.headless(["--model", model, "hi"]).exits(1).stderr.contains("DeepSeek has no model"), "{model}");
    }
    start_on(world.unset_env("OPENAI_API_KEY").unset_env("OPENAI_BASE_URL"), "openai", "");
    world.headless(["--model", "claude-opus-5-5", "hi"]).success();
}

#[test]
fn an_effort_that_a_model_lacks_is_never_sent() {
    for (route, model, effort, field, sent) in [
        ("anthropic", "claude-opus-5-5", "off", "output_config", json!({"effort": "low"})),
        ("anthropic", "claude-haiku-5-5", "off", "thinking", json!({"type": "disabled"})),
        ("openai", "gpt-6.2-sol", "minimal", "reasoning", json!({"effort": "low"})),
        ("openai", "gpt-4.1-2025-04-14", "high", "reasoning", Value::Null),
        ("openrouter", "anthropic/claude-opus-5.5", "off", "reasoning", json!({"effort": "low"})),
    ] {
        let (provider, mut world) = world();
        start_on(&mut world, route, &format!("reasoningEffort: '{effort}'"));
        world.headless(["--model", &format!("{route}/{model}"), "hi"]).success();
        assert_eq!(provider.last_request().json()[field], sent, "{model}");
    }
}

#[test]
fn anthropic_is_asked_about_a_model_that_the_table_lacks() {
    let (provider, world) = world();
    provider.serve_page("/v1/models/claude-new-9", 200, json!({"max_input_tokens": 500_000, "max_tokens": 20_000}));
    world.headless(["--model", "claude-new-9", "hi"]).success();
    assert_eq!(world.root_log().data("request/context")[0]["contextWindow"], 500_000);
    assert_eq!(provider.last_request().json()["max_tokens"], 20_000);
}

#[test]
fn each_request_is_charged_at_the_tier_of_its_own_prompt() {
    let (_provider, mut world) = world();
    let price = "{input: 1, output: 2, longPrompt: {above: 1000, input: 10, output: 20}}";
    world.patch(format!("- {{id: llm-deepseek, config: {{modelOverrides: {{deepseek-flash: {{price: {price}}}}}}}}}"));
    let replies = [Reply::bash("true").usage(1000, 100), Reply::text("ok").usage(1001, 100)];
    world.headless(["--max-cost", "5", &script("t", replies)]).success();

    assert_eq!(spent(&world), 0.01321);
    let log = world.root_log();
    let costs: Vec<_> = log.data("assistant/message").iter().map(|it| it["usage"]["nanoDollars"].clone()).collect();
    assert_eq!(costs, [1_200_000, 12_010_000]);
}

#[test]
fn a_limit_on_money_works_for_the_flagships() {
    for model in ["claude-opus-5-6", "claude-haiku-5-5", "gpt-6.3-astra", "openrouter/anthropic/claude-sonnet-5.6"] {
        let (_provider, world) = world();
        world.headless(["--model", model, "--max-cost", "5", "hi"]).success();
        assert!(spent(&world) > 0.0, "{model}");
    }
}

#[test]
fn openrouters_listed_price_serves_until_it_reports_a_cost() {
    let (provider, world) = world();
    let pricing = json!({"prompt": "0.000001", "completion": "0.00001"});
    provider.serve_page("/v1/model/a/b", 200, json!({"data": {"context_length": 64_000, "pricing": pricing}}));
    world.headless(["--model", "openrouter/a/b", "--max-cost", "1", "hi"]).success();
    assert_eq!(
        (spent(&world), &world.root_log().data("request/context")[0]["contextWindow"]),
        (0.0002, &json!(64_000))
    );
}

#[test]
fn a_reported_cost_alone_keeps_a_limit_and_its_absence_is_an_error() {
    let (provider, world) = world();
    let arguments = ["--model", "openrouter/a/b", "--max-cost", "1", "hi"];
    let call = json!({"id": "a", "function": {"name": "bash", "arguments": r#"{"command":"true","description":"d"}"#}});
    let usage = json!({"prompt_tokens": 10, "completion_tokens": 1, "cost": 0.4});
    let reply = json!({"choices": [{"message": {"tool_calls": [call]}}], "usage": usage});
    provider.serve_page("/v1/chat/completions", 200, reply);
    assert!(world.headless(arguments).stderr.contains("$1.2000 of $1 is spent"));

    provider.serve_page("/v1/chat/completions", 200, json!({"choices": [{"message": {"content": "free?"}}]}));
    assert!(world.headless(arguments).exits(1).stderr.contains("did not say what its reply cost"));
}

#[test]
fn the_models_command_lists_access_windows_and_prices_and_sends_nothing() {
    let (provider, world) = world();
    let all = world.run(["models"]).success().stdout;
    let line = |start: &str| {
        let line = all.lines().find(|line| line.starts_with(start)).unwrap_or_default();
        line.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    assert_eq!(line("openai/gpt-6.2-sol "), "openai/gpt-6.2-sol 922000 $2 $10 $4 and $15 above 272000");
    assert!(line("anthropic ").ends_with("key from ANTHROPIC_API_KEY"), "{all}");
    assert!(line("gemini ").ends_with("no key; set GEMINI_API_KEY"), "{all}");
    assert!(line("lmstudio ").ends_with("needs no key") && !all.contains(World::KEY), "{all}");

    let found = world.run(["models", "--json", "Anthropic/claude-opus-5-5"]).success().json_lines();
    let model = json!({
        "id": "claude-opus-5-5", "contextWindow": 1_000_000, "efforts": ["low", "medium", "high", "xhigh", "max"],
        "price": {"input": 4.0, "output": 20.0, "cacheRead": 0.2, "cacheWrite": 5.0},
    });
    assert_eq!((found.len(), &found[0]["models"]), (1, &json!([model])));
    assert!(world.run(["models", "no-such"]).exits(1).stderr.contains("no-such"));
    assert_eq!(provider.traffic().connections, 0);
}

#[test]
fn reasoning_that_only_the_total_counts_is_charged_as_output() {
    let (provider, mut world) = world();
    let usage = json!({"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 6000});
    let reply = json!({"choices": [{"message": {"content": "ok"}}], "usage": usage});
    provider.serve_page("/chat/completions", 200, reply);
    world.set_env("XAI_BASE_URL", provider.url()).set_env("XAI_API_KEY", "the-key-of-xai");
    world.patch("- {id: llm-pi-ai, config: {providers: {xai: {models: [{id: m, price: {input: 1, output: 10}}]}}}}");
    world.headless(["--model", "xai/m", "--max-cost", "5", "hi"]).success();
    assert_eq!(spent(&world), 0.051);
}
