//! The actor that speaks JSON-RPC with one plugin, and holds it to its limits.
//!
//! It lives as long as the plugin's process or script. Whatever breaks a limit crashes the plugin's row, which ends
//! both, and fails every open request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};
use troupe_kernel::{Actor, ActorCtx, Cell, Fault, Reply, SpawnHandle, State};
use troupe_messages::agent::Agent;

use super::rpc::{Callback, Incoming, RpcError, Step};
use super::services::Services;
use crate::rate_limit::RateLimit;

/// What a plugin may send for one request, each message counting as at least [`SMALLEST_MESSAGE`].
const REQUEST_BYTES: usize = 64 << 20;
const SMALLEST_MESSAGE: usize = 256;
/// What it may send each second that belongs to no request, each message counting as at least 8 KiB.
const UNSOLICITED_BYTES: usize = 16 << 20;
const SMALLEST_UNSOLICITED: usize = 8 << 10;
const MAX_PENDING: usize = 50_000;

pub(super) enum Message {
    /// Sends the plugin this line, which is the request with this id.
    Call {
        id: u64,
        line: String,
        request: Request,
    },
    /// Nobody waits for that request any more.
    Cancel(u64),
    /// The plugin has written a line, or will write no more for this reason. The reply asks for the next.
    Line(Result<String, String>, Reply<()>),
    /// The answer to the plugin's callback `id`, for which it has `paused` a request.
    Respond {
        id: Value,
        answer: Result<Value, Fault>,
        paused: Option<u64>,
    },
    Timeout(u64),
}

/// One of troupe's requests.
pub(super) struct Request {
    /// The event, tool or method, for messages.
    pub(super) what: String,
    pub(super) agent: Option<Agent>,
    /// How long the plugin may take, again after each callback, even if nobody waits any more.
    pub(super) limit: Duration,
    /// Its first timeout then fails the request alone, so that the event can go on. The second ends the plugin.
    pub(super) optional: bool,
    /// An error says why the plugin has gone.
    pub(super) steps: mpsc::UnboundedSender<Result<Step, String>>,
}

struct Pending {
    request: Request,
    timer: SpawnHandle,
    /// Callbacks that troupe is working on. That time is not the plugin's.
    callbacks: usize,
    bytes: usize,
}

pub(super) struct PluginConnection {
    ctx: ActorCtx<Self>,
    row: Cell,
    services: Arc<Services>,
    outgoing: mpsc::UnboundedSender<String>,
    pending: HashMap<u64, Pending>,
    unsolicited: RateLimit,
    failure: Option<String>,
}

impl Actor for PluginConnection {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        let outcome = match message {
            Message::Call { id, line, request } => self.call(id, line, request),
            Message::Cancel(id) => return self.cancel(id),
            Message::Line(line, reply) => line.and_then(|line| self.receive(&line)).map(|()| _ = reply.send(())),
            Message::Respond { id, answer, paused } => return self.respond(&id, answer, paused),
            Message::Timeout(id) => self.time_out(id),
        };
        // The transport also ends when the row stops, and that must not count against its next life.
        if let Err(cause) = outcome
            && self.failure.is_none()
            && matches!(self.row.status().state, State::Starting | State::Running)
        {
            self.row.crash(&cause);
            self.failure = Some(cause);
        }
    }

    /// Callers learn of it only now, so that one who tries again finds the row down, and waits for it.
    async fn stopped(self) {
        let cause = self.failure.unwrap_or_else(|| "it was unloaded".to_owned());
        for pending in self.pending.into_values() {
            let _ = pending.request.steps.send(Err(cause.clone()));
        }
    }
}

impl PluginConnection {
    pub(super) fn new(ctx: ActorCtx<Self>, services: Arc<Services>, outgoing: mpsc::UnboundedSender<String>) -> Self {
        let row = services.ctx.cell().clone();
        let unsolicited = RateLimit::new(UNSOLICITED_BYTES);
        Self { ctx, row, services, outgoing, pending: HashMap::new(), unsolicited, failure: None }
    }

    fn call(&mut self, id: u64, line: String, request: Request) -> Result<(), String> {
        let timer = self.ctx.notify_later(Message::Timeout(id), request.limit);
        self.pending.insert(id, Pending { request, timer, callbacks: 0, bytes: 0 });
        if self.pending.len() > MAX_PENDING {
            return Err(format!("it fell {MAX_PENDING} requests behind"));
        }
        let _ = self.outgoing.send(line);
        Ok(())
    }

    fn cancel(&self, id: u64) {
        if self.pending.contains_key(&id) {
            self.send(&json!({ "jsonrpc": "2.0", "method": "cancel", "params": { "request": id } }));
        }
    }

    fn time_out(&mut self, id: u64) -> Result<(), String> {
        let Some(Pending { request, .. }) = self.pending.get_mut(&id) else { return Ok(()) };
        let cause = format!("it did not answer `{}` within {:?}", request.what, request.limit);
        if !std::mem::take(&mut request.optional) {
            return Err(cause);
        }
        let _ = request.steps.send(Ok(Step::Done(Err(RpcError::new(cause)))));
        self.cancel(id);
        self.reset_timer(id);
        Ok(())
    }

    fn reset_timer(&mut self, id: u64) {
        let Some(pending) = self.pending.get_mut(&id) else { return };
        pending.timer.cancel();
        if pending.callbacks == 0 {
            pending.timer = self.ctx.notify_later(Message::Timeout(id), pending.request.limit);
        }
    }

    fn receive(&mut self, line: &str) -> Result<(), String> {
        if line.trim().is_empty() {
            return self.count_unsolicited(line);
        }
        let message: Incoming = serde_json::from_str(line).map_err(|error| {
            let start = format!("{line:.80}");
            format!("it wrote {start:?}, which is no JSON-RPC message ({error}); logs go to standard error")
        })?;
        if let Some(method) = message.method {
            return self.receive_callback(line, message.id, Callback { method, params: message.params, reply: None });
        }
        let Some(pending) = message.id.and_then(|id| self.pending.remove(&id.as_u64()?)) else {
            return self.count_unsolicited(line);
        };
        pending.timer.cancel();
        if let Some(error) = message.error.as_ref().filter(|_| pending.request.steps.is_closed()) {
            tracing::info!("plugin `{}`, `{}`: {error}", self.row.name(), pending.request.what);
        }
        let _ = pending.request.steps.send(Ok(Step::Done(message.error.map_or(Ok(message.result), Err))));
        Ok(())
    }

    fn receive_callback(&mut self, line: &str, id: Option<Value>, mut callback: Callback) -> Result<(), String> {
        let request_id = callback.params["request"].as_u64().unwrap_or_default();
        match self.pending.get_mut(&request_id) {
            None => self.count_unsolicited(line)?,
            Some(pending) => {
                pending.bytes += line.len().max(SMALLEST_MESSAGE);
                if pending.bytes > REQUEST_BYTES {
                    return Err(format!("it flooded its output while it handled `{}`", pending.request.what));
                }
            }
        }
        // Whoever made the request answers these. The services answer the rest.
        let is_for_caller = matches!(&*callback.method, "next" | "tools/execute" | "model/delta");
        if let Some(id) = id {
            let (reply, answer) = oneshot::channel();
            callback.reply = Some(reply);
            let paused = is_for_caller.then_some(request_id);
            self.ctx.pipe(async move {
                let answer = answer.await.unwrap_or_else(|_| Err("the request has been cancelled".into()));
                Message::Respond { id, answer, paused }
            });
        }
        let pending = self.pending.get_mut(&request_id);
        if !is_for_caller {
            self.services.answer(callback, pending.and_then(|pending| pending.request.agent.clone()));
        } else if let Some(pending) = pending {
            pending.callbacks += usize::from(callback.reply.is_some());
            let _ = pending.request.steps.send(Ok(Step::Callback(callback)));
            self.reset_timer(request_id);
        }
        Ok(())
    }

    fn respond(&mut self, id: &Value, answer: Result<Value, Fault>, paused: Option<u64>) {
        self.send(&match answer {
            Ok(result) => json!({ "jsonrpc": "2.0", "id": id, "result": result }),
            Err(fault) => {
                json!({ "jsonrpc": "2.0", "id": id, "error": { "code": -32000, "message": fault.to_string() } })
            }
        });
        if let Some(request_id) = paused
            && let Some(pending) = self.pending.get_mut(&request_id)
        {
            pending.callbacks = pending.callbacks.saturating_sub(1);
            self.reset_timer(request_id);
        }
    }

    fn count_unsolicited(&mut self, line: &str) -> Result<(), String> {
        if !self.unsolicited.admits(line.len().clamp(SMALLEST_UNSOLICITED, UNSOLICITED_BYTES)) {
            return Err("it flooded its output with messages that nobody asked for".to_owned());
        }
        Ok(())
    }

    fn send(&self, message: &Value) {
        let _ = self.outgoing.send(message.to_string());
    }
}
