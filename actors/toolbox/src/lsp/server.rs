//! The conversation with one language server, a question at a time.
//!
//! A file is open only during its question, so the server otherwise reads the disk, as the agent does.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::codec::FramedRead;
use troupe_kernel::Fault;
use troupe_messages::lsp::Query;
use troupe_messages::subprocess::Child;
use troupe_messages::tools::ToolError;
use url::Url;

use super::framing::{Frames, frame};
use super::{Settings, findings};

const START_LIMIT: Duration = Duration::from_secs(120);
/// Diagnostics may come in rounds, so they are taken once none has come for this long.
const SETTLING: Duration = Duration::from_millis(700);
const DIAGNOSTICS_LIMIT: Duration = Duration::from_secs(30);
const CATCH_UP_LIMIT: Duration = Duration::from_secs(15);
/// How much of its complaints a server that fails is quoted with.
const LAST_WORDS: usize = 2000;
/// The server was indexing, or gave up the request for its own reasons.
const TRY_AGAIN: [i64; 2] = [-32801, -32802];

/// When each file of a workspace was last changed.
pub(super) type Snapshot = HashMap<PathBuf, SystemTime>;
pub(super) type Answer = Result<Value, ToolError>;

pub(super) struct Question {
    pub(super) path: PathBuf,
    pub(super) language: String,
    pub(super) text: String,
    pub(super) query: Query,
    pub(super) files: Option<Snapshot>,
}

pub(super) type Job = (Arc<Question>, oneshot::Sender<Answer>);

/// Answers jobs until there has been none for a while. An error says why the server broke.
pub(super) async fn serve(
    settings: &Settings,
    workspace: &Path,
    child: Child,
    jobs: &mut mpsc::UnboundedReceiver<Job>,
) -> Result<(), String> {
    let Child { stdin, stdout, mut stderr, tree, .. } = child;
    let (outbox, mut queued) = mpsc::unbounded_channel::<String>();
    let complaints = Mutex::new(Vec::new());
    // Apart from the reading, or a server that is blocked on writing would never take a large file.
    let writing = async {
        let Some(mut stdin) = stdin else { return };
        while let Some(frame) = queued.recv().await
            && stdin.write_all(frame.as_bytes()).await.is_ok()
        {}
    };
    let listening = async {
        let mut buffer = vec![0; LAST_WORDS];
        while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
            let mut kept = complaints.lock();
            kept.extend(&buffer[..length]);
            let excess = kept.len().saturating_sub(LAST_WORDS);
            kept.drain(..excess);
        }
    };
    let inbox = FramedRead::new(stdout, Frames { most_bytes: settings.max_message_bytes() });
    let (capabilities, files, last_id, versioned) = Default::default();
    let mut server = Server {
        settings,
        workspace,
        outbox,
        inbox,
        capabilities,
        files,
        last_id,
        versioned,
        behind: true,
        mute: false,
    };
    let talking = async {
        let outcome = server.run(jobs).await;
        drop(server);
        tree.terminate(settings.kill_grace()).await;
        outcome
    };
    let (outcome, (), ()) = tokio::join!(talking, writing, listening);
    outcome.map_err(|fault| format!("{fault}\n{}", String::from_utf8_lossy(&complaints.lock())).trim().to_owned())
}

struct Server<'a> {
    settings: &'a Settings,
    workspace: &'a Path,
    outbox: mpsc::UnboundedSender<String>,
    inbox: FramedRead<Box<dyn AsyncRead + Send + Unpin>, Frames>,
    capabilities: Value,
    files: Option<Snapshot>,
    /// Numbers both requests and versions of documents.
    last_id: u32,
    /// Whether it says which version its diagnostics are for.
    versioned: bool,
    /// It may not have read the workspace yet, or its latest changes.
    behind: bool,
    /// It once published nothing about a file, so it is not waited for again.
    mute: bool,
}

fn uri(path: &Path) -> String {
    Url::from_file_path(path).map(String::from).unwrap_or_default()
}

impl Server<'_> {
    async fn run(&mut self, jobs: &mut mpsc::UnboundedReceiver<Job>) -> Result<(), Fault> {
        timeout(START_LIMIT, self.initialize()).await.map_err(|_| "it did not answer `initialize`")??;
        let mut used = Instant::now();
        loop {
            let idle = used + self.settings.idle_timeout();
            let (question, mut reply) = tokio::select! {
                message = self.receive() => { message?; continue }
                job = timeout_at(idle, jobs.recv()) => match job {
                    Ok(Some(job)) => job,
                    _ => break,
                },
            };
            self.announce(question.files.as_ref());
            let (uri, version) = (uri(&question.path), self.next_id());
            let opened =
                json!({"uri": uri, "languageId": question.language, "version": version, "text": question.text});
            self.notify("textDocument/didOpen", json!({"textDocument": opened}));
            let answer = tokio::select! {
                biased;
                () = reply.closed() => None,
                answer = self.answer(&question, version) => Some(answer?),
            };
            match answer {
                Some(answer) => drop(reply.send(answer)),
                None => self.notify("$/cancelRequest", json!({"id": self.last_id})),
            }
            self.notify("textDocument/didClose", json!({"textDocument": {"uri": uri}}));
            used = Instant::now();
        }
        jobs.close();
        let _ = timeout(self.settings.shutdown_timeout(), self.request("shutdown", Value::Null)).await;
        self.notify("exit", Value::Null);
        Ok(())
    }

    async fn initialize(&mut self) -> Result<(), Fault> {
        let parameters = json!({
            // Our id would mean nothing inside a sandbox, and the server ends with us anyway.
            "processId": null,
            "clientInfo": {"name": "troupe"},
            "rootUri": uri(self.workspace),
            "workspaceFolders": self.folders(),
            "initializationOptions": self.settings.initialization_options,
            "capabilities": {
                "general": {"positionEncodings": ["utf-16"]},
                "workspace": {
                    "configuration": true,
                    "workspaceFolders": true,
                    "didChangeWatchedFiles": {"dynamicRegistration": true},
                },
                "textDocument": {
                    "hover": {"contentFormat": ["markdown", "plaintext"]},
                    "publishDiagnostics": {"versionSupport": true},
                },
            },
        });
        self.capabilities =
            self.request("initialize", parameters).await?.map_err(|error| error.message)?["capabilities"].clone();
        self.notify("initialized", json!({}));
        // Some servers do nothing until they have been told of their settings.
        self.notify("workspace/didChangeConfiguration", json!({"settings": self.settings.configuration}));
        Ok(())
    }

    fn folders(&self) -> Value {
        json!([{"uri": uri(self.workspace), "name": "workspace"}])
    }

    /// Tells it of the files that have changed since the last question, by whatever means.
    fn announce(&mut self, now: Option<&Snapshot>) {
        let Some(now) = now else { return };
        let Some(before) = self.files.replace(now.clone()) else { return };
        let (created, changed, deleted) = (1, 2, 3);
        let touched = now.iter().filter_map(|(path, time)| match before.get(path) {
            None => Some((path, created)),
            Some(then) => (then != time).then_some((path, changed)),
        });
        let gone = before.keys().filter(|path| !now.contains_key(*path)).map(|path| (path, deleted));
        let changes: Vec<_> = touched.chain(gone).map(|(path, kind)| json!({"uri": uri(path), "type": kind})).collect();
        if !changes.is_empty() {
            self.behind = true;
            self.notify("workspace/didChangeWatchedFiles", json!({"changes": changes}));
        }
    }

    async fn answer(&mut self, question: &Question, version: u32) -> Result<Answer, Fault> {
        let (name, position) = match question.query {
            Query::Definition(at) => ("definition", Some(at)),
            Query::References(at) => ("references", Some(at)),
            Query::Implementation(at) => ("implementation", Some(at)),
            Query::Hover(at) => ("hover", Some(at)),
            _ => ("diagnostic", None),
        };
        if matches!(self.capabilities[format!("{name}Provider")], Value::Null | Value::Bool(false)) {
            return match question.query {
                Query::Diagnostics => self.published(&question.path, version).await,
                _ => Ok(Err(ToolError::new("LSP_UNSUPPORTED_OPERATION", format!("this server offers no {name}")))),
            };
        }
        // Asked too early, a server answers from the files that it has found so far. LSP has no word
        // for being ready, but one that has checked a file usually is.
        let spans_files = matches!(question.query, Query::References(_) | Query::Implementation(_));
        if spans_files && self.behind && !self.mute {
            let checked = timeout(CATCH_UP_LIMIT, self.published(&question.path, version)).await;
            (self.behind, self.mute) = (false, checked.ok().transpose()?.is_none());
        }
        let mut parameters = json!({"textDocument": {"uri": uri(&question.path)}});
        if let Some(at) = position {
            parameters["position"] =
                json!({"line": at.line.saturating_sub(1), "character": at.character.saturating_sub(1)});
        }
        if let Query::References(_) = question.query {
            parameters["context"] = json!({"includeDeclaration": true});
        }
        self.request(&format!("textDocument/{name}"), parameters).await
    }

    /// Waits for the diagnostics that a server sends unasked.
    async fn published(&mut self, path: &Path, version: u32) -> Result<Answer, Fault> {
        let (mut latest, mut deadline) = (None, Instant::now() + DIAGNOSTICS_LIMIT);
        while let Ok(message) = timeout_at(deadline, self.receive()).await {
            let message = message?;
            let published = &message["params"];
            // Closing a file clears its diagnostics, which must not be taken for a clean result.
            if message["method"] == "textDocument/publishDiagnostics"
                && findings::path(&published["uri"]).is_some_and(|about| about == path)
                && (published["version"] == version || !self.versioned)
            {
                (latest, deadline) = (Some(json!({"items": published["diagnostics"]})), Instant::now() + SETTLING);
            }
        }
        let silent =
            || format!("the server said nothing of this file within {DIAGNOSTICS_LIMIT:?}, so it is unchecked");
        Ok(latest.ok_or_else(|| ToolError::new("LSP_NO_DIAGNOSTICS", silent())))
    }

    async fn request(&mut self, method: &str, parameters: Value) -> Result<Answer, Fault> {
        loop {
            let id = self.next_id();
            self.send(json!({"id": id, "method": method}), parameters.clone());
            let mut response = loop {
                let message = self.receive().await?;
                if message["id"] == id && message["method"].is_null() {
                    break message;
                }
            };
            match &response["error"] {
                Value::Null => return Ok(Ok(response["result"].take())),
                error if TRY_AGAIN.iter().any(|code| error["code"] == *code) => sleep(SETTLING).await,
                error => {
                    return Ok(Err(ToolError::new("LSP_FAILED", format!("the server said: {}", error["message"]))));
                }
            }
        }
    }

    /// The next message. If it is a request, it has been answered.
    async fn receive(&mut self) -> Result<Value, Fault> {
        let message = self.inbox.next().await.ok_or("it ended")??;
        let (Some(method), id, parameters) = (message["method"].as_str(), &message["id"], &message["params"]) else {
            return Ok(message);
        };
        self.versioned |= method == "textDocument/publishDiagnostics" && parameters["version"].is_number();
        let response = match method {
            _ if id.is_null() => return Ok(message),
            "workspace/configuration" => {
                let items = parameters["items"].as_array().map_or(0, Vec::len);
                json!({"id": id, "result": vec![&self.settings.configuration; items]})
            }
            "workspace/workspaceFolders" => json!({"id": id, "result": self.folders()}),
            "client/registerCapability" | "client/unregisterCapability" | "window/workDoneProgress/create" => {
                json!({"id": id, "result": null})
            }
            _ => json!({"id": id, "error": {"code": -32601, "message": "this client only asks questions"}}),
        };
        self.send(response, Value::Null);
        Ok(message)
    }

    fn next_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    fn notify(&self, method: &str, parameters: Value) {
        self.send(json!({"method": method}), parameters);
    }

    /// A server that cannot be written to has ended, which the next read shows.
    fn send(&self, mut message: Value, parameters: Value) {
        if !parameters.is_null() {
            message["params"] = parameters;
        }
        let _ = self.outbox.send(frame(message));
    }
}
