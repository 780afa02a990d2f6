//! Everything that goes to the client. Frames are serialised where they arise, and written in batches.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use troupe_kernel::Ctx;
use troupe_messages::agent::StatusChanged;
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::records::Ending;
use troupe_messages::session::Logged;
use troupe_messages::subagent::{ChildFinished, ChildStarted};

use super::error::{Result, RpcError};
use crate::outbox::{Outbox, json_line};

pub(super) struct Feed {
    pub(super) outbox: Outbox,
    held: Mutex<HashMap<SessionId, Held>>,
}

#[derive(Default)]
struct Held {
    frames: Vec<u8>,
    first_seq: Option<Seq>,
}

/// Keeps a session's notifications back until it is dropped.
pub(super) struct Hold {
    feed: Arc<Feed>,
    session: SessionId,
}

#[derive(Serialize)]
struct Response<'a> {
    jsonrpc: &'static str,
    id: &'a Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a RpcError>,
}

impl Feed {
    /// A feed of all that `ctx`'s scope hears.
    pub(super) fn start(ctx: &Ctx, outbox: Outbox, max_tokens_as_success: bool) -> Arc<Self> {
        let feed = Arc::new(Self { outbox, held: Mutex::default() });
        let [events, statuses, starts, ends] = [(); 4].map(|()| feed.clone());
        ctx.on(move |logged: &Logged| match event_frames(logged) {
            Ok(frames) => events.send(&logged.session, logged.events.first().map(|event| event.seq), &frames),
            Err(error) => tracing::error!("events of session {} cannot be sent: {error}", logged.session),
        });
        ctx.on(move |changed: &StatusChanged| {
            let (id, status) = (changed.agent.id(), if changed.running { "running" } else { "idle" });
            statuses.notify(id, "session.status", json!({"sessionId": id, "status": status}));
        });
        ctx.on(move |ChildStarted { parent, child, label, .. }: &ChildStarted| {
            let params = json!({"parentSessionId": parent, "childSessionId": child, "label": label});
            starts.notify(child, "subagent.started", params);
        });
        ctx.on(move |finished: &ChildFinished| {
            ends.notify(&finished.child, "subagent.finished", child_finished(finished, max_tokens_as_success));
        });
        feed
    }

    pub(super) fn respond(&self, id: &Value, outcome: &Result<Box<RawValue>>) {
        let (result, error) = (outcome.as_deref().ok(), outcome.as_ref().err());
        self.outbox.push_json(&Response { jsonrpc: "2.0", id, result, error });
    }

    /// Sends a notification, in order with the session's others.
    pub(super) fn notify(&self, session: &SessionId, method: &str, params: Value) {
        self.send(session, None, &json_line(&json!({"jsonrpc": "2.0", "method": method, "params": params})));
    }

    /// Only a request that has the session's lane may call this, so there is one hold at a time.
    pub(super) fn hold(self: &Arc<Self>, session: &SessionId) -> Hold {
        self.held.lock().insert(session.clone(), Held::default());
        Hold { feed: self.clone(), session: session.clone() }
    }

    fn send(&self, session: &SessionId, first_seq: Option<Seq>, frames: &[u8]) {
        match self.held.lock().get_mut(session) {
            Some(held) => {
                held.frames.extend_from_slice(frames);
                held.first_seq = held.first_seq.or(first_seq);
            }
            None => self.outbox.push(frames),
        }
    }
}

impl Hold {
    /// The first event that was kept back.
    pub(super) fn first_seq(&self) -> Option<Seq> {
        self.feed.held.lock().get(&self.session)?.first_seq
    }

    /// Ends the hold without sending what was kept back.
    pub(super) fn discard(self) {
        self.feed.held.lock().remove(&self.session);
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // Under the lock, or a newer frame could overtake these.
        let mut held = self.feed.held.lock();
        if let Some(held) = held.remove(&self.session) {
            self.feed.outbox.push(&held.frames);
        }
    }
}

/// The hot path: the part of the frame before the event is serialised once for the whole run.
fn event_frames(logged: &Logged) -> serde_json::Result<Vec<u8>> {
    const ENVELOPE: usize = 256;
    let mut frames = Vec::with_capacity(logged.events.iter().map(|event| ENVELOPE + event.data.get().len()).sum());
    frames.extend_from_slice(br#"{"jsonrpc":"2.0","method":"session.event","params":{"sessionId":"#);
    serde_json::to_writer(&mut frames, &logged.session)?;
    frames.extend_from_slice(br#","event":"#);
    let opening = frames.len();
    for (index, event) in logged.events.iter().enumerate() {
        if index > 0 {
            frames.extend_from_within(..opening);
        }
        event.write_json(&mut frames)?;
        frames.extend_from_slice(b"}}\n");
    }
    Ok(if logged.events.is_empty() { Vec::new() } else { frames })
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
