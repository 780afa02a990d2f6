//! A scripted model provider on a loopback socket.

mod http;
mod request;
mod serve;
mod stream;

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use tokio::net::TcpSocket;
use tokio::runtime::Runtime;

pub use self::request::{Message, Request, Role, ToolCall, ToolResult, Wire};
use self::serve::Server;
use crate::script::{Fault, Reply};

/// Serves the Messages, Chat, Responses and Ollama wires from a thread of its own, until dropped.
///
/// It follows the [`script`](crate::script) in each request's history, and says `ok` where there
/// is none. Like a real provider it answers 400 to a history whose calls and results are not
/// paired. Dropping it after that fails the test.
pub struct Provider {
    server: Arc<Server>,
    address: SocketAddr,
    runtime: Option<Runtime>,
}

/// What a [`Provider`] has seen so far.
#[derive(Clone, Default)]
pub struct Traffic {
    /// Every valid request, failed attempts included, in order of arrival.
    pub requests: Vec<Arc<Request>>,
    /// The path of each request that was not for the model, such as `/props`.
    pub pages: Vec<String>,
    /// How many valid requests arrived, whether or not they are kept.
    pub received: usize,
    /// Requests that met an outage or the limit on streams. They are not attempts.
    pub turned_away: usize,
    /// Streams open now.
    pub streaming: usize,
    /// The most streams that were open at once.
    pub peak_streaming: usize,
    /// Streams now waiting at a gate or stalled. One whose client hangs up leaves the count.
    pub held: usize,
    /// Connections accepted.
    pub connections: usize,
    /// Connections open now.
    connected: usize,
    invalid: Vec<String>,
    steps: BTreeMap<(String, usize), Counts>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    attempts: usize,
    answers: usize,
}

impl Traffic {
    /// How many requests reached this step of this script.
    pub fn attempts(&self, script: &str, step: usize) -> usize {
        self.steps.get(&(script.to_owned(), step)).map_or(0, |counts| counts.attempts)
    }

    /// How many of them were answered to the end.
    pub fn answers(&self, script: &str, step: usize) -> usize {
        self.steps.get(&(script.to_owned(), step)).map_or(0, |counts| counts.answers)
    }
}

impl Provider {
    /// Starts serving on a free port.
    pub fn start() -> Self {
        Self::try_start().expect("cannot serve on loopback")
    }

    fn try_start() -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let listener = {
            let _entered = runtime.enter();
            let socket = TcpSocket::new_v4()?;
            socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
            socket.listen(16_384)?
        };
        let (server, address) = (Arc::<Server>::default(), listener.local_addr()?);
        runtime.spawn(server.clone().accept(listener));
        Ok(Self { server, address, runtime: Some(runtime) })
    }

    /// The base URL. Any prefix may follow it, such as `/v1`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Lets every stream [held](Reply::held) at `gate` go on, now and from now on.
    pub fn open(&self, gate: &str) {
        self.server.gate(gate).send_replace(true);
    }

    /// Asks `responder` before the script, for requests that cannot carry one, such as summaries.
    /// It runs on the server's thread and must not call this provider.
    pub fn respond_with(&self, responder: impl FnMut(&Request) -> Option<Reply> + Send + 'static) {
        self.server.rules.lock().responder = Some(Box::new(responder));
    }

    /// Answers requests for `path` so. Any other path that is not a model's gets 404.
    pub fn serve_page(&self, path: &str, status: u16, body: impl ToString) {
        self.server.rules.lock().pages.insert(path.to_owned(), (status, body.to_string()));
    }

    /// Fails every request with `fault` until [`end_outage`](Self::end_outage).
    pub fn begin_outage(&self, fault: Fault) {
        self.server.rules.lock().outage = Some(fault);
    }

    /// Serves requests again.
    pub fn end_outage(&self) {
        self.server.rules.lock().outage = None;
    }

    /// Answers 429 while `streams` are open.
    pub fn limit_streams(&self, streams: usize) {
        self.server.rules.lock().max_streams = Some(streams);
    }

    /// Stops keeping requests, for long runs. Counting goes on.
    pub fn forget_requests(&self) {
        self.server.rules.lock().forget_requests = true;
    }

    /// A copy of the counts and requests so far.
    pub fn traffic(&self) -> Traffic {
        self.server.traffic.read(Traffic::clone)
    }

    /// How many requests reached this step of this script. Steps count from 0.
    pub fn attempts(&self, script: &str, step: usize) -> usize {
        self.server.traffic.read(|traffic| traffic.attempts(script, step))
    }

    /// Every request so far.
    pub fn requests(&self) -> Vec<Arc<Request>> {
        self.server.traffic.read(|traffic| traffic.requests.clone())
    }

    /// The newest request.
    #[track_caller]
    pub fn last_request(&self) -> Arc<Request> {
        self.requests().pop().expect("the model has had no request")
    }

    /// Waits for a request at this step of this script, and returns the newest one.
    #[track_caller]
    pub fn request(&self, script: &str, step: usize) -> Arc<Request> {
        let find = |traffic: &Traffic| traffic.requests.iter().rfind(|r| r.script == script && r.step == step).cloned();
        self.wait(&format!("step {step} of script {script:?}"), find)
    }

    /// Waits until exactly `streams` are held.
    #[track_caller]
    pub fn wait_held(&self, streams: usize) {
        self.wait_until(&format!("{streams} held streams"), |traffic| traffic.held == streams);
    }

    /// Waits until every client has gone and all that it sent is counted.
    #[track_caller]
    pub fn wait_hung_up(&self) {
        // Connections are accepted in order, so none is in the backlog once this one has been closed.
        let closed = std::net::TcpStream::connect(self.address).and_then(|mut last| {
            last.shutdown(std::net::Shutdown::Write)?;
            io::copy(&mut last, &mut io::sink())
        });
        closed.expect("the provider serves on loopback");
        self.wait_until("clients to hang up", |traffic| traffic.connected == 0);
    }

    /// Waits until `holds` is true. It is tested again whenever the traffic changes.
    #[track_caller]
    pub fn wait_until(&self, what: &str, holds: impl Fn(&Traffic) -> bool) {
        self.wait(what, |traffic| holds(traffic).then_some(()));
    }

    /// Why each invalid request was refused. Taking them marks them as expected.
    pub fn take_invalid(&self) -> Vec<String> {
        self.server.traffic.update(|traffic| std::mem::take(&mut traffic.invalid))
    }

    #[track_caller]
    fn wait<T>(&self, what: &str, find: impl Fn(&Traffic) -> Option<T>) -> T {
        let Some(found) = self.server.traffic.wait(|traffic| find(traffic)) else {
            let Traffic { held, turned_away, invalid, steps, .. } = self.traffic();
            panic!(
                "gave up waiting for {what}: {held} held, {turned_away} turned away, invalid {invalid:?}, {steps:?}"
            );
        };
        found
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        // Unlike a plain drop, this is allowed inside an async test.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
        let invalid = self.take_invalid();
        assert!(invalid.is_empty() || std::thread::panicking(), "the model was sent invalid requests: {invalid:?}");
    }
}
