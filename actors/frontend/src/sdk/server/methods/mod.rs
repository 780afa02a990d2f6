//! The methods of the protocol, and what they share. They run off the server's mailbox, and keep no state.

mod initialize;
mod inspect;
mod sessions;
mod settings;
mod turns;
mod workflow;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::{Semaphore, watch};
use troupe_client::Client;
use troupe_kernel::{Address, Ctx};
use troupe_messages::agent::{Agent, Delivery};
use troupe_messages::ids::SessionId;

use super::{Defaults, Message, Request, Server};
use crate::sdk::Unfinished;
use crate::sdk::error::{Code, Result, RpcError};
use crate::sdk::feed::{Feed, Hold, encode};
use crate::sdk::wire::Params;

/// How many prompts make a session at once. A start takes more memory than a stream, so a flood waits its turn.
const STARTING: usize = 64;
/// Requests that wait for work to end. They do not count as in flight, or they could block their own cancel.
const WAITING: usize = 1 << 16;

/// A method's answer.
enum Answer {
    Now(Box<RawValue>),
    /// It goes out just before the notifications that are held.
    Before(Box<RawValue>, Hold),
    /// It takes time, during which the session's other requests go on.
    Later(BoxFuture<'static, Result<Box<RawValue>>>),
}

impl Answer {
    fn of(result: impl Serialize) -> Result<Self> {
        encode(result).map(Self::Now)
    }

    fn done() -> Result<Self> {
        Self::of(json!({}))
    }
}

pub(super) struct Api {
    pub(super) client: Client,
    pub(super) feed: Arc<Feed>,
    server: Address<Server>,
    defaults: watch::Receiver<Option<Defaults>>,
    continue_unfinished: Option<Unfinished>,
    starting: Semaphore,
    waiting: Semaphore,
}

impl Api {
    pub(super) fn new(
        client: Client,
        feed: Arc<Feed>,
        server: &Address<Server>,
        defaults: watch::Receiver<Option<Defaults>>,
        continue_unfinished: Option<Unfinished>,
    ) -> Arc<Self> {
        let starting = Semaphore::new(STARTING);
        let waiting = Semaphore::new(WAITING);
        Arc::new(Self { client, feed, server: server.clone(), defaults, continue_unfinished, starting, waiting })
    }

    /// Runs a request for as long as it must hold up its session's others. The rest of it is detached on `ctx`.
    pub(super) async fn serve(self: Arc<Self>, request: Box<Request>, ctx: Ctx) {
        let Request { method, params, responder, in_flight: _in_flight } = *request;
        let call = AssertUnwindSafe(async { self.call(&method, params)?.await }).catch_unwind();
        match call.await.unwrap_or_else(|_| Err(Code::Internal.because(format!("`{method}` panicked")))) {
            Ok(Answer::Now(result)) => responder.respond(Ok(result)),
            Ok(Answer::Before(result, _held)) => responder.respond(Ok(result)),
            Ok(Answer::Later(result)) => ctx.detach(async move {
                responder.respond(match self.waiting.try_acquire() {
                    Ok(_waiting) => result.await,
                    Err(_) => Err(Code::Refused.because(format!("{WAITING} requests already wait"))),
                });
            }),
            Err(error) => responder.respond(Err(error)),
        }
    }

    /// Starts a method. Each is boxed by itself, so a request is no larger than it needs to be.
    fn call(&self, method: &str, params: Params) -> Result<BoxFuture<'_, Result<Answer>>> {
        let call = match method {
            "initialize" => return Ok(initialize::initialize(self, params).boxed()),
            "session/prompt" => turns::prompt(self, params).boxed(),
            "session/steer" => turns::interject(self, Delivery::Steer, params).boxed(),
            "session/inject" => turns::interject(self, Delivery::Inject, params).boxed(),
            "session/cancel" => turns::cancel(self, params).boxed(),
            "session/wait" => turns::wait(self, params).boxed(),
            "session/command" => turns::command(self, params).boxed(),
            "session/create" => sessions::create(self, params).boxed(),
            "session/configure" => sessions::configure(self, params).boxed(),
            "session/resume" => sessions::resume(self, params).boxed(),
            "session/fork" => sessions::fork(self, params).boxed(),
            "session/close" => sessions::close(self, params).boxed(),
            "session/working-directory/get" => sessions::get_directory(self, params).boxed(),
            "session/working-directory/set" => sessions::set_directory(self, params).boxed(),
            "session/list" => inspect::list(self, params).boxed(),
            "session/events" => inspect::events(self, params).boxed(),
            "session/commands" => inspect::commands(self, params).boxed(),
            "workflow/run" => workflow::run(self, params).boxed(),
            "actors/tree" => inspect::tree(self, params).boxed(),
            _ => return Err(Code::UnknownMethod.because(format!("there is no method `{method}`"))),
        };
        self.defaults().map(|_| call)
    }

    fn defaults(&self) -> Result<Defaults> {
        self.defaults.borrow().clone().ok_or_else(|| Code::NotInitialized.because("send `initialize` first"))
    }

    async fn is_open(&self, id: &SessionId) -> Result<bool> {
        Ok(self.server.ask(|reply| Message::AreOpen(vec![id.clone()], reply)).await? == [true])
    }

    /// An open session's agent, or a subagent that is loaded.
    async fn agent(&self, id: &SessionId) -> Result<Agent> {
        let agents = self.client.agents().await?;
        if self.is_open(id).await? {
            return Ok(agents.wake(id).await?);
        }
        agents.get(id).ok_or_else(|| not_open(id))
    }
}

fn not_open(id: &SessionId) -> RpcError {
    Code::NotOpen.because(format!("session {id} is not open; use `session/resume`, or `session/prompt` to make it"))
}
