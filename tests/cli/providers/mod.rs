//! Providers over HTTP: routes, keys, retries and the shared scheduler.

mod access;
mod local;
mod models;
mod retries;
mod routes;

use troupe_lab::World;

use crate::world;

const ROUTES: [&str; 6] = ["deepseek-official", "anthropic", "openai", "openai-compatible", "ollama", "openrouter"];
/// One route for each wire.
const WIRES: [&str; 3] = ["anthropic", "openai", "openai-compatible"];

/// Makes retries prompt. `more` is further config of `llm-retry`.
fn retry_promptly(world: &mut World, more: &str) {
    world.patch(format!("- {{id: llm-retry, config: {{retryPolicy: {{backoff: {{initialDelayMs: 1}}}}, {more}}}}}"));
}

/// The code of each failure that was retried.
fn retried(world: &World) -> Vec<String> {
    let log = world.root_log();
    log.data("llm/retry").iter().map(|retry| retry["failure"]["code"].as_str().unwrap_or("").to_owned()).collect()
}
