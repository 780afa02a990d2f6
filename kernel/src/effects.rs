//! What a cell must undo when a life ends: last in, first out, each step caught and timed.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use crate::error::panic_text;
use crate::listener::Replicas;
use crate::{Cell, Strategy};

pub(crate) enum Effect {
    /// Undone by dropping it.
    Keep(Box<dyn Send>),
    Undo(BoxFuture<'static, ()>),
    Child(Cell),
}

#[derive(Default)]
pub(crate) struct Effects {
    stack: BTreeMap<u64, Effect>,
    next: u64,
    /// The cell has ended for good, so nobody would undo a new effect.
    closed: bool,
    /// Cancelled as the present life ends.
    life: Option<CancellationToken>,
    pub(crate) replicas: Option<Arc<Replicas>>,
    /// Rows and listeners added in the present life; it numbers them alike after each restart.
    pub(crate) positions: u32,
}

impl Effects {
    pub(crate) fn children(&self) -> Vec<Cell> {
        let children = self.stack.values().filter_map(|effect| match effect {
            Effect::Child(child) => Some(child.clone()),
            _ => None,
        });
        children.collect()
    }
}

impl Cell {
    /// Takes `effect` on and gives its key. A cell that has ended for good undoes it at once.
    pub(crate) fn own(&self, effect: Effect) -> u64 {
        let mut effects = self.0.effects.lock();
        effects.next += 1;
        let key = effects.next;
        if !effects.closed {
            effects.stack.insert(key, effect);
            return key;
        }
        drop(effects);
        match effect {
            Effect::Keep(value) => drop(value),
            Effect::Child(child) => child.request_stop(),
            Effect::Undo(undo) => {
                let cell = self.clone();
                self.worker().arbiter.spawn(async move { cell.contain(undo).await });
            }
        }
        key
    }

    pub(crate) fn disown(&self, key: u64) {
        let effect = self.0.effects.lock().stack.remove(&key);
        drop(effect);
    }

    pub(crate) fn life(&self) -> CancellationToken {
        let mut effects = self.0.effects.lock();
        let closed = effects.closed;
        let life = effects.life.get_or_insert_default().clone();
        if closed {
            life.cancel();
        }
        life
    }

    /// Refuses further effects, and undoes any that came late.
    pub(crate) async fn close(&self) {
        self.0.effects.lock().closed = true;
        self.unwind().await;
    }

    pub(crate) async fn unwind(&self) {
        let (life, replicas) = {
            let mut effects = self.0.effects.lock();
            effects.positions = 0;
            (effects.life.take(), effects.replicas.take())
        };
        life.inspect(CancellationToken::cancel);
        drop(replicas);
        if self.0.spec.strategy == Strategy::Pool {
            self.children().iter().for_each(Cell::request_stop);
        }
        loop {
            let last = self.0.effects.lock().stack.pop_last();
            match last {
                None => return,
                // A child bounds each of its own steps, and may have many.
                Some((_, Effect::Child(child))) => child.stop().await,
                Some((_, Effect::Keep(value))) => self.contain_now(|| drop(value)),
                Some((_, Effect::Undo(undo))) => Box::pin(self.contain(undo)).await,
            }
        }
    }

    /// Runs one step of a cleanup so that neither a panic nor a hang keeps the rest from running.
    pub(crate) async fn contain(&self, step: impl Future<Output = ()>) {
        let limit = self.0.workers.deadlines.undo;
        match tokio::time::timeout(limit, AssertUnwindSafe(step).catch_unwind()).await {
            Ok(Ok(())) => {}
            Ok(Err(panic)) => tracing::error!("a cleanup of `{}` {}", self.path(), panic_text(panic)),
            Err(_) => tracing::error!("a cleanup of `{}` was abandoned after {limit:?}", self.path()),
        }
    }

    pub(crate) fn contain_now(&self, step: impl FnOnce()) {
        if let Err(panic) = std::panic::catch_unwind(AssertUnwindSafe(step)) {
            tracing::error!("`{}` {}", self.path(), panic_text(panic));
        }
    }
}
