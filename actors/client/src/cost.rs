//! What requests used, and what that cost. Each is priced by itself, as a budget prices it.

use std::collections::{BTreeMap, BTreeSet};

use troupe_kernel::Ctx;
use troupe_messages::compaction::CompactionSummary;
use troupe_messages::llm::{CallConfig, Llm, Price, Usage};
use troupe_messages::log::{Event, Record};
use troupe_messages::records::{AssistantAttempt, AssistantMessage};

use crate::transcript::is_replacement;

/// A request that a provider took on, and so is paid for.
pub struct Charge {
    /// Zero if the provider did not count it.
    pub usage: Usage,
    /// A summary names its model. A step's is the session's.
    pub(crate) model: Option<String>,
}

impl Charge {
    /// The charge for a reply, a failed attempt or a summary. A request that was turned away has none.
    pub fn of(event: &Event) -> Option<Self> {
        let usage = match &*event.kind {
            AssistantMessage::TYPE if !is_replacement(event) => event.parse::<AssistantMessage>()?.usage,
            AssistantAttempt::TYPE => {
                let usage = event.parse::<AssistantAttempt>()?.usage;
                let cites_chunks = !event.source_event_seqs.is_empty();
                (usage.is_some() || cites_chunks).then_some(usage)?
            }
            CompactionSummary::TYPE => {
                let CompactionSummary { usage, provider, model, .. } = event.parse()?;
                return Some(Self { usage, model: Some(format!("{provider}/{model}")) });
            }
            _ => return None,
        };
        Some(Self { usage: usage.unwrap_or_default(), model: None })
    }
}

/// What one agent spent, or several together.
#[derive(Debug, Clone, Default)]
pub struct Cost {
    /// The tokens of each `provider/model`.
    pub by_model: BTreeMap<String, Usage>,
    /// US dollars, for the models whose price is known.
    pub dollars: f64,
    /// The models whose price is not.
    pub unpriced: BTreeSet<String>,
}

impl Cost {
    pub(crate) fn of(requests: &Requests, mut price_of: impl FnMut(&str) -> Option<Price>) -> Self {
        let mut cost = Self::default();
        for (model, requests) in requests {
            let price = price_of(model);
            let total = cost.by_model.entry(model.clone()).or_default();
            for usage in requests {
                *total += *usage;
                match usage.cost(price.map(|price| price.for_prompt(usage.prompt_tokens()))) {
                    Some(dollars) => cost.dollars += dollars,
                    None => drop(cost.unpriced.insert(model.clone())),
                }
            }
        }
        cost
    }

    /// The tokens of all models.
    pub fn usage(&self) -> Usage {
        let mut total = Usage::default();
        for usage in self.by_model.values() {
            total += *usage;
        }
        total
    }
}

/// The usage of each request, by `provider/model`. They are not summed, since a rate may depend on a prompt's length.
pub(crate) type Requests = BTreeMap<String, Vec<Usage>>;

/// The price of `provider/model`, if a route knows it.
pub(crate) fn price_of(ctx: &Ctx, model: &str) -> Option<Price> {
    let (provider, model) = model.split_once('/')?;
    ctx.service::<dyn Llm>().ok()?.resolve(ctx, &mut CallConfig::new(provider, model)).ok()?.price
}

#[cfg(test)]
mod tests {
    use troupe_messages::llm::Tier;

    use super::*;

    #[test]
    fn each_request_is_priced_by_itself_and_an_unknown_price_is_not_zero() {
        let mut price = Price::new(1.0, 0.0);
        price.long_prompt = Some(Tier::of(1_500_000, Price::new(10.0, 0.0)));
        let requests = Requests::from([
            ("tiered".into(), [1_000_000, 1_000_000, 2_000_000].map(|input| Usage::new(input, 0, 0, 0)).into()),
            ("gateway".into(), vec![Usage::new(1, 0, 0, 0).costing(0.5), Usage::new(1, 0, 0, 0)]),
        ]);

        let cost = Cost::of(&requests, |model| (model == "tiered").then_some(price));

        assert_eq!((cost.dollars, cost.usage().total_tokens), (22.5, 4_000_002));
        assert_eq!(cost.unpriced, ["gateway".to_owned()].into());
    }
}
