//! Everything that goes to the client. Frames are serialised where they arise, and written in batches.

use std::io;
use std::path::Path;
use std::sync::Arc;

use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::{oneshot, watch};
use troupe_kernel::Ctx;
use troupe_messages::agent::StatusChanged;
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::log::Event;
use troupe_messages::records::Ending;
use troupe_messages::session::Logged;
use troupe_messages::subagent::{ChildFinished, ChildStarted};

use super::error::{Code, Result, RpcError};
use super::stream::{Message, Stream};
use crate::outbox::{Outbox, json_line};

pub(super) struct Feed {
    pub(super) outbox: Outbox<Stream>,
    /// Each [`Responder`] holds a receiver.
    unanswered: watch::Sender<()>,
}

impl Feed {
    /// A feed to standard output of all that `ctx`'s scope hears.
    pub(super) fn start(ctx: &Ctx, home: &Path, backlog: u64, max_tokens_as_success: bool) -> io::Result<Arc<Self>> {
        let outbox = Outbox::new(io::stdout(), Stream::default(), home, backlog)?;
        let feed = Arc::new(Self { outbox, unanswered: watch::Sender::default() });
        let [events, statuses, starts, ends] = [(); 4].map(|()| feed.clone());
        ctx.on(move |Logged { session, events: run, .. }: &Logged| match event_frames(session, run) {
            Ok(frames) => {
                let first_seq = run.first().map(|event| event.seq);
                events.outbox.send(Message::Notifications { session: session.clone(), first_seq, frames });
            }
            Err(error) => tracing::error!("events of session {session} cannot be sent: {error}"),
        });
        ctx.on(move |StatusChanged { agent, running, .. }: &StatusChanged| {
            let status = if *running { "running" } else { "idle" };
            statuses.notify(agent.id(), "session.status", json!({"sessionId": agent.id(), "status": status}));
        });
        ctx.on(move |ChildStarted { parent, child, label, .. }: &ChildStarted| {
            let params = json!({"parentSessionId": parent, "childSessionId": child, "label": label});
            starts.notify(child, "subagent.started", params);
        });
        ctx.on(move |finished: &ChildFinished| {
            ends.notify(&finished.child, "subagent.finished", child_finished(finished, max_tokens_as_success));
        });
        Ok(feed)
    }

    /// Sends a frame that no hold keeps back.
    pub(super) fn send(&self, frame: &impl Serialize) {
        self.outbox.send(Message::Frame(json_line(frame)));
    }

    /// Sends a notification, in order with the session's others.
    fn notify(&self, session: &SessionId, method: &str, params: Value) {
        let frames = json_line(&json!({"jsonrpc": "2.0", "method": method, "params": params}));
        self.outbox.send(Message::Notifications { session: session.clone(), first_seq: None, frames });
    }

    /// The way to answer the request with this id. One without an id gets no answer.
    pub(super) fn responder(self: &Arc<Self>, id: Option<Value>) -> Responder {
        Responder { feed: self.clone(), id, _unanswered: self.unanswered.subscribe() }
    }

    pub(super) async fn all_answered(&self) {
        self.unanswered.closed().await;
    }

    /// Only the request that is first in the session's queue may call this, so there is one hold at a time.
    pub(super) fn hold(self: &Arc<Self>, session: &SessionId) -> Hold {
        self.outbox.send(Message::Hold(session.clone()));
        Hold { feed: self.clone(), session: session.clone() }
    }
}

/// Answers one request. If it is dropped unused, the answer is an error, so that no client waits for ever.
pub(super) struct Responder {
    feed: Arc<Feed>,
    id: Option<Value>,
    _unanswered: watch::Receiver<()>,
}

#[derive(Serialize)]
struct Response<'a> {
    jsonrpc: &'static str,
    id: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a RpcError>,
}

impl Responder {
    pub(super) fn respond(mut self, outcome: Result<Box<RawValue>>) {
        self.send(&outcome);
    }

    fn send(&mut self, outcome: &Result<Box<RawValue>>) {
        if let Some(id) = self.id.take() {
            let result = outcome.as_deref().ok();
            self.feed.send(&Response { jsonrpc: "2.0", id, result, error: outcome.as_ref().err() });
        }
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.send(&Err(Code::Internal.because("the server restarted or stopped; the request may have taken effect")));
    }
}

pub(super) fn encode(result: impl Serialize) -> Result<Box<RawValue>> {
    serde_json::value::to_raw_value(&result).map_err(|error| Code::Internal.because(error.to_string()))
}

/// Keeps a session's notifications back until it is dropped.
pub(super) struct Hold {
    feed: Arc<Feed>,
    session: SessionId,
}

impl Hold {
    /// The first event that was kept back.
    pub(super) async fn first_seq(&self) -> Option<Seq> {
        let (reply, first) = oneshot::channel();
        self.feed.outbox.send(Message::FirstHeld(self.session.clone(), reply));
        first.await.ok()?
    }

    /// Ends the hold without sending what was kept back.
    pub(super) fn discard(self) {
        self.feed.outbox.send(Message::Discard(self.session.clone()));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.feed.outbox.send(Message::Release(self.session.clone()));
    }
}

/// The hot path: the part of the frame before the event is serialised once for the whole run.
fn event_frames(session: &SessionId, events: &[Event]) -> serde_json::Result<Vec<u8>> {
    const ENVELOPE: usize = 256;
    let mut frames = Vec::with_capacity(events.iter().map(|event| ENVELOPE + event.data.get().len()).sum());
    frames.extend_from_slice(br#"{"jsonrpc":"2.0","method":"session.event","params":{"sessionId":"#);
    serde_json::to_writer(&mut frames, session)?;
    frames.extend_from_slice(br#","event":"#);
    let opening = frames.len();
    for (index, event) in events.iter().enumerate() {
        if index > 0 {
            frames.extend_from_within(..opening);
        }
        event.write_json(&mut frames)?;
        frames.extend_from_slice(b"}}\n");
    }
    Ok(if events.is_empty() { Vec::new() } else { frames })
}

fn child_finished(finished: &ChildFinished, max_tokens_as_success: bool) -> Value {
    let ChildFinished { parent, child, provider, outcome, .. } = finished;
    let (ok, stop_reason) = match outcome.ending {
        Ending::Completed => (true, "completed"),
        Ending::MaxTokens => (max_tokens_as_success, "max-tokens"),
        Ending::Aborted { .. } => (false, "aborted"),
        _ => (false, "error"),
    };
    let mut params = json!({
        "parentSessionId": parent,
        "childSessionId": child,
        "provider": provider,
        "agentId": child,
        "status": if ok { "ok" } else { "error" },
        "stopReason": stop_reason,
        "reason": outcome.ending,
    });
    if !outcome.content.is_empty() {
        params["lastAssistantMessage"] = json!(outcome.content);
    }
    params
}
