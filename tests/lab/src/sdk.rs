//! A client of `--profile sdk`: JSON-RPC, one object a line.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{ChildStdin, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::process::{Output, Owned, Pipe, Signal};
use crate::watched::Watched;

/// A running SDK server. Dropping it kills the process with `SIGKILL`.
pub struct Sdk {
    child: Owned,
    stdin: Mutex<Option<ChildStdin>>,
    stderr: Pipe,
    heard: Arc<Watched<Heard>>,
    next_id: AtomicU64,
}

/// The error of a response.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct RpcError {
    /// JSON-RPC's own, or the server's.
    pub code: i64,
    /// For a person.
    pub message: String,
    /// Null if there is none.
    #[serde(default)]
    pub data: Value,
}

/// What the server has sent so far.
#[derive(Default)]
pub struct Heard {
    /// Notifications other than `session.event`, as whole frames.
    pub notifications: Vec<Value>,
    /// Lines that are not JSON, and responses whose id is not a whole number.
    pub strays: Vec<Value>,
    events: HashMap<String, Vec<Value>>,
    first_chunks: HashMap<String, Instant>,
    responses: HashMap<u64, Value>,
    requests: VecDeque<Value>,
    forget_chunks: bool,
    closed: bool,
}

impl Heard {
    /// The log events of a session, in order of arrival.
    pub fn events(&self, session: &str) -> &[Value] {
        self.events.get(session).map_or(&[], Vec::as_slice)
    }

    /// When a session's first chunk arrived.
    pub fn first_chunk(&self, session: &str) -> Option<Instant> {
        self.first_chunks.get(session).copied()
    }

    fn file(&mut self, mut frame: Value) {
        match (frame["method"].as_str(), frame.get("id")) {
            (Some("session.event"), _) => {
                let event = frame["params"]["event"].take();
                let session = frame["params"]["sessionId"].as_str().unwrap_or_default();
                let is_chunk = event["type"] == "assistant/chunk";
                if is_chunk && !self.first_chunks.contains_key(session) {
                    self.first_chunks.insert(session.to_owned(), Instant::now());
                }
                if !(self.forget_chunks && is_chunk) {
                    self.events.entry(session.to_owned()).or_default().push(event);
                }
            }
            (Some(_), None) => self.notifications.push(frame),
            (Some(_), Some(_)) => self.requests.push_back(frame),
            (None, id) => match id.and_then(Value::as_u64) {
                Some(id) => _ = self.responses.insert(id, frame),
                None => self.strays.push(frame),
            },
        }
    }
}

impl Sdk {
    /// Starts `command` as a server, and sends it nothing yet.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = Owned::spawn(command.stdin(Stdio::piped()));
        let mut stdout = BufReader::new(child.0.stdout.take().expect("stdout is piped"));
        let stderr = Pipe::collect(child.0.stderr.take().expect("stderr is piped"));
        let heard = Arc::<Watched<Heard>>::default();
        let inbox = heard.clone();
        std::thread::spawn(move || {
            let mut line = Vec::new();
            // A killed server may leave half a line, which is not a frame.
            while stdout.read_until(b'\n', &mut line).is_ok() && line.ends_with(b"\n") {
                let frame = serde_json::from_slice(&line).unwrap_or_else(|_| String::from_utf8_lossy(&line).into());
                inbox.update(|heard| heard.file(frame));
                line.clear();
            }
            inbox.update(|heard| heard.closed = true);
        });
        Self { stdin: Mutex::new(child.0.stdin.take()), child, stderr, heard, next_id: AtomicU64::new(1) }
    }

    /// Sends `initialize` for the default model.
    #[track_caller]
    pub fn initialize(&self, cwd: &Path) -> Value {
        self.call("initialize", json!({"cwd": cwd, "provider": "deepseek-official", "model": "deepseek-flash"}))
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.0.id()
    }

    /// Stops keeping `assistant/chunk` events, for long runs.
    pub fn forget_chunks(&self) {
        self.heard.update(|heard| heard.forget_chunks = true);
    }

    /// Drops every event, notification and response so far, for long runs.
    pub fn forget_all(&self) {
        self.heard.update(|heard| {
            *heard = Heard { forget_chunks: heard.forget_chunks, closed: heard.closed, ..Heard::default() };
        });
    }

    /// Sends one line as it is.
    #[track_caller]
    pub fn send_line(&self, line: impl AsRef<[u8]>) {
        let line = [line.as_ref(), b"\n"].concat();
        let sent = self.stdin.lock().as_mut().expect("stdin is open until the end").write_all(&line);
        assert!(sent.is_ok(), "the server stopped reading\n--- stderr\n{}", self.stderr());
    }

    /// Sends a request without waiting, and returns its id. Null `params` are left out.
    #[track_caller]
    pub fn send(&self, method: &str, params: Value) -> u64 {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let mut frame = json!({"jsonrpc": "2.0", "id": id, "method": method});
        if !params.is_null() {
            frame["params"] = params;
        }
        self.send_line(frame.to_string());
        id
    }

    /// Waits for the response to a request.
    #[track_caller]
    pub fn response(&self, id: u64) -> Result<Value, RpcError> {
        let mut frame = self.take(&format!("the response to request {id}"), |heard| heard.responses.remove(&id));
        match frame.get("error") {
            Some(error) => Err(RpcError::deserialize(error).expect("an error has a code and a message")),
            None => Ok(frame["result"].take()),
        }
    }

    /// Sends a request and waits for its result or error.
    #[track_caller]
    pub fn try_call(&self, method: &str, params: Value) -> Result<Value, RpcError> {
        self.response(self.send(method, params))
    }

    /// Sends a request and requires a result.
    #[track_caller]
    pub fn call(&self, method: &str, params: Value) -> Value {
        match self.try_call(method, params) {
            Ok(result) => result,
            Err(error) => panic!("{method} failed: {error:?}"),
        }
    }

    /// Sends a text prompt without waiting, and returns the request's id.
    #[track_caller]
    pub fn send_prompt(&self, session: &str, text: &str) -> u64 {
        self.send("session/prompt", json!({"sessionId": session, "contentBlocks": [{"type": "text", "text": text}]}))
    }

    /// Sends a text prompt and waits until it is acknowledged.
    #[track_caller]
    pub fn prompt(&self, session: &str, text: &str) -> Value {
        self.response(self.send_prompt(session, text)).expect("the prompt is accepted")
    }

    /// Waits for the oldest request from the server that has not been taken, as a whole frame.
    #[track_caller]
    pub fn server_request(&self) -> Value {
        self.take("a request from the server", |heard| heard.requests.pop_front())
    }

    /// Answers a [`server_request`](Self::server_request).
    #[track_caller]
    pub fn respond(&self, request: &Value, result: Value) {
        self.send_line(json!({"jsonrpc": "2.0", "id": request["id"], "result": result}).to_string());
    }

    /// The log events of a session so far.
    pub fn events(&self, session: &str) -> Vec<Value> {
        self.heard.read(|heard| heard.events(session).to_vec())
    }

    /// Waits for a session's first event of one type, and returns its `data`.
    #[track_caller]
    pub fn wait_event(&self, session: &str, kind: &str) -> Value {
        self.wait_events(session, kind, 1).remove(0)
    }

    /// Waits for a session's first `count` events of one type, and returns their `data`.
    #[track_caller]
    pub fn wait_events(&self, session: &str, kind: &str, count: usize) -> Vec<Value> {
        let (mut found, mut seen) = (Vec::new(), 0);
        self.wait(&format!("{count} {kind} in session {session}"), |heard| {
            let fresh = &heard.events(session)[seen..];
            seen += fresh.len();
            found.extend(fresh.iter().filter(|event| event["type"] == kind).map(|event| event["data"].clone()));
            (found.len() >= count).then(|| found.drain(..count).collect())
        })
    }

    /// Waits until this process has ended `count` turns of a session, and returns how each
    /// ended, such as `completed`.
    #[track_caller]
    pub fn wait_turns(&self, session: &str, count: usize) -> Vec<String> {
        let ends = self.wait_events(session, "turn/end", count);
        ends.iter().map(|end| end["reason"]["kind"].as_str().unwrap_or_default().to_owned()).collect()
    }

    /// Waits for the first notification of `method` whose params match, and returns them.
    #[track_caller]
    pub fn wait_notification(&self, method: &str, matches: impl Fn(&Value) -> bool) -> Value {
        self.wait(method, |heard| {
            let mut frames = heard.notifications.iter().filter(|frame| frame["method"] == method);
            frames.find(|frame| matches(&frame["params"])).map(|frame| frame["params"].clone())
        })
    }

    /// Waits until `find` gives something. It is tried again after every frame.
    #[track_caller]
    pub fn wait<T>(&self, what: &str, mut find: impl FnMut(&Heard) -> Option<T>) -> T {
        self.take(what, |heard| find(heard))
    }

    /// What the server has written to standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Sends a signal, such as [`Signal::TERM`].
    pub fn signal(&self, signal: Signal) {
        self.child.signal(signal);
    }

    /// Sends `shutdown` and requires a clean exit.
    #[track_caller]
    pub fn shutdown(self) {
        self.call("shutdown", Value::Null);
        self.close().success();
    }

    /// Closes standard input and waits for the process to end. The output's `stdout` is empty.
    #[track_caller]
    pub fn close(self) -> Output {
        self.stdin.lock().take();
        self.wait_exit()
    }

    /// Waits for the process to end by itself. The output's `stdout` is empty.
    #[track_caller]
    pub fn wait_exit(mut self) -> Output {
        assert!(self.stderr.closes(), "the server did not end\n--- stderr\n{}", self.stderr());
        Output { code: self.child.wait(), stdout: String::new(), stderr: self.stderr() }
    }

    /// Kills the process with `SIGKILL` and waits until it is gone.
    pub fn kill(self) {
        drop(self);
    }

    #[track_caller]
    fn take<T>(&self, what: &str, mut find: impl FnMut(&mut Heard) -> Option<T>) -> T {
        let outcome = self.heard.wait(|heard| {
            let found = find(heard);
            (found.is_some() || heard.closed).then_some(found)
        });
        match outcome {
            Some(Some(found)) => found,
            Some(None) => {
                self.stderr.closes();
                panic!("the server ended before {what}\n--- stderr\n{}", self.stderr())
            }
            None => panic!("gave up waiting for {what}\n--- stderr\n{}", self.stderr()),
        }
    }
}
