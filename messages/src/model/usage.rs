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
    /// The cost in billionths of a US dollar, where the counts do not tell it: a gateway reported it, or the rates
    /// depend on the prompt's length. A sum has one only if all its parts do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nano_dollars: Option<u64>,
}

impl Usage {
    /// These counts, and their total.
    pub fn new(input_tokens: u64, output_tokens: u64, cache_read_tokens: u64, cache_write_tokens: u64) -> Self {
        let total_tokens =
            [output_tokens, cache_read_tokens, cache_write_tokens].into_iter().fold(input_tokens, u64::saturating_add);
        Self { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, total_tokens, nano_dollars: None }
    }

    /// The same counts, known to have cost this many US dollars.
    pub fn costing(self, dollars: f64) -> Self {
        Self { nano_dollars: Some((dollars * 1e9).round() as u64), ..self }
    }

    /// In US dollars: what it is known to have cost, or else what it costs at `price`.
    pub fn cost(&self, price: Option<Price>) -> Option<f64> {
        self.nano_dollars.map(|cost| cost as f64 / 1e9).or_else(|| Some(price?.of(self)))
    }

    /// All input, cached or not.
    pub fn prompt_tokens(&self) -> u64 {
        self.total_tokens.saturating_sub(self.output_tokens)
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        let cost = |part: &Self| part.nano_dollars.or((part.total_tokens == 0).then_some(0));
        let any_known = self.nano_dollars.or(more.nano_dollars).is_some();
        let sum = cost(self).zip(cost(&more)).filter(|_| any_known).map(|(ours, more)| ours.saturating_add(more));
        *self = Self::new(
            self.input_tokens.saturating_add(more.input_tokens),
            self.output_tokens.saturating_add(more.output_tokens),
            self.cache_read_tokens.saturating_add(more.cache_read_tokens),
            self.cache_write_tokens.saturating_add(more.cache_write_tokens),
        );
        self.nano_dollars = sum;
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
    /// The rates of a whole request whose prompt is long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub long_prompt: Option<Tier>,
}

/// US dollars per million tokens, for a request whose prompt passes a threshold.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Tier {
    /// The threshold, in tokens of input, cached or not.
    pub above: u64,
    /// For input that does not involve the cache.
    pub input: f64,
    /// For output, reasoning included.
    pub output: f64,
    /// Default: as `input`.
    pub cache_read: Option<f64>,
    /// Default: as `input`.
    pub cache_write: Option<f64>,
}

impl Tier {
    /// The rates of `price`, for prompts of more than `above` tokens.
    pub fn of(above: u64, price: Price) -> Self {
        let Price { input, output, cache_read, cache_write, .. } = price;
        Self { above, input, output, cache_read, cache_write }
    }
}

impl Price {
    /// The rates of one request whose prompt has this many tokens.
    pub fn for_prompt(self, tokens: u64) -> Self {
        match self.long_prompt {
            Some(Tier { above, input, output, cache_read, cache_write }) if tokens > above => {
                Self { input, output, cache_read, cache_write, long_prompt: None }
            }
            _ => self,
        }
    }

    /// What `usage` costs at the usual rates, in US dollars. See also [`Usage::cost`].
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_has_a_known_cost_only_if_each_part_has() {
        let (counted, mut sum) = (Usage::new(500_000, 0, 0, 0), Usage::default());
        sum += counted.costing(0.25);
        sum += Usage::default();
        sum += counted.costing(0.5);
        assert_eq!(sum.cost(None), Some(0.75));
        sum += counted;
        assert_eq!((sum.cost(None), sum.cost(Some(Price::new(2.0, 0.0)))), (None, Some(3.0)));
    }
}
