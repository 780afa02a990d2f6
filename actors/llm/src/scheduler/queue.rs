//! The scheduler's actor: the requests that wait for a route, served tree by tree in turn.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Instant;

use troupe_kernel::{Actor, Ctx, Reply};
use troupe_messages::ids::SessionId;
use troupe_messages::llm::Failure;

use super::{Permit, Scheduler};

/// The root of the asking agent's tree. Requests of no agent share one place.
pub(super) type Tree = Option<SessionId>;

pub(super) struct Waiter {
    pub(super) tokens: u64,
    pub(super) reply: Reply<Result<Permit, Failure>>,
}

pub(super) enum Message {
    Join(Tree, Waiter),
    /// The route may have room now.
    Wake,
}

pub(super) struct Queue {
    ctx: Ctx,
    scheduler: Weak<Scheduler>,
    /// The trees with waiters, next to be served first.
    turns: VecDeque<Tree>,
    waiters: HashMap<Tree, VecDeque<Waiter>>,
    alarm: Option<Instant>,
}

impl Actor for Queue {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        if let Message::Join(tree, waiter) = message {
            let line = self.waiters.entry(tree.clone()).or_default();
            if line.is_empty() {
                self.turns.push_back(tree);
            }
            line.push_back(waiter);
        }
        if let Some(scheduler) = self.scheduler.upgrade() {
            self.serve(&scheduler, Instant::now());
        }
    }
}

impl Queue {
    pub(super) fn new(ctx: Ctx, scheduler: Weak<Scheduler>) -> Self {
        Self { ctx, scheduler, turns: VecDeque::new(), waiters: HashMap::new(), alarm: None }
    }

    fn serve(&mut self, scheduler: &Arc<Scheduler>, now: Instant) {
        while let Some(next) = self.turns.front().and_then(|tree| self.waiters.get(tree)?.front()) {
            if next.reply.is_closed() {
                self.pop();
                continue;
            }
            let admitted = scheduler.lane.lock().admit(next.tokens, now);
            match admitted {
                // A permit that nobody takes is dropped, which gives it back.
                Ok(ticket) => {
                    let permit = Permit::new(scheduler.clone(), ticket);
                    self.pop().map(|waiter| waiter.reply.send(Ok(permit)));
                }
                Err(not_before) => return self.wait(scheduler, not_before, now),
            }
        }
    }

    /// Takes the next waiter, and sends its tree to the back.
    fn pop(&mut self) -> Option<Waiter> {
        let tree = self.turns.pop_front()?;
        let line = self.waiters.get_mut(&tree)?;
        let waiter = line.pop_front();
        if line.is_empty() {
            self.waiters.remove(&tree);
        } else {
            self.turns.push_back(tree);
        }
        waiter
    }

    fn wait(&mut self, scheduler: &Arc<Scheduler>, not_before: Option<Instant>, now: Instant) {
        let (report, next_report) = {
            let mut lane = scheduler.lane.lock();
            (lane.report(now), lane.next_report())
        };
        if let Some(cause) = report {
            while let Some(waiter) = self.pop() {
                let _ = waiter.reply.send(Err(cause.clone()));
            }
            return;
        }
        let Some(due) = not_before.into_iter().chain(next_report).min() else { return };
        if self.alarm.is_none_or(|alarm| alarm <= now || due < alarm) {
            self.alarm = Some(due);
            let queue = scheduler.queue.clone();
            self.ctx.detach(async move {
                tokio::time::sleep_until(due.into()).await;
                queue.tell(Message::Wake);
            });
        }
    }
}
