//! What requests use, and what that costs.

use std::ops::AddAssign;

use derive_new::new;
use serde::{Deserialize, Serialize};

/// Tokens of one or more requests. The kinds do not overlap: `input_tokens` leaves out cached ones.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
#[non_exhaustive]
pub struct Usage {
    /// Input that did not involve the provider's cache.
    pub input_tokens: u64,
    /// Output, reasoning included.
    pub output_tokens: u64,
    /// Input that the provider had cached.
    pub cache_read_tokens: u64,
    /// Input that the provider put in its cache.
    pub cache_write_tokens: u64,
    /// The sum of the four.
    pub total_tokens: u64,
}

impl Usage {
    /// These counts, and their total.
    pub fn new(input_tokens: u64, output_tokens: u64, cache_read_tokens: u64, cache_write_tokens: u64) -> Self {
        let total_tokens =
            [output_tokens, cache_read_tokens, cache_write_tokens].into_iter().fold(input_tokens, u64::saturating_add);
        Self { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, total_tokens }
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        *self = Self::new(
            self.input_tokens.saturating_add(more.input_tokens),
            self.output_tokens.saturating_add(more.output_tokens),
            self.cache_read_tokens.saturating_add(more.cache_read_tokens),
            self.cache_write_tokens.saturating_add(more.cache_write_tokens),
        );
    }
}

/// US dollars per million tokens.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, schemars::JsonSchema, new)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Price {
    /// For input that does not involve the cache.
    pub input: f64,
    /// For output, reasoning included.
    pub output: f64,
    /// Default: as `input`.
    #[new(default)]
    pub cache_read: Option<f64>,
    /// Default: as `input`.
    #[new(default)]
    pub cache_write: Option<f64>,
}

impl Price {
    /// What `usage` costs, in US dollars.
    pub fn of(&self, usage: &Usage) -> f64 {
        let parts = [
            (usage.input_tokens, self.input),
            (usage.output_tokens, self.output),
            (usage.cache_read_tokens, self.cache_read.unwrap_or(self.input)),
            (usage.cache_write_tokens, self.cache_write.unwrap_or(self.input)),
        ];
        parts.iter().map(|(tokens, price)| *tokens as f64 * price / 1e6).sum()
    }
}
