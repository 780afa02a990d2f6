//! The account of one agent that has a budget, shared by all the agents that spend from it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use troupe_messages::agent::Agent;
use troupe_messages::ids::SessionId;
use troupe_messages::llm::Failure;
use troupe_messages::log::now;
use troupe_messages::session::Durability;
use troupe_messages::subagent::{BUDGET_EXHAUSTED, Budget, TREE_BUDGET_EXHAUSTED};

use super::book::{Amount, Answer, Book, Need, Spent};
use super::ledger::{Claim, Ledger};
use crate::local::{self, and_above, own_events};

/// How often the time spent is logged while nothing else is. A kill loses no more of it.
const HEARTBEAT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Finds an account again after its holder's scope has restarted, while requests still hold part of it.
#[derive(Default)]
pub(super) struct Bank(Mutex<HashMap<SessionId, Weak<Account>>>);

struct Account {
    book: Mutex<Book>,
    clock: Mutex<Clock>,
    /// Only the first in line watches for room, so a large request is not starved by small ones.
    line: tokio::sync::Mutex<()>,
    room: Notify,
}

struct Clock {
    elapsed: Duration,
    running_since: Option<Instant>,
}

/// One budget that an agent spends from: its own, or that of an agent above it.
#[derive(Clone)]
pub(super) struct Payer {
    holder: Agent,
    account: Arc<Account>,
    own: bool,
    /// On a fleet, reservations are kept here and not in the account.
    ledger: Option<Ledger>,
}

/// Part of a budget, set aside for one request. Dropping it charges `used` and gives back the rest.
pub(super) struct Hold {
    payer: Payer,
    held: Held,
    pub(super) used: Amount,
}

enum Held {
    Here(Amount),
    InLedger(Ledger, Claim),
}

impl Bank {
    /// The budgets that bind an agent, nearest first. Asking also starts their clocks.
    pub(super) fn payers(&self, agent: &Agent) -> Vec<Payer> {
        let holders = and_above(agent).filter(|holder| limit_of(holder).is_some());
        let payer = |holder: &Agent| {
            let fleet = local::fleet(agent);
            let account = local::get_or(holder, || match &fleet {
                Some(fleet) if fleet.is_stand_in(holder) => Account::of_stand_in(holder),
                _ => self.account(holder),
            });
            let ledger = fleet.map(|fleet| Ledger::new(fleet, holder, agent));
            let payer = Payer { holder: holder.clone(), account, own: holder.id() == agent.id(), ledger };
            payer.start_clock();
            payer
        };
        holders.map(payer).collect()
    }

    fn account(&self, holder: &Agent) -> Arc<Account> {
        let mut accounts = self.0.lock();
        if let Some(account) = accounts.get(holder.id()).and_then(Weak::upgrade) {
            return account;
        }
        if accounts.len() == accounts.capacity() {
            accounts.retain(|_, account| account.strong_count() > 0);
        }
        let account = Account::new(holder.session().state().own().next_back().unwrap_or_default());
        accounts.insert(holder.id().clone(), Arc::downgrade(&account));
        account
    }
}

impl Account {
    fn new(spent: Spent) -> Arc<Self> {
        Arc::new(Self {
            book: Mutex::new(Book::new(spent.amount)),
            clock: Mutex::new(Clock { elapsed: Duration::from_millis(spent.time_ms), running_since: None }),
            line: tokio::sync::Mutex::default(),
            room: Notify::new(),
        })
    }

    /// The real holder has been waiting for this worker since the stand-in's record, so its clock ran on.
    fn of_stand_in(holder: &Agent) -> Arc<Self> {
        let last = own_events::<Spent>(&holder.session().state()).last().cloned();
        let mut spent: Spent = last.as_ref().and_then(|event| event.parse()).unwrap_or_default();
        spent.time_ms += last.map_or(0, |event| now().saturating_sub(event.time));
        Self::new(spent)
    }

    /// The totals are read as they are appended, so a later record never holds less than an earlier one.
    fn log(self: &Arc<Self>, holder: &Agent) {
        let account = self.clone();
        let totals = move |_: &_| {
            let time_ms = account.clock.lock().read().as_millis().try_into().unwrap_or(u64::MAX);
            vec![Spent { amount: account.book.lock().spent, time_ms }.into()]
        };
        drop(holder.session().update(Durability::Synced, Box::new(totals)));
    }

    /// Takes over the fleet's totals, so that the holder's log has them for a resume on one machine.
    fn learn(self: &Arc<Self>, holder: &Agent, totals: Amount) {
        let changed = {
            let spent = &mut self.book.lock().spent;
            std::mem::replace(spent, spent.at_least(totals)) != *spent
        };
        if changed {
            self.log(holder);
        }
    }
}

/// Logs what has been spent of the agent's own budget on other workers.
pub(crate) async fn catch_up(agent: &Agent) {
    let Some((fleet, account)) = local::fleet(agent).zip(local::get::<Account>(agent)) else { return };
    if let Ok(totals) = Ledger::new(fleet, agent, agent).spent().await {
        account.learn(agent, totals);
    }
}

/// Charges the budgets that bind `agent` what `spender`, itself or its child, had reserved on a worker that has lost it.
pub(crate) fn write_off(agent: &Agent, spender: &SessionId) {
    let Some(fleet) = local::fleet(agent).filter(|fleet| !fleet.is_stand_in(agent)) else { return };
    for holder in and_above(agent).filter(|holder| limit_of(holder).is_some()) {
        Ledger::new(fleet.clone(), holder, agent).write_off(spender);
    }
}

/// A fork does not inherit a budget, since it does not inherit what was spent.
fn limit_of(agent: &Agent) -> Option<Budget> {
    agent.session().state().own::<Budget>().next_back().filter(|limit| *limit != Budget::default())
}

impl Clock {
    fn read(&self) -> Duration {
        self.elapsed + self.running_since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl Payer {
    pub(super) fn limit(&self) -> Budget {
        limit_of(&self.holder).unwrap_or_default()
    }

    /// Reserves for a request, waiting for room if need be. Also gives the longest reply allowed.
    pub(super) async fn reserve(&self, need: Need) -> Result<(Hold, u64), Failure> {
        if let Some(ledger) = &self.ledger {
            return Box::pin(self.reserve_in(ledger, need)).await;
        }
        let _first_in_line = self.account.line.lock().await;
        loop {
            let room = self.account.room.notified();
            if self.time_left().is_some_and(|left| left.is_zero()) {
                return Err(self.out_of_time());
            }
            let limit = self.limit();
            let answer = self.account.book.lock().reserve(&limit, need);
            match answer {
                Answer::Granted { amount, output } => {
                    return Ok((
                        Hold { payer: self.clone(), held: Held::Here(amount), used: Amount::default() },
                        output,
                    ));
                }
                Answer::Refused(reason) => return Err(self.exhausted(&reason)),
                Answer::Wait => room.await,
            }
        }
    }

    /// No worker hears when another settles, so a request that must wait asks again, ever more seldom.
    async fn reserve_in(&self, ledger: &Ledger, need: Need) -> Result<(Hold, u64), Failure> {
        // Made first, so that a caller who hangs up in mid-question leaves nothing reserved.
        let claim = Claim::random();
        let hold =
            Hold { payer: self.clone(), held: Held::InLedger(ledger.clone(), claim.clone()), used: Amount::default() };
        let (mut pause, mut aside) = (FIRST_PAUSE, None);
        loop {
            if self.time_left().is_some_and(|left| left.is_zero()) {
                return Err(self.out_of_time());
            }
            let logged = self.account.book.lock().spent;
            match ledger.reserve(&claim, self.limit(), need, logged).await? {
                Answer::Granted { output, .. } => return Ok((hold, output)),
                Answer::Refused(reason) => return Err(self.exhausted(&reason)),
                // The room may be held for an agent that needs a slot to give it back.
                Answer::Wait => _ = aside.get_or_insert_with(|| ledger.step_aside()),
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    pub(super) fn exhausted(&self, reason: &str) -> Failure {
        match self.own {
            true => Failure::new(BUDGET_EXHAUSTED, format!("the budget has run out: {reason}")),
            false => Failure::new(
                TREE_BUDGET_EXHAUSTED,
                format!("the budget shared under agent {} has run out: {reason}", self.holder.id()),
            ),
        }
    }

    pub(super) fn time_left(&self) -> Option<Duration> {
        let limit = Duration::from_millis(self.limit().max_time_ms?);
        Some(limit.saturating_sub(self.account.clock.lock().read()))
    }

    /// Waits until the time is up, which a larger budget may put off.
    pub(super) async fn expired(&self) -> Failure {
        loop {
            match self.time_left() {
                Some(Duration::ZERO) => return self.out_of_time(),
                left => tokio::time::sleep(left.unwrap_or(Duration::MAX)).await,
            }
        }
    }

    fn out_of_time(&self) -> Failure {
        let limit = Duration::from_millis(self.limit().max_time_ms.unwrap_or_default());
        self.exhausted(&format!("all {limit:?} of its time are spent"))
    }

    /// Runs the clock until the holder's tree is quiet, so that time between prompts is free.
    fn start_clock(&self) {
        struct Running(Payer);

        impl Drop for Running {
            fn drop(&mut self) {
                let mut clock = self.0.account.clock.lock();
                *clock = Clock { elapsed: clock.read(), running_since: None };
                drop(clock);
                self.0.log();
            }
        }

        if self.limit().max_time_ms.is_none() {
            return;
        }
        match &mut self.account.clock.lock().running_since {
            Some(_) => return,
            stopped => *stopped = Some(Instant::now()),
        }
        // Stand-ins on other workers set their clocks by the newest record.
        if self.ledger.is_some() {
            self.log();
        }
        let running = Running(self.clone());
        self.holder.ctx().detach(async move {
            while tokio::time::timeout(HEARTBEAT, running.0.holder.quiet()).await.is_err() {
                running.0.log();
            }
        });
    }

    fn log(&self) {
        self.account.log(&self.holder);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let Payer { holder, account, .. } = &self.payer;
        match &self.held {
            Held::InLedger(ledger, claim) => {
                let (holder, account) = (holder.clone(), account.clone());
                ledger.settle(claim, self.used, move |totals| account.learn(&holder, totals));
            }
            Held::Here(amount) => {
                account.book.lock().settle(*amount, self.used);
                account.room.notify_waiters();
                if self.used != Amount::default() {
                    account.log(holder);
                }
            }
        }
    }
}
