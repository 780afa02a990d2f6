//! Reading requests, running them in their lanes, and ending well.

use std::io::{self, BufReader};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use troupe_messages::agent::Agents;
use troupe_messages::ids::SessionId;
use troupe_messages::records::Cause;

use super::error::Code;
use super::lanes::Lanes;
use super::server::{Answer, Server, encode};
use super::wire::{self, Frame, Params};

/// Requests in flight. Past this the server stops reading, which slows the client to its pace.
const IN_FLIGHT: u32 = 1024;
/// A large request counts once more for each this many bytes.
const REQUEST_BYTES: usize = 64 << 10;
/// Requests that wait for work to end. They do not count as in flight, or they could block their own cancel.
const WAITING: usize = 1 << 16;
/// How long a shutdown waits for the requests before it.
const GRACE: Duration = Duration::from_secs(10);

pub(super) struct Connection {
    server: Arc<Server>,
    frames: mpsc::UnboundedReceiver<io::Result<(Frame, OwnedSemaphorePermit)>>,
    waiting: Arc<Semaphore>,
    lanes: Lanes,
}

impl Connection {
    /// Starts reading standard input. Parsing happens on that thread, so a large line stalls no actor.
    pub(super) fn open(server: Arc<Server>, line_limit: u64) -> io::Result<Self> {
        let (sender, frames) = mpsc::unbounded_channel();
        let (permits, runtime) = (Arc::new(Semaphore::new(IN_FLIGHT as usize)), tokio::runtime::Handle::current());
        std::thread::Builder::new().name("troupe-input".into()).spawn(move || {
            let mut input = BufReader::with_capacity(REQUEST_BYTES, io::stdin().lock());
            while let Some(read) = wire::read(&mut input, line_limit).transpose() {
                let (frame, size) = match read {
                    Ok(read) => read,
                    Err(error) => return drop(sender.send(Err(error))),
                };
                let weight = (1 + size / REQUEST_BYTES).min(IN_FLIGHT as usize) as u32;
                let Ok(permit) = runtime.block_on(permits.clone().acquire_many_owned(weight)) else { return };
                if sender.send(Ok((frame, permit))).is_err() {
                    return;
                }
            }
        })?;
        Ok(Self { server, frames, waiting: Arc::new(Semaphore::new(WAITING)), lanes: Lanes::default() })
    }

    /// Serves until the input ends or asks for a shutdown, and gives the id of that request.
    pub(super) async fn serve(&mut self) -> io::Result<Option<Value>> {
        while let Some((frame, permit)) = self.frames.recv().await.transpose()? {
            match frame {
                Frame::Invalid { id, error } => self.server.feed.respond(&id, &Err(error)),
                Frame::Response { id, result } => self.server.asks.answered(&id, result),
                Frame::Request { id, method, .. } if method == "shutdown" => {
                    let _ = tokio::time::timeout(GRACE, self.lanes.drained()).await;
                    return Ok(id);
                }
                // It changes what later requests mean, so it runs alone.
                Frame::Request { id, method, params } if method == "initialize" => {
                    self.lanes.drained().await;
                    self.request(id, method, params, permit).await;
                }
                Frame::Request { id, method, params } => {
                    let request = self.request(id, method, params, permit);
                    self.server.ctx.detach(request);
                }
            }
        }
        // A script that pipes its requests in still wants every answer, though it can give none.
        self.server.asks.hang_up();
        self.lanes.drained().await;
        let _ = self.waiting.acquire_many(WAITING as u32).await;
        Ok(None)
    }

    /// Gives the request its place in line now, and returns the rest of its handling.
    fn request(
        &mut self,
        id: Option<Value>,
        method: String,
        params: Params,
        permit: OwnedSemaphorePermit,
    ) -> impl Future<Output = ()> + Send + use<> {
        let session = params.peek("sessionId");
        let forked = params.peek("newSessionId").filter(|forked| Some(*forked) != session);
        let mut tickets: Vec<_> = session.into_iter().chain(forked).map(|session| self.lanes.join(session)).collect();
        let running = self.lanes.enter();
        if let Some(session) = session.filter(|_| method == "session/cancel") {
            self.interrupt_command(&session.into());
        }
        let (server, waiting) = (self.server.clone(), self.waiting.clone());
        async move {
            for ticket in &mut tickets {
                ticket.turn().await;
            }
            let respond = |outcome| {
                if let Some(id) = &id {
                    server.feed.respond(id, &outcome);
                }
            };
            let call = AssertUnwindSafe(async { server.call(&method, params)?.await }).catch_unwind();
            match call.await.unwrap_or_else(|_| Err(Code::Internal.because(format!("`{method}` panicked")))) {
                Ok(Answer::Now(result)) => respond(Ok(result)),
                Ok(Answer::Before(result, _held)) => respond(Ok(result)),
                Ok(Answer::Later(outcome)) => {
                    let admitted = waiting.try_acquire();
                    drop((tickets, permit, running));
                    match admitted {
                        Ok(_waiting) => respond(outcome.await),
                        Err(_) => respond(Err(Code::Refused.because(format!("{WAITING} requests already wait")))),
                    }
                }
                Err(error) => respond(Err(error)),
            }
        }
    }

    /// A command such as `/compact` holds its lane, so a cancel must reach it out of turn.
    fn interrupt_command(&self, session: &SessionId) {
        if self.server.commanding.lock().contains(session)
            && let Some(agent) = self.server.ctx.service::<dyn Agents>().ok().and_then(|agents| agents.get(session))
        {
            agent.cancel(Cause::user());
        }
    }

    /// Closes every session, so that another process can take it as soon as `shutdown` is answered.
    /// Gives those that were at work.
    pub(super) async fn close(&self, shutdown: Option<Value>) -> Vec<SessionId> {
        let loaded = self.server.ctx.service::<dyn Agents>().map(|agents| agents.loaded()).unwrap_or_default();
        let mut unfinished: Vec<_> =
            loaded.iter().filter(|agent| agent.is_running()).map(|agent| agent.root().id().clone()).collect();
        unfinished.sort();
        unfinished.dedup();
        join_all(loaded.iter().filter(|agent| agent.parent().is_none()).map(|agent| agent.close())).await;
        self.server.ctx.drain().await;
        let _ = tokio::time::timeout(crate::LAST_WORDS, self.waiting.acquire_many(WAITING as u32)).await;
        if let Some(id) = shutdown {
            self.server.feed.respond(&id, &encode(json!({})));
        }
        unfinished
    }
}
