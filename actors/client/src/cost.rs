//! What requests used, and what that cost. Each is priced by itself, as a budget prices it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt;
use std::ops::AddAssign;

use troupe_kernel::Ctx;
use troupe_messages::compaction::CompactionSummary;
use troupe_messages::llm::{CallConfig, Llm, Price, Usage};
use troupe_messages::log::{Event, Record};
use troupe_messages::records::{AssistantAttempt, AssistantMessage};

use crate::transcript::is_replacement;

/// A model and its route. It prints as `provider/model`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModelId {
    provider: String,
    name: String,
}

impl ModelId {
    pub(crate) fn new(provider: &str, name: &str) -> Self {
        Self { provider: provider.to_owned(), name: name.to_owned() }
    }
}

impl fmt::Display for ModelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.provider, self.name)
    }
}

/// A request that a provider took on, and so is paid for.
pub struct Charge {
    /// Zero if the provider did not count it.
    pub usage: Usage,
    /// A summary names its model. A step's is the session's.
    pub(crate) model: Option<ModelId>,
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
                let CompactionSummary { usage, provider, model: name, .. } = event.parse()?;
                return Some(Self { usage, model: Some(ModelId { provider, name }) });
            }
            _ => return None,
        };
        Some(Self { usage: usage.unwrap_or_default(), model: None })
    }
}

/// What one agent spent, or several together.
#[derive(Debug, Clone, Default)]
pub struct Cost {
    /// The tokens of each model.
    pub by_model: BTreeMap<ModelId, Usage>,
    /// US dollars, for the models whose price is known.
    pub dollars: f64,
    /// The models whose price is not.
    pub unpriced: BTreeSet<ModelId>,
}

impl Cost {
    /// The tokens of all models.
    pub fn usage(&self) -> Usage {
        let mut total = Usage::default();
        for usage in self.by_model.values() {
            total += *usage;
        }
        total
    }
}

impl AddAssign<&Cost> for Cost {
    fn add_assign(&mut self, more: &Cost) {
        for (model, usage) in &more.by_model {
            *self.by_model.entry(model.clone()).or_default() += *usage;
        }
        self.dollars += more.dollars;
        self.unpriced.extend(more.unpriced.iter().cloned());
    }
}

/// Looks up each model's price once.
pub(crate) struct Prices<'a> {
    ctx: &'a Ctx,
    known: HashMap<ModelId, Option<Price>>,
}

impl<'a> Prices<'a> {
    pub(crate) fn new(ctx: &'a Ctx) -> Self {
        Self { ctx, known: HashMap::new() }
    }

    pub(crate) fn of(&mut self, model: &ModelId) -> Option<Price> {
        let look_up = || {
            let mut config = CallConfig::new(&model.provider, &model.name);
            self.ctx.service::<dyn Llm>().ok()?.resolve(self.ctx, &mut config).ok()?.price
        };
        *self.known.entry(model.clone()).or_insert_with(look_up)
    }
}

/// The usage of each request. They are not summed, since a rate may depend on the length of one prompt.
#[derive(Clone, Default)]
pub(crate) struct Requests(BTreeMap<ModelId, Vec<Usage>>);

impl Requests {
    pub(crate) fn add(&mut self, model: ModelId, usage: Usage) {
        if usage != Usage::default() {
            self.0.entry(model).or_default().push(usage);
        }
    }

    pub(crate) fn cost(&self, mut price_of: impl FnMut(&ModelId) -> Option<Price>) -> Cost {
        let mut cost = Cost::default();
        for (model, requests) in &self.0 {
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
}

#[cfg(test)]
mod tests {
    use troupe_messages::llm::Tier;

    use super::*;

    #[test]
    fn each_request_is_priced_by_itself_and_an_unknown_price_is_not_zero() {
        let model = |name: &str| ModelId::new("p", name);
        let mut price = Price::new(1.0, 0.0);
        price.long_prompt = Some(Tier::of(1_500_000, Price::new(10.0, 0.0)));
        let mut requests = Requests::default();
        for input in [1_000_000, 1_000_000, 2_000_000] {
            requests.add(model("tiered"), Usage::new(input, 0, 0, 0));
        }
        requests.add(model("gateway"), Usage::new(1, 0, 0, 0).costing(0.5));
        requests.add(model("gateway"), Usage::new(1, 0, 0, 0));

        let cost = requests.cost(|model| (model.name == "tiered").then_some(price));

        assert_eq!((cost.dollars, cost.usage().total_tokens), (22.5, 4_000_002));
        assert_eq!(cost.unpriced, [model("gateway")].into());
    }
}
