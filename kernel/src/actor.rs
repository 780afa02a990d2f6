//! Actors and their addresses, over actix's mailboxes.

use std::cell::RefCell;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use actix::dev::channel::{AddressReceiver, channel};
use actix::dev::{ActorContext, ActorFutureExt, AsyncContext, Context, ContextFut};
use futures::future::LocalBoxFuture;
use tokio::sync::oneshot;

use crate::cell::Exit;
use crate::{Cell, Ctx, Error, Fault, State, describe};

/// State that one cell owns, and that messages reach one at a time. See [`Ctx::spawn`].
pub trait Actor: Sized + 'static {
    /// What it receives; usually an enum whose variants carry a [`Reply`].
    type Message: Send + 'static;

    /// Handles one message, without blocking. A panic here restarts the actor. For an answer that
    /// takes time, use [`Ctx::reply_with`].
    fn handle(&mut self, message: Self::Message);

    /// Runs after an orderly stop, once the cell's effects are undone. Never runs after a crash.
    fn stopped(self) -> impl Future<Output = ()> {
        async {}
    }
}

/// The actor of a cell that only runs a future or owns effects.
impl Actor for () {
    type Message = Infallible;

    fn handle(&mut self, never: Infallible) {
        match never {}
    }
}

/// Where the answer to [`Address::ask`] goes. Dropping it fails that request alone.
pub type Reply<T> = oneshot::Sender<T>;

/// Sends to an actor, from any thread. It stays valid across restarts.
pub struct Address<A: Actor> {
    mailbox: actix::Addr<Host<A>>,
    cell: Cell,
}

impl<A: Actor> Address<A> {
    pub(crate) fn new(cell: Cell) -> (Self, AddressReceiver<Host<A>>) {
        // Unbounded, because a full actix mailbox reorders. Senders bound themselves with semaphores.
        let (sender, receiver) = channel(0);
        (Self { mailbox: actix::Addr::new(sender), cell }, receiver)
    }

    /// Queues a message. One sender's messages arrive in order; an actor that has ended drops them.
    pub fn tell(&self, message: A::Message) {
        self.cell.0.mailbox.fetch_add(1, Ordering::Relaxed);
        self.mailbox.do_send(Letter(message));
    }

    /// Queues a message now, and gives a future of its reply.
    pub fn ask<T, M>(&self, message: M) -> impl Future<Output = Result<T, Error>> + Send + use<A, T, M>
    where
        T: Send,
        M: FnOnce(Reply<T>) -> A::Message,
    {
        let (reply, answer) = oneshot::channel();
        self.tell(message(reply));
        let cell = self.cell.clone();
        async move {
            // actix can strand a message that is sent just as its mailbox closes.
            let answer = tokio::select! {
                biased;
                answer = answer => answer.ok(),
                _ = cell.finished() => None,
            };
            answer.ok_or_else(|| Error::Gone { actor: cell.path() })
        }
    }

    /// The actor's cell.
    pub fn cell(&self) -> &Cell {
        &self.cell
    }
}

impl<A: Actor> Clone for Address<A> {
    fn clone(&self) -> Self {
        Self { mailbox: self.mailbox.clone(), cell: self.cell.clone() }
    }
}

/// The actix actor that hosts one life after another.
pub(crate) struct Host<A>(Rc<RefCell<Life<A>>>);

struct Life<A> {
    cell: Cell,
    state: Option<A>,
    fault: Option<Fault>,
}

struct Letter<M>(M);

impl<M> actix::Message for Letter<M> {
    type Result = ();
}

impl<A: Actor> actix::Actor for Host<A> {
    type Context = Context<Self>;
}

impl<A: Actor> actix::Supervised for Host<A> {}

impl<A: Actor> actix::Handler<Letter<A::Message>> for Host<A> {
    type Result = ();

    fn handle(&mut self, Letter(message): Letter<A::Message>, _: &mut Context<Self>) {
        let life = &mut *self.0.borrow_mut();
        life.cell.0.mailbox.fetch_sub(1, Ordering::Relaxed);
        if let Some(state) = &mut life.state {
            state.handle(message);
        }
    }
}

/// Gives the actor's state, or nothing if its work is already done.
pub(crate) type Start<A> = Box<dyn FnMut(Ctx) -> LocalBoxFuture<'static, Result<Option<A>, Fault>> + Send>;

/// One mailbox, and the means to put a fresh actor behind it.
pub(crate) struct Incarnations<A: Actor> {
    future: ContextFut<Host<A>, Context<Host<A>>>,
    life: Rc<RefCell<Life<A>>>,
    start: Start<A>,
    /// A cell ends when its owner says so, not when the last address is dropped.
    _connected: actix::Addr<Host<A>>,
}

impl<A: Actor> Incarnations<A> {
    pub(crate) fn new(address: Address<A>, receiver: AddressReceiver<Host<A>>, start: Start<A>) -> Self {
        let life = Rc::new(RefCell::new(Life { cell: address.cell, state: None, fault: None }));
        let future = Context::with_receiver(receiver).into_future(Host(life.clone()));
        Self { future, life, start, _connected: address.mailbox }
    }

    /// Runs one life. The mailbox waits until the state is built.
    pub(crate) async fn live(&mut self, ctx: &Ctx) -> Exit {
        let starting = actix::fut::wrap_future::<_, Host<A>>((self.start)(ctx.clone()));
        self.future.ctx().wait(starting.map(|started, host, context| {
            let life = &mut *host.0.borrow_mut();
            match started {
                Ok(state) => life.state = state,
                Err(fault) => life.fault = Some(fault),
            }
            match life.state {
                Some(_) => life.cell.set_state(State::Running),
                None => context.stop(),
            }
        }));
        (&mut self.future).await;
        self.life.borrow_mut().fault.take().map_or(Exit::Finished, |fault| Exit::Crashed(describe(&*fault)))
    }

    /// Drops whatever the ended life was awaiting, and hands its state over.
    pub(crate) fn halt(&mut self, cell: &Cell) -> Option<A> {
        cell.contain_now(|| _ = self.future.restart());
        self.life.borrow_mut().state.take()
    }
}

impl<A: Actor> Drop for Incarnations<A> {
    fn drop(&mut self) {
        // Else actix would poll the actor once more as it drops the future.
        self.future.ctx().terminate();
    }
}
