//! Typed events. Each has one of four dispatch modes, fixed by the trait that it implements.
//!
//! An event is heard in the scope that it is sent from and in those above. Listeners run in profile
//! order, whichever plugin happened to start first. Every dispatch but a notice fails closed: it waits for
//! a listener that is down, and fails if that stays down.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};

use crate::ctx::Ctx;
use crate::error::{Error, Fault};
use crate::listener::{Cursor, Listener};

/// A backstop for a dispatch that hangs. It leaves room for a slow model or hook, which have limits of their own.
const LONGEST_DISPATCH: Duration = Duration::from_secs(3600);

/// A notice. Nobody waits for its listeners.
pub trait Emit: Send + Sync + 'static {
    /// Such as `agent/status`.
    const NAME: &'static str;
}

/// An event whose listeners all run at once, and are waited for.
pub trait Parallel: Send + Sync + 'static {
    /// Such as `agent/setup`.
    const NAME: &'static str;
    /// How long each listener may take.
    const DEADLINE: Duration = Duration::from_secs(60);
}

/// An event whose listeners run in turn, until one bails with a value.
pub trait Serial: Send + Sync + 'static {
    /// Such as `tools/guard`.
    const NAME: &'static str;
    /// Whether it decides if something may happen. It then needs every policy row to be running, and has the
    /// kernel's policy deadline.
    const POLICY: bool = false;
    /// How long a dispatch may take. `None` is for one that waits for a person, or for work with a limit of its own.
    const DEADLINE: Option<Duration> = Some(LONGEST_DISPATCH);
    /// What a listener ends the dispatch with.
    type Bail: Send + 'static;
}

/// Around-middleware: each listener may change the event, call the rest, and change the result.
pub trait Waterfall: Send + Sized + 'static {
    /// Such as `tools/execute`.
    const NAME: &'static str;
    /// Whether it decides if something may happen. It then needs every policy row to be running, and has the
    /// kernel's policy deadline.
    const POLICY: bool = false;
    /// How long a dispatch may take. `None` is for one that waits for a person, or for work with a limit of its own.
    const DEADLINE: Option<Duration> = Some(LONGEST_DISPATCH);
    /// What flows back.
    type Output: Send + 'static;
}

type Answer<T> = BoxFuture<'static, Result<T, Fault>>;
type OnEmit<E> = Box<dyn Fn(&E) + Send + Sync>;
type OnParallel<E> = Box<dyn Fn(Arc<E>) -> Answer<()> + Send + Sync>;
type OnSerial<E> = Box<dyn Fn(Arc<E>) -> Answer<Option<<E as Serial>::Bail>> + Send + Sync>;
type Around<E> = Box<dyn Fn(E, Next<E>) -> Answer<<E as Waterfall>::Output> + Send + Sync>;
type Last<E> = dyn Fn(E) -> Answer<<E as Waterfall>::Output> + Send + Sync;

/// The rest of a waterfall. Not running it short-circuits; running it twice repeats it.
pub struct Next<E: Waterfall> {
    cursor: Cursor<Around<E>>,
    chain: Arc<Chain<Last<E>>>,
}

/// What all the hops of one waterfall share.
struct Chain<F: ?Sized> {
    sender: Ctx,
    last: F,
}

impl<E: Waterfall> Next<E> {
    /// Passes the event to the next listener's cell, or to the built-in behaviour after the last.
    pub async fn run(&self, event: E) -> Result<E::Output, Fault> {
        let mut cursor = self.cursor.clone();
        let Some(listener) = cursor.next(&self.chain.sender).await? else {
            return (self.chain.last)(event).await;
        };
        let rest = Self { cursor, chain: self.chain.clone() };
        let handle = listener.clone();
        listener.replicas.ask(move || (handle.handler)(event, rest)).await
    }
}

impl Ctx {
    /// Listens to a notice. `handler` runs in a mailbox: it must not block, and it sees all notices
    /// from one arbiter in the order that they were sent.
    pub fn on<E: Emit>(&self, handler: impl Fn(&E) + Send + Sync + 'static) {
        self.optional().listen::<OnEmit<E>>(Box::new(handler));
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
        self.cell().0.policy.fetch_or(E::POLICY && self.cell().is_row(), Ordering::Relaxed);
        self.listen::<OnSerial<E>>(Box::new(move |event| handler(event).boxed()));
    }

    /// Joins a waterfall. A listener that only observes must still call [`Next::run`].
    pub fn around<E: Waterfall, F>(&self, handler: impl Fn(E, Next<E>) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<E::Output, Fault>> + Send + 'static,
    {
        self.cell().0.policy.fetch_or(E::POLICY && self.cell().is_row(), Ordering::Relaxed);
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
        let mut cursor = Cursor::start(self, false).await?;
        let mut listeners = Vec::new();
        while let Some(listener) = cursor.next(self).await? {
            listeners.push(listener);
        }
        self.ask_all(listeners, event, E::DEADLINE).await
    }

    /// As [`Ctx::parallel`], with only the listeners that are up.
    pub(crate) async fn parallel_now<E: Parallel>(&self, event: E, limit: Duration) -> Result<(), Fault> {
        let mut listeners = self.entries::<Listener<OnParallel<E>>>().to_vec();
        listeners.retain(|listener| !listener.replicas.ended());
        self.ask_all(listeners, event, limit).await
    }

    async fn ask_all<E: Parallel>(
        &self,
        listeners: Vec<Arc<Listener<OnParallel<E>>>>,
        event: E,
        limit: Duration,
    ) -> Result<(), Fault> {
        let event = Arc::new(event);
        let mut answers = Vec::with_capacity(listeners.len());
        for listener in listeners {
            let (replicas, event) = (listener.replicas.clone(), event.clone());
            answers.push(async move {
                let answer = replicas.ask(move || (listener.handler)(event));
                self.workers().timeout(limit, answer).await.unwrap_or_else(|| {
                    let what = format!("the `{}` listener of `{}`", E::NAME, replicas.owner.cell().path());
                    Err(Error::TimedOut { what, limit }.into())
                })
            });
        }
        join_all(answers).await.into_iter().collect()
    }

    /// Runs the listeners in turn, until one bails or fails.
    pub async fn serial<E: Serial>(&self, event: E) -> Result<Option<E::Bail>, Fault> {
        let event = Arc::new(event);
        let mut cursor = Cursor::<OnSerial<E>>::start(self, E::POLICY).await?;
        let dispatch = pin!(async {
            while let Some(listener) = cursor.next(self).await? {
                let (handle, event) = (listener.clone(), event.clone());
                if let Some(bail) = listener.replicas.ask(move || (handle.handler)(event)).await? {
                    return Ok(Some(bail));
                }
            }
            Ok(None)
        });
        self.bound(E::NAME, E::POLICY, E::DEADLINE, dispatch).await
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
        let cursor = Cursor::start(self, E::POLICY).await?;
        let chain = Arc::new(Chain { sender: self.clone(), last: move |event| last(event).boxed() });
        let next = Next { cursor, chain };
        self.bound(E::NAME, E::POLICY, E::DEADLINE, pin!(next.run(event))).await
    }

    /// Takes the dispatch pinned, since a future that is moved into another takes its room twice.
    async fn bound<T>(
        &self,
        event: &'static str,
        policy: bool,
        deadline: Option<Duration>,
        dispatch: Pin<&mut impl Future<Output = Result<T, Fault>>>,
    ) -> Result<T, Fault> {
        let deadline = if policy { Some(self.workers().deadlines.policy) } else { deadline };
        let Some(limit) = deadline else { return dispatch.await };
        let too_slow = || Err(Error::TimedOut { what: format!("the listeners of `{event}`"), limit }.into());
        self.workers().timeout(limit, dispatch).await.unwrap_or_else(too_slow)
    }
}
