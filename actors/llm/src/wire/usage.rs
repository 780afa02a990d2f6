//! The parts of a reply's usage that several wires share.

use serde::Deserialize;
use serde_json::Value;
use troupe_messages::llm::Usage;

#[derive(Default, Deserialize)]
pub(super) struct CacheCounts {
    pub(super) cached_tokens: Option<u64>,
    cache_write_tokens: Option<u64>,
}

impl CacheCounts {
    /// OpenAI's input count includes the cached tokens, and ours does not.
    pub(super) fn usage(&self, input: Option<u64>, output: Option<u64>) -> Usage {
        let read = self.cached_tokens.unwrap_or(0);
        let written = self.cache_write_tokens.unwrap_or(0);
        Usage::new(input.unwrap_or(0).saturating_sub(read).saturating_sub(written), output.unwrap_or(0), read, written)
    }
}

/// What a gateway such as OpenRouter says that a request cost. Others give these names other shapes.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Charge {
    cost: Value,
    cost_details: Value,
    is_byok: Value,
}

impl Charge {
    pub(super) fn on(&self, usage: Usage) -> Usage {
        let Some(cost) = self.cost.as_f64().filter(|cost| *cost >= 0.0) else { return usage };
        // With the user's own key at the provider behind it, the gateway's cost is only its fee.
        let upstream = self.cost_details["upstream_inference_cost"].as_f64().filter(|_| self.is_byok == true);
        usage.costing(cost + upstream.unwrap_or(0.0))
    }
}
