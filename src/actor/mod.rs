//! Agents and tools for a host that is written with actix.
//!
//! An [`AgentActor`] is an ordinary actor in the host's own system. It takes [`Prompt`], [`Ask`], [`Cancel`] and
//! [`Monitor`], in the order in which they are sent. [`tool`] makes one of the host's actors a tool, and
//! [`Events`] is a stream that an actor can add to its context, or [forward](Events::forward) to a recipient.
//!
//! ```no_run
//! use actix::Actor;
//! use troupe::actor::{AgentActor, Ask};
//!
//! # async fn host(troupe: troupe::Troupe) -> Result<(), troupe::Fault> {
//! let agent = AgentActor::new(troupe.agent().create().await?).start();
//! println!("{}", agent.send(Ask::new("What does this project do?")).await??);
//! # Ok(())
//! # }
//! ```

mod monitor;
mod tool;

use std::collections::VecDeque;
use std::time::Duration;

use actix::{ActorFutureExt, AsyncContext, AtomicResponse, Context, Handler, Recipient, ResponseFuture, WrapFuture};
use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture, Shared};
use tokio::sync::oneshot;
use troupe_messages::content::Message;
use troupe_messages::ids::MessageId;
use troupe_messages::records::{Cause, Ending};

pub use self::monitor::{AgentFailed, FailureKind};
pub use self::tool::tool;
#[cfg(doc)]
use crate::Events;
use crate::{AgentRef, Error, Result};

/// How often a recipient is checked for having stopped, of which actix gives no notice.
const LIVENESS_CHECK: Duration = Duration::from_secs(1);

/// Queues a message as a turn of its own, as [`AgentRef::prompt`] does. The result comes once it is on disk.
#[derive(Debug)]
pub struct Prompt(Message);

/// Prompts the agent, and gives its last words once its whole tree is quiet, as [`AgentRef::ask`] does.
/// The asks to one address take turns, and its other messages do not wait for them.
#[derive(Debug)]
pub struct Ask(Message);

/// Cancels the agent's work, as [`AgentRef::cancel`] does, and the asks that wait their turn.
#[derive(Debug)]
pub struct Cancel;

/// From now on, tells the recipient of each of the agent's failures, until it stops or troupe shuts down.
#[derive(Debug)]
pub struct Monitor(pub Recipient<AgentFailed>);

impl Prompt {
    /// A prompt of text, or a whole [`Message`].
    pub fn new(message: impl Into<Message>) -> Self {
        Self(message.into())
    }
}

impl Ask {
    /// An ask of text, or a whole [`Message`].
    pub fn new(message: impl Into<Message>) -> Self {
        Self(message.into())
    }
}

impl actix::Message for Prompt {
    type Result = Result<MessageId>;
}

impl actix::Message for Ask {
    type Result = Result<String>;
}

impl actix::Message for Cancel {
    type Result = Result<()>;
}

impl actix::Message for Monitor {
    type Result = ();
}

/// An agent, as an actor of the host's. Stopping it leaves the agent at work.
#[derive(Debug)]
pub struct AgentActor {
    agent: AgentRef,
    /// The asks that wait for the one that is being answered.
    queued: VecDeque<(Message, oneshot::Sender<Result<String>>)>,
    /// Completes once that one has its answer.
    asking: Option<Shared<BoxFuture<'static, ()>>>,
}

impl AgentActor {
    /// An actor for `agent`, to be started as any other is.
    pub fn new(agent: AgentRef) -> Self {
        Self { agent, queued: VecDeque::new(), asking: None }
    }

    fn ask_next(&mut self, context: &mut Context<Self>) {
        self.asking = None;
        let Some((message, reply)) = self.queued.pop_front() else { return };
        let agent = self.agent.clone();
        let prompting = async move { agent.begin_ask(message, None).await };
        // The mailbox waits until the prompt is stored, so that a cancel that follows finds it.
        context.wait(prompting.into_actor(self).map(|ticket, actor, context| {
            let agent = actor.agent.clone();
            let answering = async move { Ok(agent.answer(&mut ticket?).await?.text) };
            let asking = answering.map(|answer| _ = reply.send(answer)).boxed().shared();
            actor.asking = Some(asking.clone());
            context.spawn(asking.into_actor(actor).map(|(), actor, context| actor.ask_next(context)));
        }));
    }
}

impl actix::Actor for AgentActor {
    type Context = Context<Self>;
}

impl Handler<Prompt> for AgentActor {
    type Result = AtomicResponse<Self, Result<MessageId>>;

    fn handle(&mut self, Prompt(message): Prompt, _: &mut Context<Self>) -> Self::Result {
        let agent = self.agent.clone();
        AtomicResponse::new(Box::pin(async move { agent.prompt(message).await }.into_actor(self)))
    }
}

impl Handler<Ask> for AgentActor {
    type Result = ResponseFuture<Result<String>>;

    fn handle(&mut self, Ask(message): Ask, context: &mut Context<Self>) -> Self::Result {
        let (reply, answer) = oneshot::channel();
        self.queued.push_back((message, reply));
        if self.asking.is_none() {
            self.ask_next(context);
        }
        Box::pin(async { answer.await.unwrap_or_else(|_| Err(Error::unanswered(Ending::Interrupted))) })
    }
}

impl Handler<Cancel> for AgentActor {
    type Result = AtomicResponse<Self, Result<()>>;

    fn handle(&mut self, _: Cancel, _: &mut Context<Self>) -> Self::Result {
        for (_, reply) in self.queued.drain(..) {
            let _ = reply.send(Err(Error::unanswered(Ending::Aborted { reason: Cause::user() })));
        }
        let agent = self.agent.clone();
        let asking = OptionFuture::from(self.asking.clone());
        let cancelling = async move {
            agent.cancel().await?;
            // The ask is judged now, before a later prompt can pass for its answer.
            asking.await;
            Ok(())
        };
        AtomicResponse::new(Box::pin(cancelling.into_actor(self)))
    }
}

impl Handler<Monitor> for AgentActor {
    type Result = ();

    fn handle(&mut self, Monitor(recipient): Monitor, _: &mut Context<Self>) {
        let client = self.agent.troupe.client();
        actix::spawn(monitor::run(client, self.agent.id().clone(), self.agent.events(), recipient));
    }
}

/// Completes once the recipient's actor has stopped.
async fn disconnected<M: actix::Message<Result: Send> + Send>(recipient: &Recipient<M>) {
    while recipient.connected() {
        tokio::time::sleep(LIVENESS_CHECK).await;
    }
}
