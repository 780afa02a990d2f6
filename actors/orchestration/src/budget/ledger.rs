//! One budget as the workers of a fleet share it: a note that holds what is spent and what is reserved.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use troupe_kernel::{Fault, describe};
use troupe_messages::agent::{Agent, Guard};
use troupe_messages::fleet::{Fleet, NoteKey};
use troupe_messages::ids::SessionId;
use troupe_messages::llm::Failure;
use troupe_messages::subagent::Budget;

use super::book::{Amount, Answer, Book, Need};

/// Names a reservation, so that a change which is applied twice counts once.
pub(super) type Claim = troupe_messages::ids::MessageId;

/// One agent's way to the note of a budget above it.
#[derive(Clone)]
pub(super) struct Ledger {
    fleet: Arc<dyn Fleet>,
    key: NoteKey,
    spender: Agent,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Page {
    spent: Amount,
    reserved: Vec<Line>,
}

#[derive(Serialize, Deserialize)]
struct Line {
    claim: Claim,
    spender: SessionId,
    amount: Amount,
}

impl Page {
    fn reserve(&mut self, claim: &Claim, spender: &SessionId, limit: &Budget, need: Need) -> Answer {
        self.reserved.retain(|line| line.claim != *claim);
        let answer = Book::with_holds(self.spent, self.reserved.iter().map(|line| line.amount)).reserve(limit, need);
        if let Answer::Granted { amount, .. } = answer {
            self.reserved.push(Line { claim: claim.clone(), spender: spender.clone(), amount });
        }
        answer
    }

    fn settle(&mut self, claim: &Claim, used: Amount) -> Amount {
        if self.reserved.extract_if(.., |line| line.claim == *claim).count() > 0 {
            self.spent = self.spent.plus(used);
        }
        self.spent
    }

    /// Nobody knows what those requests took, so each costs all that it could have.
    fn write_off(&mut self, spender: &SessionId) {
        let lost = self.reserved.extract_if(.., |line| line.spender == *spender);
        self.spent = lost.fold(self.spent, |spent, line| spent.plus(line.amount));
    }
}

impl Ledger {
    pub(super) fn new(fleet: Arc<dyn Fleet>, holder: &Agent, spender: &Agent) -> Self {
        Self { fleet, key: NoteKey::new(Some(holder.id().clone()), "budget"), spender: spender.clone() }
    }

    /// `logged` is what the holder's log has, which is more than the note if it was spent on one machine.
    pub(super) async fn reserve(
        &self,
        claim: &Claim,
        limit: Budget,
        need: Need,
        logged: Amount,
    ) -> Result<Answer, Failure> {
        let (claim, spender) = (claim.clone(), self.spender.id().clone());
        let reserve = move |page: &mut Page| {
            page.spent = page.spent.at_least(logged);
            page.reserve(&claim, &spender, &limit, need)
        };
        let unreachable = |fault: Fault| Failure::new("BUDGET_UNAVAILABLE", describe(&*fault));
        self.fleet.amend(self.key.clone(), reserve).await.map_err(unreachable)
    }

    /// Trades a reservation for what was used. The spender is busy until `then` has had the new totals.
    pub(super) fn settle(&self, claim: &Claim, used: Amount, then: impl FnOnce(Amount) + Send + 'static) {
        let (claim, busy) = (claim.clone(), self.spender.busy());
        let settled = self.fleet.amend(self.key.clone(), move |page: &mut Page| page.settle(&claim, used));
        self.spender.ctx().detach(async move {
            let _busy = busy;
            if let Ok(totals) = settled.await {
                then(totals);
            }
        });
    }

    /// Closes all of an agent's reservations. Call it when it has none on any worker that could still settle them.
    pub(super) fn write_off(&self, spender: &SessionId) {
        let spender = spender.clone();
        drop(self.fleet.amend(self.key.clone(), move |page: &mut Page| page.write_off(&spender)));
    }

    pub(super) async fn spent(&self) -> Result<Amount, Fault> {
        self.fleet.amend(self.key.clone(), |page: &mut Page| page.spent).await
    }

    pub(super) fn step_aside(&self) -> Guard {
        self.fleet.step_aside(&self.spender)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEED: Need = Need { input: 100, output: 900, input_price: 0.0, output_price: 0.0, unpriced: false, steps: 1 };

    fn reserve(page: &mut Page, claim: &str, spender: &str) -> Answer {
        let mut limit = Budget::default();
        limit.max_tokens = Some(2_500);
        page.reserve(&claim.into(), &spender.into(), &limit, NEED)
    }

    #[test]
    fn a_change_that_is_applied_twice_counts_once() {
        let (mut page, used) = (Page::default(), Amount { tokens: 120, cost: 0.0, steps: 1 });
        for claim in ["a", "a", "a", "b"] {
            assert!(matches!(reserve(&mut page, claim, "agent"), Answer::Granted { .. }), "{claim}");
        }
        assert_eq!(reserve(&mut page, "c", "agent"), Answer::Wait);

        assert_eq!([page.settle(&"a".into(), used), page.settle(&"a".into(), used)], [used, used]);
    }

    #[test]
    fn a_lost_request_costs_its_reservation_and_a_late_report_of_it_changes_nothing() {
        let mut page = Page::default();
        reserve(&mut page, "a", "lost");
        reserve(&mut page, "b", "alive");

        page.write_off(&"lost".into());

        assert_eq!(page.settle(&"a".into(), Amount { tokens: 7, ..Amount::default() }).tokens, 1_000);
        assert_eq!(page.reserved.len(), 1);
    }
}
