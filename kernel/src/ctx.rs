//! The context through which code spawns actors and takes on effects.

use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::{Arc, Weak};

use futures::FutureExt;
use tokio::sync::oneshot;

use crate::actor::{Incarnations, Start};
use crate::effects::Effect;
use crate::error::panic_text;
use crate::mount::Place;
use crate::supervise::supervise;
use crate::workers::Workers;
use crate::{Actor, Address, Cell, Error, Fault, Reply, Restart, Scope, Spec, State};

/// A cell that owns whatever is registered or spawned here, and a scope that decides who sees it.
#[derive(Clone)]
pub struct Ctx {
    cell: Cell,
    scope: Scope,
    pub(crate) place: Arc<Place>,
}

impl Ctx {
    pub(crate) fn root(workers: Arc<Workers>) -> Self {
        let cell = Cell::new(Spec::new("root").restart(Restart::Temporary), Weak::new(), workers, 0);
        let root = Self { cell, scope: Scope::global(), place: Arc::default() };
        root.launch::<()>(0, Box::new(|_| async { Ok(Some(())) }.boxed_local()));
        root
    }

    /// The cell that owns this context's effects.
    pub fn cell(&self) -> &Cell {
        &self.cell
    }

    /// The scope that this context registers in and sends events from.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// The same owner in another scope. Ownership and visibility are separate links.
    pub fn in_scope(&self, scope: &Scope) -> Self {
        Self { scope: scope.clone(), ..self.clone() }
    }

    /// Runs `undo` when the cell's present life ends. Effects are undone in reverse order; one that
    /// panics or passes the undo deadline does not hold up the rest.
    pub fn defer(&self, undo: impl Future<Output = ()> + Send + 'static) {
        self.cell.own(Effect::Undo(undo.boxed()));
    }

    /// Drops `value` when the cell's present life ends, in order with the other effects.
    pub fn keep(&self, value: impl Send + 'static) {
        self.cell.own(Effect::Keep(Box::new(value)));
    }

    /// Starts a child actor. `start` builds its state, now and at each restart.
    pub fn spawn<A, F>(&self, spec: impl Into<Spec>, mut start: impl FnMut(Ctx) -> F + Send + 'static) -> Address<A>
    where
        A: Actor,
        F: Future<Output = Result<A, Fault>> + 'static,
    {
        self.child(spec.into()).adopt(Box::new(move |ctx| start(ctx).map(|state| state.map(Some)).boxed_local()))
    }

    /// Starts a child that has no state of its own and lives until it is stopped: a supervisor, or a
    /// scope's owner. `setup` registers and spawns what it owns, now and at each restart.
    pub fn supervisor<F>(&self, spec: impl Into<Spec>, mut setup: impl FnMut(Ctx) -> F + Send + 'static) -> Ctx
    where
        F: Future<Output = Result<(), Fault>> + 'static,
    {
        let child = self.child(spec.into());
        child.adopt::<()>(Box::new(move |ctx| setup(ctx).map(|done| done.map(Some)).boxed_local()));
        child
    }

    /// Starts a child that runs `work` and then ends. An error counts as a crash.
    pub fn task<F>(&self, spec: impl Into<Spec>, mut work: impl FnMut(Ctx) -> F + Send + 'static) -> Cell
    where
        F: Future<Output = Result<(), Fault>> + 'static,
    {
        let start: Start<()> = Box::new(move |ctx| {
            ctx.cell.set_state(State::Running);
            work(ctx).map(|done| done.map(|()| None)).boxed_local()
        });
        self.child(spec.into()).adopt(start).cell().clone()
    }

    /// Runs `work` once, as a child actor, and gives its result after its effects are undone.
    /// Dropping the future stops the actor.
    pub async fn run<T, F>(
        &self,
        spec: impl Into<Spec>,
        work: impl FnOnce(Ctx) -> F + Send + 'static,
    ) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = T> + 'static,
    {
        struct StopOnDrop(Cell);

        impl Drop for StopOnDrop {
            fn drop(&mut self) {
                self.0.request_stop();
            }
        }

        let (reply, mut answer) = oneshot::channel();
        let mut once = Some((work, reply));
        let child = StopOnDrop(self.task(spec.into().restart(Restart::Temporary), move |ctx| {
            let once = once.take();
            async move {
                if let Some((work, reply)) = once {
                    let _ = reply.send(work(ctx).await);
                }
                Ok(())
            }
        }));
        let status = child.0.finished().await;
        answer.try_recv().map_err(|_| match status.fault {
            Some(cause) => Error::Crashed { actor: child.0.name().to_owned(), cause: cause.to_string() },
            None => Error::Gone { actor: child.0.name().to_owned() },
        })
    }

    /// Runs `work` on the cell's arbiter, off its mailbox, until the cell's present life ends.
    /// A panic is logged and ends that work alone.
    pub fn detach(&self, work: impl Future<Output = ()> + Send + 'static) {
        let (cell, life) = (self.cell.clone(), self.cell.life());
        self.cell.worker().arbiter.spawn(async move {
            let work = pin!(AssertUnwindSafe(life.run_until_cancelled(work)).catch_unwind());
            if let Err(panic) = cell.worker().watch(&cell, work).await {
                tracing::error!("work detached from `{}` {}", cell.path(), panic_text(panic));
            }
        });
    }

    /// Answers a request off the mailbox, as [`Ctx::detach`]. The work is dropped if the caller hangs up.
    pub fn reply_with<T: Send + 'static>(&self, mut reply: Reply<T>, answer: impl Future<Output = T> + Send + 'static) {
        self.detach(async move {
            tokio::select! {
                answer = answer => drop(reply.send(answer)),
                () = reply.closed() => {}
            }
        });
    }

    /// A context on a new cell below this one, not yet running.
    pub(crate) fn child(&self, spec: Spec) -> Self {
        let worker = if spec.spread { self.cell.0.workers.next_in_turn() } else { self.cell.0.worker };
        self.child_on(worker, spec)
    }

    pub(crate) fn child_on(&self, worker: usize, spec: Spec) -> Self {
        let cell = Cell::new(spec, Arc::downgrade(&self.cell.0), self.cell.0.workers.clone(), worker);
        Self { cell, ..self.clone() }
    }

    /// Makes this context's cell an effect of its parent, and runs it.
    pub(crate) fn adopt<A: Actor>(&self, start: Start<A>) -> Address<A> {
        let key = self.cell.parent().map_or(0, |parent| parent.own(Effect::Child(self.cell.clone())));
        self.launch(key, start)
    }

    fn launch<A: Actor>(&self, key_in_parent: u64, start: Start<A>) -> Address<A> {
        let (address, receiver) = Address::new(self.cell.clone());
        let (ctx, own_address) = (self.clone(), address.clone());
        let launched = self.cell.worker().arbiter.spawn_fn(move || {
            actix::spawn(supervise(ctx, key_in_parent, Incarnations::new(own_address, receiver, start)));
        });
        if !launched {
            self.cell.set_state(State::Stopped); // The kernel has shut down.
        }
        address
    }
}
