//! The life of a cell: run, undo, decide, and start again.
//!
//! actix restarts nothing after a panic and cannot await a cleanup, so the cell drives the actor's
//! future itself. A restart keeps the address and the queued messages, and builds the state anew.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;

use crate::actor::Incarnations;
use crate::cell::Exit;
use crate::error::panic_text;
use crate::outage::Absence;
use crate::{Actor, Cell, Ctx, Emit, OnLimit, Restart, State, Strategy};

/// An actor failed and will be started again.
#[derive(Debug)]
#[non_exhaustive]
pub struct Restarted {
    /// The actor.
    pub cell: Cell,
    /// Why it failed.
    pub cause: Arc<str>,
}

impl Emit for Restarted {
    const NAME: &'static str = "kernel/restarted";
}

pub(crate) async fn supervise<A: Actor>(ctx: Ctx, key_in_parent: u64, mut actor: Incarnations<A>) {
    let cell = ctx.cell();
    let spec = &cell.0.spec;
    let mut recent = VecDeque::new();
    let mut end = State::Stopped;
    while may_start(cell).await {
        let exit = {
            let life = pin!(AssertUnwindSafe(actor.live(&ctx)).catch_unwind());
            tokio::select! {
                biased;
                exit = interrupted(cell) => exit,
                exit = cell.worker().watch(cell, life) => exit.unwrap_or_else(|panic| Exit::Crashed(panic_text(panic))),
            }
        };
        let cause = match &exit {
            Exit::Crashed(cause) => Some(Arc::<str>::from(cause.as_str())),
            _ => None,
        };
        let is_running_row = cell.0.needs.get().is_some() && cell.status().state == State::Running;
        cell.0.status.send_modify(|status| {
            status.state = State::Stopping;
            status.fault = cause.clone().or(status.fault.take());
        });
        // A reload counts only in the wake of a crash. Any other is for a service that has gone for good.
        let is_due_back = || cause.is_some() || (matches!(exit, Exit::Reload) && ctx.sees_outage());
        if is_running_row && spec.restart != Restart::Temporary && is_due_back() {
            ctx.begin_outage(if cause.is_some() { Absence::Crashed } else { Absence::Unloaded });
        }
        if is_running_row && cause.is_none() {
            ctx.drop_lasting(None);
        }
        let state = actor.halt(cell);
        cell.unwind().await;
        match state {
            Some(state) if cause.is_none() => Box::pin(cell.contain(state.stopped())).await,
            state => cell.contain_now(|| drop(state)),
        }

        let backoff = match (exit, spec.restart) {
            (Exit::Crashed(_), Restart::Temporary) => {
                end = State::Failed;
                break;
            }
            (Exit::Stop, _) | (_, Restart::Temporary) | (Exit::Finished, Restart::Transient) => break,
            (Exit::Reload, _) => None,
            _ => match spec.next_backoff(&mut recent, ctx.is_policy()) {
                None => {
                    end = State::Failed;
                    give_up(cell);
                    break;
                }
                delay => delay,
            },
        };
        cell.0.status.send_modify(|status| {
            status.state = State::Restarting;
            status.epoch += 1;
            status.restarts += u32::from(backoff.is_some());
        });
        if let Some(cause) = cause {
            tracing::warn!("restarting `{}`: {cause}", cell.path());
            ctx.emit(Restarted { cell: cell.clone(), cause });
        }
        if let Some(delay) = backoff {
            Box::pin(back_off(cell, delay)).await;
        }
    }
    ctx.drop_lasting(None);
    cell.contain_now(|| drop(actor));
    cell.close().await;
    if let Some(parent) = cell.parent() {
        parent.disown(key_in_parent);
    }
    cell.0.status.send_modify(|status| {
        status.state = end;
        status.epoch += 1;
    });
}

/// Waits out a hold. False once the cell is to stop.
async fn may_start(cell: &Cell) -> bool {
    loop {
        {
            let mut orders = cell.0.orders.lock();
            if orders.stop {
                return false;
            }
            if !orders.hold {
                // An order to reload was meant for the life that has ended.
                orders.interrupt.take_if(|exit| matches!(exit, Exit::Reload));
                // Under the lock, so that whoever holds this cell next sees it as up.
                cell.set_state(State::Starting);
                return true;
            }
            cell.set_state(State::Restarting); // It may be held before its first life.
        }
        cell.0.ordered.notified().await;
    }
}

async fn interrupted(cell: &Cell) -> Exit {
    loop {
        {
            let mut orders = cell.0.orders.lock();
            match orders.interrupt.take() {
                _ if orders.stop => return Exit::Stop,
                Some(exit) => return exit,
                None if orders.hold => return Exit::Reload,
                None => {}
            }
        }
        cell.0.ordered.notified().await;
    }
}

fn give_up(cell: &Cell) {
    let fault = cell.status().fault.unwrap_or_else(|| "it keeps ending".into());
    tracing::error!("`{}` passed its restart limit: {fault}", cell.path());
    if let Some(parent) = cell.parent().filter(|_| cell.0.spec.on_limit == OnLimit::Escalate) {
        parent.crash(format!("`{}` passed its restart limit: {fault}", cell.name()));
    }
}

async fn back_off(cell: &Cell, delay: Duration) {
    let grouped = |parent: &Cell| matches!(parent.0.spec.strategy, Strategy::OneForAll | Strategy::RestForOne);
    if let Some(parent) = cell.parent().filter(grouped) {
        cell.order(|orders| orders.hold = true);
        actix::spawn(regroup(parent, cell.clone(), delay));
        return;
    }
    let mut pause = pin!(tokio::time::sleep(delay));
    while !cell.0.orders.lock().stop {
        tokio::select! {
            () = &mut pause => break,
            () = cell.0.ordered.notified() => {}
        }
    }
}

/// Stops the siblings that `failed` takes along, newest first, then starts them all, oldest first.
async fn regroup(parent: Cell, failed: Cell, delay: Duration) {
    let _one_at_a_time = parent.0.regrouping.lock().await;
    if !failed.0.orders.lock().hold {
        return; // A sibling's failure has restarted it meanwhile.
    }
    let mut group = parent.children();
    if parent.0.spec.strategy == Strategy::RestForOne {
        group.drain(..group.iter().position(|child| *child == failed).unwrap_or(group.len()));
    }
    for child in group.iter().rev() {
        child.order(|orders| orders.hold = true);
        child.wait_for(|status| status.state == State::Restarting).await;
    }
    tokio::time::sleep(delay).await;
    for child in &group {
        let epoch = child.status().epoch;
        child.order(|orders| orders.hold = false);
        child.wait_for(|status| matches!(status.state, State::Running | State::Pending) || status.epoch != epoch).await;
    }
}
