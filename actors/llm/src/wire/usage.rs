//! Reads each wire's token counts, and the cost that a gateway adds to them.

use serde_json::Value;
use troupe_messages::llm::Usage;

pub(super) fn of_chat(counts: &Value) -> Usage {
    let input = count(&counts["prompt_tokens"]);
    let cache = &counts["prompt_tokens_details"];
    let read = count(&counts["prompt_cache_hit_tokens"]).max(count(&cache["cached_tokens"]));
    // Gemini and xAI charge for reasoning as output, but count it only in the total.
    let after_prompt = if input > 0 { count(&counts["total_tokens"]).saturating_sub(input) } else { 0 };
    let output = count(&counts["completion_tokens"]).max(after_prompt);
    with_cost(counts, openai(input, output, read, count(&cache["cache_write_tokens"])))
}

pub(super) fn of_responses(counts: &Value) -> Usage {
    let [read, written] =
        ["cached_tokens", "cache_write_tokens"].map(|key| count(&counts["input_tokens_details"][key]));
    with_cost(counts, openai(count(&counts["input_tokens"]), count(&counts["output_tokens"]), read, written))
}

/// Counts are totals so far, and an event may give only some. The others stay as they are `known`.
pub(super) fn of_messages(counts: &Value, known: Usage) -> Usage {
    let latest = |key: &str, known| if count(&counts[key]) > 0 { count(&counts[key]) } else { known };
    let usage = Usage::new(
        latest("input_tokens", known.input_tokens),
        latest("output_tokens", known.output_tokens),
        latest("cache_read_input_tokens", known.cache_read_tokens),
        latest("cache_creation_input_tokens", known.cache_write_tokens),
    );
    with_cost(counts, usage)
}

pub(super) fn count(number: &Value) -> u64 {
    number.as_f64().unwrap_or_default() as u64
}

/// OpenAI's input count includes the cached tokens, and ours does not.
fn openai(input: u64, output: u64, read: u64, written: u64) -> Usage {
    Usage::new(input.saturating_sub(read).saturating_sub(written), output, read, written)
}

/// Adds what a gateway such as OpenRouter says that the request cost.
fn with_cost(counts: &Value, usage: Usage) -> Usage {
    let Some(cost) = counts["cost"].as_f64().filter(|cost| *cost >= 0.0) else { return usage };
    // With the user's own key at the provider behind it, the gateway's cost is only its fee.
    let upstream = counts["cost_details"]["upstream_inference_cost"].as_f64().filter(|_| counts["is_byok"] == true);
    usage.costing(cost + upstream.unwrap_or(0.0))
}
