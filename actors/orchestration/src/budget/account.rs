//! The account of one agent that has a budget, shared by all the agents that spend from it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use troupe_messages::agent::Agent;
use troupe_messages::ids::SessionId;
use troupe_messages::llm::Failure;
use troupe_messages::session::Durability;
use troupe_messages::subagent::{BUDGET_EXHAUSTED, Budget, TREE_BUDGET_EXHAUSTED};

use super::book::{Amount, Answer, Book, Need, Spent};
use crate::local::{self, and_above};

/// How often the time spent is logged while nothing else is. A kill loses no more of it.
const HEARTBEAT: Duration = Duration::from_secs(5);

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
}

/// Part of a budget, set aside for one request. Dropping it charges `used` and gives back the rest.
pub(super) struct Hold {
    payer: Payer,
    held: Amount,
    pub(super) used: Amount,
}

impl Bank {
    /// The budgets that bind an agent, nearest first. Asking also starts their clocks.
    pub(super) fn payers(&self, agent: &Agent) -> Vec<Payer> {
        let holders = and_above(agent).filter(|holder| limit_of(holder).is_some());
        let payer = |holder: &Agent| {
            let account = local::get_or(holder, || self.account(holder));
            let payer = Payer { holder: holder.clone(), account, own: holder.id() == agent.id() };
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
        let spent: Spent = holder.session().state().own().next_back().unwrap_or_default();
        let account = Arc::new(Account {
            book: Mutex::new(Book::new(spent.amount)),
            clock: Mutex::new(Clock { elapsed: Duration::from_millis(spent.time_ms), running_since: None }),
            line: tokio::sync::Mutex::default(),
            room: Notify::new(),
        });
        accounts.insert(holder.id().clone(), Arc::downgrade(&account));
        account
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
                    return Ok((Hold { payer: self.clone(), held: amount, used: Amount::default() }, output));
                }
                Answer::Refused(reason) => return Err(self.exhausted(&reason)),
                Answer::Wait => room.await,
            }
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
        let running = Running(self.clone());
        self.holder.ctx().detach(async move {
            while tokio::time::timeout(HEARTBEAT, running.0.holder.quiet()).await.is_err() {
                running.0.log();
            }
        });
    }

    /// The totals are read as they are appended, so a later record never holds less than an earlier one.
    fn log(&self) {
        let account = self.account.clone();
        let totals = move |_: &_| {
            let time_ms = account.clock.lock().read().as_millis().try_into().unwrap_or(u64::MAX);
            vec![Spent { amount: account.book.lock().spent, time_ms }.into()]
        };
        drop(self.holder.session().update(Durability::Synced, Box::new(totals)));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.payer.account.book.lock().settle(self.held, self.used);
        self.payer.account.room.notify_waiters();
        if self.used != Amount::default() {
            self.payer.log();
        }
    }
}
