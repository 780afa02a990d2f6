//! JSON-RPC with one plugin, and the limits that it is held to. Whatever breaks one crashes the plugin's cell.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;
use troupe_kernel::{Ctx, Entry, Fault, State, Status};
use troupe_messages::agent::Agent;

pub(crate) const MAX_LINE: usize = 16 << 20;
/// What a plugin may send for one request, each message counting as at least [`SMALLEST_MESSAGE`].
const REQUEST_BYTES: usize = 64 << 20;
const SMALLEST_MESSAGE: usize = 256;
/// What it may send each second that belongs to no request, each message counting as at least 8 KiB.
const UNASKED_BYTES: usize = 16 << 20;
const SMALLEST_UNASKED: usize = 8 << 10;
const MAX_PENDING: usize = 50_000;
/// How long a call waits for a plugin that is restarting.
const PATIENCE: Duration = Duration::from_secs(15);
const TICK: Duration = Duration::from_millis(50);

/// The host's end of a transport: lines out, and lines in until one says why there are no more.
pub(crate) struct Wire {
    pub(crate) outgoing: mpsc::UnboundedSender<String>,
    pub(crate) incoming: mpsc::Receiver<Result<String, String>>,
}

/// Counts bytes against an allowance for each second.
pub(crate) struct Meter {
    allowance: usize,
    used: usize,
    since: std::time::Instant,
}

impl Meter {
    pub(crate) fn new(allowance: usize) -> Self {
        Self { allowance, used: 0, since: std::time::Instant::now() }
    }

    pub(crate) fn admits(&mut self, bytes: usize) -> bool {
        if self.since.elapsed() >= Duration::from_secs(1) {
            *self = Self::new(self.allowance);
        }
        self.used += bytes;
        self.used <= self.allowance
    }
}

/// An error that the plugin answered with.
#[derive(Debug, Deserialize, thiserror::Error)]
#[error("{message}")]
pub(crate) struct Refusal {
    pub(crate) message: String,
    #[serde(default)]
    data: Value,
}

impl Refusal {
    /// The code that the plugin gave `fault`, if it did.
    pub(crate) fn code_of(fault: &Fault) -> Option<&str> {
        fault.downcast_ref::<Self>()?.data["code"].as_str()
    }
}

#[derive(Deserialize)]
struct Incoming {
    id: Option<Value>,
    method: Option<String>,
    #[serde(default)]
    params: Value,
    #[serde(default)]
    result: Value,
    error: Option<Refusal>,
}

struct Pending {
    what: String,
    agent: Option<Agent>,
    steps: mpsc::UnboundedSender<Step>,
    limit: Duration,
    /// Nothing while it is the host's move.
    deadline: Option<Instant>,
    bytes: usize,
}

#[derive(Default)]
struct Requests {
    last_id: u64,
    pending: HashMap<u64, Pending>,
    /// Why the plugin can no longer be asked.
    closed: Option<String>,
}

pub(crate) struct Link {
    name: String,
    row: Ctx,
    outgoing: mpsc::UnboundedSender<String>,
    requests: Mutex<Requests>,
    asked: Notify,
}

/// The link of a plugin's present life, under the path of its row.
pub(crate) struct Current(String, Arc<Link>);

impl Current {
    pub(crate) fn of(link: &Arc<Link>) -> Self {
        Self(link.row.cell().path(), link.clone())
    }
}

impl Entry for Current {
    fn name(&self) -> &str {
        &self.0
    }
}

/// What a plugin does next about a request.
pub(crate) enum Step {
    Callback(Callback),
    Done(Result<Value, Refusal>),
}

/// A message from the plugin. If it wants an answer it gets one, even when this is dropped.
pub(crate) struct Callback {
    pub(crate) method: String,
    pub(crate) params: Value,
    id: Option<Value>,
    outgoing: mpsc::UnboundedSender<String>,
}

impl Callback {
    pub(crate) fn answer(mut self, answer: Result<Value, Fault>) {
        if let (None, Err(fault)) = (&self.id, &answer) {
            tracing::warn!("a plugin's `{}` failed: {fault}", self.method);
        }
        self.send(answer.map_err(|fault| fault.to_string()));
    }

    pub(crate) fn refuse(self) {
        let message = format!("there is no method `{}` here", self.method);
        self.answer(Err(message.into()));
    }

    fn send(&mut self, answer: Result<Value, String>) {
        let Some(id) = self.id.take() else { return };
        let response = match answer {
            Ok(result) => json!({ "jsonrpc": "2.0", "id": id, "result": result }),
            Err(message) => json!({ "jsonrpc": "2.0", "id": id, "error": { "code": -32000, "message": message } }),
        };
        let _ = self.outgoing.send(response.to_string());
    }
}

impl Drop for Callback {
    fn drop(&mut self) {
        self.send(Err("the request has been cancelled".into()));
    }
}

impl Link {
    /// Talks over `wire` for the present life of `ctx`'s cell. `serve` may take a message that needs no
    /// open request, and is told the agent of the request that it names.
    pub(crate) fn open(
        ctx: &Ctx,
        Wire { outgoing, mut incoming }: Wire,
        serve: impl Fn(Callback, Option<Agent>) -> Option<Callback> + Send + 'static,
    ) -> Arc<Self> {
        let (name, row) = (ctx.cell().name().to_owned(), ctx.clone());
        let link = Arc::new(Self { name, row, outgoing, requests: Mutex::default(), asked: Notify::new() });
        let (reader, watched, closed, cell) = (link.clone(), link.clone(), link.clone(), ctx.cell().clone());
        let read = async move {
            let mut unasked = Meter::new(UNASKED_BYTES);
            loop {
                let line = incoming.recv().await.unwrap_or_else(|| Err("it has gone".into()));
                if let Err(cause) = line.and_then(|line| reader.receive(&line, &mut unasked, &serve)) {
                    return cause;
                }
            }
        };
        ctx.detach(async move {
            let cause = tokio::select! {
                biased;
                cause = watched.overdue() => cause,
                cause = read => cause,
            };
            // The transport also ends with this life, and that must not count against the next.
            if matches!(cell.status().state, State::Starting | State::Running) {
                cell.crash(&cause);
            }
            watched.close(cause);
        });
        ctx.defer(async move { closed.close("it was unloaded".into()) });
        link
    }

    /// This link or, if the plugin has gone, that of its next life.
    pub(crate) async fn or_next(self: &Arc<Self>) -> Result<Arc<Self>, String> {
        let row = &self.row;
        if self.requests.lock().closed.is_none() && row.cell().status().state != State::Stopping {
            return Ok(self.clone());
        }
        let next = |status: &Status| {
            let current = row.entries::<Current>().named(&row.cell().path())?.1.clone();
            (status.state == State::Running && !Arc::ptr_eq(&current, self)).then_some(current)
        };
        let back = tokio::time::timeout(PATIENCE, row.cell().wait_for(|status| next(status).is_some())).await;
        back.ok().and_then(|status| next(&status)).ok_or_else(|| {
            let cause = row.cell().status().fault;
            format!("the plugin `{}` is down: {}", self.name, cause.as_deref().unwrap_or("it was unloaded"))
        })
    }

    /// Sends a request. The plugin has `limit` for each of its moves, even if nobody waits any more.
    pub(crate) fn begin(
        self: &Arc<Self>,
        method: &str,
        params: Value,
        agent: Option<&Agent>,
        limit: Duration,
    ) -> Exchange {
        let (steps, inbox) = mpsc::unbounded_channel();
        let what = params.get("event").or(params.get("name")).and_then(Value::as_str).unwrap_or(method).to_owned();
        let deadline = Some(Instant::now() + limit);
        let mut requests = self.requests.lock();
        requests.last_id += 1;
        let id = requests.last_id;
        if requests.closed.is_none() {
            requests.pending.insert(id, Pending { what, agent: agent.cloned(), steps, limit, deadline, bytes: 0 });
        }
        drop(requests);
        self.asked.notify_one();
        let _ = self.outgoing.send(format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"{method}","params":{params}}}"#));
        Exchange { link: self.clone(), id, inbox, wanted: true }
    }

    fn receive(
        &self,
        line: &str,
        unasked: &mut Meter,
        serve: &impl Fn(Callback, Option<Agent>) -> Option<Callback>,
    ) -> Result<(), String> {
        let mut meter = || match unasked.admits(line.len().clamp(SMALLEST_UNASKED, UNASKED_BYTES)) {
            true => Ok(()),
            false => Err("it flooded its output with messages that nobody asked for".to_owned()),
        };
        if line.trim().is_empty() {
            return meter();
        }
        let message: Incoming = serde_json::from_str(line).map_err(|error| {
            format!(
                "it wrote {:?}, which is no JSON-RPC message ({error}); logs go to standard error",
                format!("{line:.80}")
            )
        })?;
        let Some(method) = message.method else {
            let answered = message.id.and_then(|id| self.requests.lock().pending.remove(&id.as_u64()?));
            let Some(request) = answered else { return meter() };
            let unheard = request.steps.send(Step::Done(message.error.map_or(Ok(message.result), Err)));
            if let Err(mpsc::error::SendError(Step::Done(Err(refusal)))) = unheard {
                tracing::info!("plugin `{}`, `{}`: {refusal}", self.name, request.what);
            }
            return Ok(());
        };
        let id = message.params["request"].as_u64().unwrap_or_default();
        let callback = Callback { method, params: message.params, id: message.id, outgoing: self.outgoing.clone() };
        let agent = match self.requests.lock().pending.get_mut(&id) {
            None => meter().map(|()| None)?,
            Some(request) => {
                request.bytes += line.len().max(SMALLEST_MESSAGE);
                if request.bytes > REQUEST_BYTES {
                    return Err(format!("it flooded its output while it handled `{}`", request.what));
                }
                request.agent.clone()
            }
        };
        let Some(callback) = serve(callback, agent) else { return Ok(()) };
        if let Some(request) = self.requests.lock().pending.get_mut(&id)
            && request.steps.send(Step::Callback(callback)).is_ok()
        {
            request.deadline = None;
        }
        Ok(())
    }

    /// Ends once the plugin has let a deadline pass. An idle plugin costs no timer.
    async fn overdue(&self) -> String {
        loop {
            if self.requests.lock().pending.is_empty() {
                self.asked.notified().await;
            }
            tokio::time::sleep(TICK).await;
            let (requests, now) = (self.requests.lock(), Instant::now());
            if requests.pending.len() > MAX_PENDING {
                return format!("it fell {MAX_PENDING} requests behind");
            }
            if let Some(late) = requests.pending.values().find(|request| request.deadline.is_some_and(|at| at < now)) {
                return format!("it did not answer `{}` within {:?}", late.what, late.limit);
            }
        }
    }

    fn close(&self, cause: String) {
        let mut requests = self.requests.lock();
        requests.closed.get_or_insert(cause);
        let _unanswered = std::mem::take(&mut requests.pending);
        drop(requests);
    }

    fn start_clock(&self, id: u64) -> bool {
        let mut requests = self.requests.lock();
        requests
            .pending
            .get_mut(&id)
            .map(|request| request.deadline.get_or_insert(Instant::now() + request.limit))
            .is_some()
    }
}

/// One open request. Dropping it tells the plugin to cancel.
pub(crate) struct Exchange {
    link: Arc<Link>,
    id: u64,
    inbox: mpsc::UnboundedReceiver<Step>,
    wanted: bool,
}

impl Exchange {
    /// An error means that the plugin has gone.
    pub(crate) async fn step(&mut self) -> Result<Step, Fault> {
        self.link.start_clock(self.id);
        self.inbox.recv().await.ok_or_else(|| {
            let cause = self.link.requests.lock().closed.clone().unwrap_or_default();
            format!("the plugin `{}` stopped before it answered: {cause}", self.link.name).into()
        })
    }

    /// The answer to a request that has no callbacks.
    pub(crate) async fn answer(mut self) -> Result<Value, Fault> {
        loop {
            match self.step().await? {
                Step::Callback(callback) => callback.refuse(),
                Step::Done(answer) => return Ok(answer?),
            }
        }
    }

    /// Lets the plugin go on with it, though nobody waits.
    pub(crate) fn forget(mut self) {
        self.wanted = false;
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.inbox.close();
        if self.link.start_clock(self.id) && self.wanted {
            let cancel = json!({ "jsonrpc": "2.0", "method": "cancel", "params": { "request": self.id } });
            let _ = self.link.outgoing.send(cancel.to_string());
        }
    }
}
