//! The reservations of a budget whose tree runs in this process.
//!
//! Each reservation is also an entry in the holder's scope, which a cell below the spender owns. So it outlives a
//! crash of the budget's actor, whose next life finds it there.

use std::collections::{HashMap, VecDeque};
use std::ops::Add;

use async_trait::async_trait;
use tokio_util::sync::{CancellationToken, DropGuard};
use troupe_kernel::{Actor, ActorCtx, Cell, Entry, Fault, Reply, Restart, Spec, describe};
use troupe_messages::agent::Agent;
use troupe_messages::budget::{Admit, Amount, BUDGET_UNAVAILABLE, Balance, BudgetStore, Hold};
use troupe_messages::llm::Failure;
use uuid::Uuid;

use super::totals;
use crate::log::barrier;
use crate::tree::retry;

pub(super) struct LocalStore;

#[async_trait]
impl BudgetStore for LocalStore {
    async fn reserve(&self, holder: &Agent, spender: &Agent, admit: Admit) -> Result<Box<dyn Hold>, Failure> {
        // The spender's last request may have cost more than it had reserved.
        barrier(holder).await.map_err(unavailable)?;
        let ask = || {
            let owner = holder.clone();
            let budget = holder.ctx().find_or_spawn("budget", move |ctx| Budget::start(ctx, owner.clone()));
            budget.ask(|reply| Message::Reserve(Waiter { spender: spender.clone(), admit: admit.clone(), reply }))
        };
        let hold = retry(spender, holder, ask).await.map_err(unavailable)??;
        // A log that has failed takes no more charges, so the room that was found may be spent.
        barrier(holder).await.map_err(unavailable)?;
        Ok(hold)
    }
}

fn unavailable(error: impl std::error::Error + 'static) -> Failure {
    Failure::new(BUDGET_UNAVAILABLE, format!("the budget cannot be kept: {}", describe(&error)))
}

struct Budget {
    ctx: ActorCtx<Self>,
    holder: Agent,
    reserved: HashMap<String, Amount>,
    /// Only the first is considered, so that a large request is not starved by small ones.
    waiting: VecDeque<Waiter>,
}

enum Message {
    Reserve(Waiter),
    /// The reservation with this id has ended, and the log has what it cost.
    Settled(String),
}

struct Waiter {
    spender: Agent,
    admit: Admit,
    reply: Reply<Result<Box<dyn Hold>, Failure>>,
}

#[derive(Clone)]
struct OpenReservation {
    id: String,
    amount: Amount,
    released: CancellationToken,
}

impl Entry for OpenReservation {
    fn name(&self) -> &str {
        &self.id
    }
}

impl Actor for Budget {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Reserve(waiter) => self.waiting.push_back(waiter),
            Message::Settled(id) => _ = self.reserved.remove(&id),
        }
        self.admit_waiters();
    }
}

impl Budget {
    async fn start(ctx: ActorCtx<Self>, holder: Agent) -> Result<Self, Fault> {
        let open = ctx.entries::<OpenReservation>();
        // Those that are no longer open have queued their charges.
        let _ = barrier(&holder).await;
        let mut budget = Self { ctx, holder, reserved: HashMap::new(), waiting: VecDeque::new() };
        for reservation in open.iter() {
            budget.monitor(OpenReservation::clone(reservation));
        }
        Ok(budget)
    }

    fn admit_waiters(&mut self) {
        while let Some(waiter) = self.waiting.pop_front() {
            if waiter.reply.is_closed() {
                continue;
            }
            let reserved = self.reserved.values().copied().reduce(Amount::add);
            let answer = match (waiter.admit)(Balance::new(totals::spent(&self.holder).amount, reserved)) {
                Ok(None) => return self.waiting.push_front(waiter),
                Ok(Some(amount)) => self.open(&waiter.spender, amount),
                Err(refusal) => Err(refusal),
            };
            let _ = waiter.reply.send(answer);
        }
    }

    fn open(&mut self, spender: &Agent, amount: Amount) -> Result<Box<dyn Hold>, Failure> {
        let spec = Spec::new("reservation").restart(Restart::Temporary);
        let owner = spender.ctx().supervisor(spec, |_| async { Ok(()) }).in_scope(self.ctx.scope());
        let released = CancellationToken::new();
        let reservation = OpenReservation { id: Uuid::new_v4().to_string(), amount, released: released.clone() };
        let cell = owner.cell().clone();
        let hold = LocalHold { holder: self.holder.clone(), amount, cell, _release: released.drop_guard() };
        owner.register(reservation.clone()).map_err(unavailable)?;
        self.monitor(reservation);
        Ok(Box::new(hold))
    }

    fn monitor(&mut self, OpenReservation { id, amount, released }: OpenReservation) {
        self.reserved.insert(id.clone(), amount);
        let holder = self.holder.clone();
        self.ctx.pipe(async move {
            released.cancelled().await;
            let _ = barrier(&holder).await;
            Message::Settled(id)
        });
    }
}

struct LocalHold {
    holder: Agent,
    amount: Amount,
    cell: Cell,
    _release: DropGuard,
}

impl Hold for LocalHold {
    fn amount(&self) -> Amount {
        self.amount
    }

    /// It goes straight to the log, so no crash of the budget's actor can lose or repeat it.
    fn charge(&mut self, used: Amount) {
        totals::update(&self.holder, move |spent| spent.amount = spent.amount + used);
    }
}

impl Drop for LocalHold {
    fn drop(&mut self) {
        self.cell.request_stop();
    }
}
