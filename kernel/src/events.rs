//! Typed events. Each has one of four dispatch modes, fixed by the trait that it implements.
//!
//! An event is heard in the scope that it is sent from and in those above. Listeners run in profile
//! order, whichever plugin happened to start first.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};

use crate::listener::Listener;
use crate::{Ctx, Entries, Fault};

/// A notice. Nobody waits for its listeners.
pub trait Emit: Send + Sync + 'static {
    /// Such as `agent/status`.
    const NAME: &'static str;
}

/// An event whose listeners all run at once, and are waited for.
pub trait Parallel: Send + Sync + 'static {
    /// Such as `agent/setup`.
    const NAME: &'static str;
}

/// An event whose listeners run in turn, until one bails with a value.
pub trait Serial: Send + Sync + 'static {
    /// Such as `tools/guard`.
    const NAME: &'static str;
    /// Whether dispatch fails closed: it is an error if a policy plugin is down or slow.
    const POLICY: bool = false;
    /// What a listener ends the dispatch with.
    type Bail: Send + 'static;
}

/// Around-middleware: each listener may change the event, call the rest, and change the result.
pub trait Waterfall: Send + Sized + 'static {
    /// Such as `tools/execute`.
    const NAME: &'static str;
    /// Whether dispatch fails closed: it is an error if a policy plugin is down or slow.
    const POLICY: bool = false;
    /// What flows back.
    type Output: Send + 'static;
}

type Answer<T> = BoxFuture<'static, Result<T, Fault>>;
type OnEmit<E> = Box<dyn Fn(&E) + Send + Sync>;
type OnParallel<E> = Box<dyn Fn(Arc<E>) -> Answer<()> + Send + Sync>;
type OnSerial<E> = Box<dyn Fn(Arc<E>) -> Answer<Option<<E as Serial>::Bail>> + Send + Sync>;
type Around<E> = Box<dyn Fn(E, Next<E>) -> Answer<<E as Waterfall>::Output> + Send + Sync>;

/// The rest of a waterfall. Not running it short-circuits; running it twice repeats it.
pub struct Next<E: Waterfall> {
    listeners: Entries<Listener<Around<E>>>,
    position: usize,
    last: Arc<dyn Fn(E) -> Answer<E::Output> + Send + Sync>,
}

impl<E: Waterfall> Next<E> {
    /// Passes the event to the next listener's cell, or to the built-in behaviour after the last.
    pub async fn run(&self, event: E) -> Result<E::Output, Fault> {
        let mut remaining = self.listeners.iter().enumerate().skip(self.position);
        let Some((index, listener)) = remaining.find(|(_, listener)| E::POLICY || !listener.replicas.ended()) else {
            return (self.last)(event).await;
        };
        let rest = Self { listeners: self.listeners.clone(), position: index + 1, last: self.last.clone() };
        let handle = listener.clone();
        listener.replicas.ask(move || (handle.handler)(event, rest)).await
    }
}

impl Ctx {
    /// Listens to a notice. `handler` runs in a mailbox: it must not block, and it sees all notices
    /// from one arbiter in the order that they were sent.
    pub fn on<E: Emit>(&self, handler: impl Fn(&E) + Send + Sync + 'static) {
        self.listen::<OnEmit<E>>(Box::new(handler));
    }

    /// Listens to a parallel event.
    pub fn on_parallel<E: Parallel, F>(&self, handler: impl Fn(Arc<E>) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<(), Fault>> + Send + 'static,
    {
        self.listen::<OnParallel<E>>(Box::new(move |event| handler(event).boxed()));
    }

    /// Listens to a serial event. `Some` bails.
    pub fn on_serial<E: Serial, F>(&self, handler: impl Fn(Arc<E>) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Option<E::Bail>, Fault>> + Send + 'static,
    {
        self.declare_policy_if(E::POLICY);
        self.listen::<OnSerial<E>>(Box::new(move |event| handler(event).boxed()));
    }

    /// Joins a waterfall. A listener that only observes must still call [`Next::run`].
    pub fn around<E: Waterfall, F>(&self, handler: impl Fn(E, Next<E>) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<E::Output, Fault>> + Send + 'static,
    {
        self.declare_policy_if(E::POLICY);
        self.listen::<Around<E>>(Box::new(move |event, next| handler(event, next).boxed()));
    }

    /// Sends a notice.
    pub fn emit<E: Emit>(&self, event: E) {
        let listeners = self.entries::<Listener<OnEmit<E>>>();
        if listeners.is_empty() {
            return;
        }
        let event = Arc::new(event);
        for listener in listeners.iter().filter(|listener| !listener.replicas.ended()) {
            let (handle, event) = (listener.clone(), event.clone());
            listener.replicas.tell(move || (handle.handler)(&event));
        }
    }

    /// Runs every listener at once, waits for all, and gives the first failure.
    pub async fn parallel<E: Parallel>(&self, event: E) -> Result<(), Fault> {
        let (listeners, event) = (self.await_entries::<Listener<OnParallel<E>>>().await, Arc::new(event));
        let mut answers = Vec::with_capacity(listeners.len());
        for listener in listeners.iter().filter(|listener| !listener.replicas.ended()) {
            let (handle, event) = (listener.clone(), event.clone());
            answers.push(listener.replicas.ask(move || (handle.handler)(event)));
        }
        join_all(answers).await.into_iter().collect()
    }

    /// Runs the listeners in turn, until one bails or fails.
    pub async fn serial<E: Serial>(&self, event: E) -> Result<Option<E::Bail>, Fault> {
        let event = Arc::new(event);
        let dispatch = |listeners: Entries<Listener<OnSerial<E>>>| async move {
            for index in 0..listeners.len() {
                let (handle, event) = (listeners[index].clone(), event.clone());
                if !E::POLICY && handle.replicas.ended() {
                    continue;
                }
                if let Some(bail) = listeners[index].replicas.ask(move || (handle.handler)(event)).await? {
                    return Ok(Some(bail));
                }
            }
            Ok(None)
        };
        self.dispatch(E::NAME, E::POLICY, dispatch).await
    }

    /// Runs a waterfall around `last`, the built-in behaviour.
    pub async fn waterfall<E: Waterfall, F>(
        &self,
        event: E,
        last: impl Fn(E) -> F + Send + Sync + 'static,
    ) -> Result<E::Output, Fault>
    where
        F: Future<Output = Result<E::Output, Fault>> + Send + 'static,
    {
        let last = Arc::new(move |event| last(event).boxed());
        let dispatch = |listeners| async move { Next { listeners, position: 0, last }.run(event).await };
        self.dispatch(E::NAME, E::POLICY, dispatch).await
    }
}
