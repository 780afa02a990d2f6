//! The arithmetic of one budget: what is spent, what is reserved, and what still fits.

use serde::{Deserialize, Serialize};
use troupe_messages::log::Record;
use troupe_messages::subagent::Budget;

/// A reply that must be shorter than this is not worth its request.
const MIN_OUTPUT: u64 = 256;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Amount {
    pub(super) tokens: u64,
    pub(super) cost: f64,
    pub(super) steps: u64,
}

/// In the log of an agent with a budget: the totals so far, for it and all below it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Spent {
    #[serde(flatten)]
    pub(super) amount: Amount,
    pub(super) time_ms: u64,
}

impl Record for Spent {
    const TYPE: &'static str = "budget/spent";
}

/// The most that a request can take.
#[derive(Debug, Clone, Copy)]
pub(super) struct Need {
    pub(super) input: u64,
    pub(super) output: u64,
    /// Dollars a token.
    pub(super) input_price: f64,
    pub(super) output_price: f64,
    /// Money is limited, and the cost is known only once the provider reports it.
    pub(super) unpriced: bool,
    pub(super) steps: u64,
}

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    /// The amount is reserved, for a reply of at most `output` tokens.
    Granted { amount: Amount, output: u64 },
    /// It may fit once others have settled.
    Wait,
    /// It can never fit, for this reason.
    Refused(String),
}

#[derive(Default)]
pub(super) struct Book {
    pub(super) spent: Amount,
    reserved: Amount,
    holds: usize,
}

impl Amount {
    /// The larger of each count.
    pub(super) fn at_least(self, other: Self) -> Self {
        Self {
            tokens: self.tokens.max(other.tokens),
            cost: self.cost.max(other.cost),
            steps: self.steps.max(other.steps),
        }
    }

    pub(super) fn plus(self, more: Self) -> Self {
        let (tokens, steps) = (self.tokens.saturating_add(more.tokens), self.steps.saturating_add(more.steps));
        Self { tokens, cost: self.cost + more.cost, steps }
    }

    fn within(self, limit: &Budget) -> bool {
        limit.max_tokens.is_none_or(|max| self.tokens <= max)
            && limit.max_cost.is_none_or(|max| self.cost <= max)
            && limit.max_steps.is_none_or(|max| self.steps <= max)
    }
}

impl Need {
    fn amount(self, output: u64) -> Amount {
        let cost = self.input as f64 * self.input_price + output as f64 * self.output_price;
        Amount { tokens: self.input.saturating_add(output), cost, steps: self.steps }
    }
}

impl Book {
    pub(super) fn new(spent: Amount) -> Self {
        Self { spent, ..Self::default() }
    }

    /// A book in which `held` are reserved.
    pub(super) fn with_holds(spent: Amount, held: impl ExactSizeIterator<Item = Amount>) -> Self {
        Self { spent, holds: held.len(), reserved: held.fold(Amount::default(), Amount::plus) }
    }

    /// Only what is spent shortens a reply. What others have reserved makes it wait, since most of a
    /// reservation comes back.
    pub(super) fn reserve(&mut self, limit: &Budget, need: Need) -> Answer {
        // Each change of the cap is logged with all the tools, so it falls by halves.
        let halves = (MIN_OUTPUT.ilog2()..u64::BITS).rev().map(|power| 1 << power).filter(|half| *half < need.output);
        let mut outputs = std::iter::once(need.output).chain(halves);
        let Some(output) = outputs.find(|output| self.spent.plus(need.amount(*output)).within(limit)) else {
            return Answer::Refused(self.shortfall(limit, need.amount(need.output.min(MIN_OUTPUT))));
        };
        let mut amount = need.amount(output);
        if let Some(max) = limit.max_cost.filter(|_| need.unpriced) {
            if self.spent.cost >= max {
                return Answer::Refused(format!("${:.4} of ${max} is spent", self.spent.cost));
            }
            // It holds all that is left, so the limit is passed by one request at most.
            amount.cost = max - self.spent.cost;
        }
        if self.holds > 0 && !self.spent.plus(self.reserved).plus(amount).within(limit) {
            return Answer::Wait;
        }
        (self.reserved, self.holds) = (self.reserved.plus(amount), self.holds + 1);
        Answer::Granted { amount, output }
    }

    /// Trades a reservation for what was really used.
    pub(super) fn settle(&mut self, held: Amount, used: Amount) {
        self.spent = self.spent.plus(used);
        self.holds -= 1;
        self.reserved = match self.holds {
            // So that no rounding error outlives the reservations.
            0 => Amount::default(),
            _ => Amount {
                tokens: self.reserved.tokens.saturating_sub(held.tokens),
                cost: self.reserved.cost - held.cost,
                steps: self.reserved.steps.saturating_sub(held.steps),
            },
        };
    }

    fn shortfall(&self, limit: &Budget, least: Amount) -> String {
        let (spent, total) = (self.spent, self.spent.plus(least));
        if let Some(max) = limit.max_steps.filter(|max| total.steps > *max) {
            return format!("{} of {max} steps are spent", spent.steps);
        }
        match limit.max_tokens.filter(|max| total.tokens > *max) {
            Some(max) => {
                format!("{} of {max} tokens are spent, and the next request may take {}", spent.tokens, least.tokens)
            }
            None => format!(
                "${:.4} of ${} is spent, and the next request may cost ${:.4}",
                spent.cost,
                limit.max_cost.unwrap_or_default(),
                least.cost
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn need(input: u64, output: u64) -> Need {
        Need { input, output, input_price: 1e-6, output_price: 4e-6, unpriced: false, steps: 1 }
    }

    fn tokens(max: u64) -> Budget {
        let mut budget = Budget::default();
        budget.max_tokens = Some(max);
        budget
    }

    #[test]
    fn a_reply_is_capped_to_what_is_left_and_then_refused() {
        let mut book = Book::new(Amount { tokens: 7_000, ..Amount::default() });
        let Answer::Granted { amount, output } = book.reserve(&tokens(10_000), need(500, 32_000)) else { panic!() };
        assert_eq!((amount.tokens, output), (2_548, 2_048));
        book.settle(amount, amount);

        let reason = "9548 of 10000 tokens are spent, and the next request may take 756";
        assert_eq!(book.reserve(&tokens(10_000), need(500, 32_000)), Answer::Refused(reason.into()));
    }

    #[test]
    fn what_others_have_reserved_delays_a_request_and_never_refuses_it() {
        let (mut book, limit) = (Book::default(), tokens(1_500));
        let Answer::Granted { amount, .. } = book.reserve(&limit, need(100, 900)) else { panic!() };
        assert_eq!(book.reserve(&limit, need(100, 900)), Answer::Wait);
        book.settle(amount, Amount { tokens: 120, ..Amount::default() });
        assert!(matches!(book.reserve(&limit, need(100, 900)), Answer::Granted { output: 900, .. }));
    }

    #[test]
    fn no_order_of_requests_overshoots() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut limit = tokens(random.u64(..400_000));
            (limit.max_cost, limit.max_steps) = (Some(random.f64()), Some(random.u64(..200)));
            let (mut book, mut held) = (Book::default(), Vec::new());
            for _ in 0..500 {
                if random.bool() && !held.is_empty() {
                    let amount: Amount = held.swap_remove(random.usize(..held.len()));
                    book.settle(amount, if random.bool() { amount } else { Amount::default() });
                }
                match book.reserve(&limit, need(random.u64(..5_000), random.u64(1..20_000))) {
                    Answer::Granted { amount, .. } => held.push(amount),
                    Answer::Wait => assert!(!held.is_empty(), "seed {seed} would wait for ever"),
                    Answer::Refused(_) => {}
                }
                assert!(held.iter().fold(book.spent, |sum, held| sum.plus(*held)).within(&limit), "seed {seed}");
            }
        }
    }
}
