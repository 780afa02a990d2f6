//! Delivery to one listener: a message to its plugin's cell on the sender's own arbiter.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use crate::error::panic_text;
use crate::{Actor, Address, Cell, Ctx, Entry, Error, Fault, OnLimit, Reply, Spec};

/// A handler in a scope. Its name sorts it among the other listeners of its event.
pub(crate) struct Listener<H> {
    order: String,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) handler: H,
}

impl<H: Send + Sync + 'static> Entry for Listener<H> {
    fn name(&self) -> &str {
        &self.order
    }
}

/// The cells that run one owner's listeners, one per arbiter and started on first use.
/// A hop within an arbiter costs a thirtieth of one across.
pub(crate) struct Replicas {
    owner: Ctx,
    life: CancellationToken,
    cells: Box<[OnceLock<Address<Replica>>]>,
}

struct Replica(Cell);

type Job = Box<dyn FnOnce(&Cell) + Send>;

impl Actor for Replica {
    type Message = Job;

    fn handle(&mut self, job: Job) {
        self.0.contain_now(|| job(&self.0));
    }
}

impl Replicas {
    /// Whether the owner has begun to unload.
    pub(crate) fn ended(&self) -> bool {
        self.life.is_cancelled()
    }

    /// Runs `job` in the mailbox, so that one sender's events are handled in order.
    pub(crate) fn tell(&self, job: impl FnOnce() + Send + 'static) {
        self.local().tell(Box::new(|_| job()));
    }

    /// Runs the future that `job` makes off the mailbox, so that listeners are re-entrant. A panic
    /// fails this request alone; the future is dropped if the caller hangs up or the owner unloads.
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> BoxFuture<'static, Result<T, Fault>> + Send + 'static,
    ) -> Result<T, Fault> {
        let life = self.life.clone();
        let answer = async move |cell: Cell, mut reply: Reply<Result<T, Fault>>| {
            let work = pin!(AssertUnwindSafe(async { job().await }).catch_unwind());
            let outcome = tokio::select! {
                biased;
                outcome = cell.worker().watch(&cell, work) => outcome,
                () = life.cancelled() => return,
                () = reply.closed() => return,
            };
            let crashed = |panic| Error::Crashed { actor: cell.path(), cause: panic_text(panic) };
            let _ = reply.send(outcome.unwrap_or_else(|panic| Err(crashed(panic).into())));
        };
        self.local().ask(|reply| Box::new(|cell| drop(actix::spawn(answer(cell.clone(), reply))))).await?
    }

    fn local(&self) -> &Address<Replica> {
        let worker = self.owner.cell().0.workers.current();
        self.cells[worker].get_or_init(|| {
            let replica = self.owner.child_on(worker, Spec::new("listeners").on_limit(OnLimit::Persist));
            replica.adopt(Box::new(|ctx| async move { Ok(Some(Replica(ctx.cell().clone()))) }.boxed_local()))
        })
    }
}

impl Ctx {
    pub(crate) fn listen<H: Send + Sync + 'static>(&self, handler: H) {
        let life = self.cell().life();
        let make = || {
            let cells = (0..self.cell().0.workers.count()).map(|_| OnceLock::new()).collect();
            Arc::new(Replicas { owner: self.clone(), life, cells })
        };
        let replicas = self.cell().0.effects.lock().replicas.get_or_insert_with(make).clone();
        // The cell's address only keeps two owners at one position from colliding or shadowing.
        let order = format!("{}{}@{:p}", self.place.rank as u8, self.next_position(), Arc::as_ptr(&self.cell().0));
        if let Err(error) = self.register(Listener { order, replicas, handler }) {
            tracing::error!("a listener of `{}` was not added: {error}", self.cell().path());
        }
    }

    /// Waits until this cell's listeners have handled every event emitted so far.
    pub async fn drain(&self) {
        let Some(replicas) = self.cell().0.effects.lock().replicas.clone() else { return };
        for replica in replicas.cells.iter().filter_map(OnceLock::get) {
            let _ = replica.ask(|reply| Box::new(|_| _ = reply.send(()))).await;
        }
    }
}
