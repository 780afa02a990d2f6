//! The conversation with one language server, a question at a time.
//!
//! A file is open only during its question, so the server otherwise reads the disk, as the agent does.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::StreamExt;
use lsp_types::error_codes::{CONTENT_MODIFIED, SERVER_CANCELLED};
use lsp_types::notification::{self, Notification, PublishDiagnostics};
use lsp_types::request::{self, Request};
use lsp_types::{self as lsp, FileChangeType, FileEvent, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::codec::FramedRead;
use troupe_kernel::{Fault, Reply};
use troupe_messages::lsp::{Findings, Query};
use troupe_messages::subprocess::Child;
use troupe_messages::tools::ToolError;
use troupe_screen::Tail;

use super::framing::{Frames, frame};
use super::{Settings, findings};

const START_LIMIT: Duration = Duration::from_secs(120);
/// Diagnostics may come in rounds, so they are taken once none has come for this long.
const SETTLING: Duration = Duration::from_millis(700);
const DIAGNOSTICS_LIMIT: Duration = Duration::from_secs(30);
const CATCH_UP_LIMIT: Duration = Duration::from_secs(15);

/// When each file of a workspace was last changed.
pub(super) type Snapshot = HashMap<PathBuf, SystemTime>;
/// The outer error means that the server has broken, and the inner that it has no answer to this question.
type Answer<T> = Result<Result<T, ToolError>, Fault>;

pub(super) struct Question {
    pub(super) path: PathBuf,
    pub(super) language: String,
    pub(super) text: String,
    pub(super) query: Query,
    pub(super) files: Option<Snapshot>,
}

pub(super) struct Job {
    pub(super) question: Arc<Question>,
    pub(super) reply: Reply<Result<Findings, ToolError>>,
}

/// Answers jobs until there has been none for a while. An error says why the server broke.
pub(super) async fn serve(
    settings: &Settings,
    workspace: &Path,
    child: Child,
    jobs: mpsc::UnboundedReceiver<Job>,
) -> Result<(), Fault> {
    let Child { stdin, stdout, stderr, tree, .. } = child;
    let (outbox, mut queued) = mpsc::unbounded_channel::<String>();
    let (errors, reading_errors) = Tail::of(stderr);
    // Apart from the reading, or a server that is blocked on writing would never take a large file.
    let writing = async {
        let Some(mut stdin) = stdin else { return };
        while let Some(frame) = queued.recv().await
            && stdin.write_all(frame.as_bytes()).await.is_ok()
        {}
    };
    let mut server = Server {
        settings,
        root: uri(workspace)?,
        outbox,
        inbox: FramedRead::new(stdout, Frames { most_bytes: settings.max_message_bytes() }),
        capabilities: Value::Null,
        files: None,
        last_id: 0,
        versioned: false,
        behind: true,
        silent: false,
    };
    let talking = async {
        let outcome = server.run(jobs).await;
        drop(server);
        tree.terminate(settings.kill_grace()).await;
        outcome
    };
    let (outcome, (), ()) = tokio::join!(talking, writing, reading_errors);
    outcome.map_err(|fault| format!("{fault}\n{}", errors.text()).trim().into())
}

struct Server<'a> {
    settings: &'a Settings,
    root: Url,
    outbox: mpsc::UnboundedSender<String>,
    inbox: FramedRead<Box<dyn AsyncRead + Send + Unpin>, Frames>,
    capabilities: Value,
    files: Option<Snapshot>,
    /// Numbers both requests and versions of documents.
    last_id: i32,
    /// Whether it says which version its diagnostics are for.
    versioned: bool,
    /// It may not have read the workspace yet, or its latest changes.
    behind: bool,
    /// It once published nothing about a file, so it is not waited for again.
    silent: bool,
}

fn uri(path: &Path) -> Result<Url, String> {
    Url::from_file_path(path).map_err(|()| format!("{} is not an absolute path", path.display()))
}

fn capabilities() -> lsp::ClientCapabilities {
    let mut capabilities = lsp::ClientCapabilities::default();
    capabilities.general.get_or_insert_default().position_encodings = Some(vec![lsp::PositionEncodingKind::UTF16]);
    let workspace = capabilities.workspace.get_or_insert_default();
    workspace.configuration = Some(true);
    workspace.workspace_folders = Some(true);
    workspace.did_change_watched_files.get_or_insert_default().dynamic_registration = Some(true);
    let document = capabilities.text_document.get_or_insert_default();
    let formats = vec![lsp::MarkupKind::Markdown, lsp::MarkupKind::PlainText];
    document.hover.get_or_insert_default().content_format = Some(formats);
    document.publish_diagnostics.get_or_insert_default().version_support = Some(true);
    capabilities
}

impl Server<'_> {
    async fn run(&mut self, mut jobs: mpsc::UnboundedReceiver<Job>) -> Result<(), Fault> {
        timeout(START_LIMIT, self.initialize()).await.map_err(|_| "it did not answer `initialize`")??;
        let mut idle = Instant::now() + self.settings.idle_timeout();
        loop {
            tokio::select! {
                message = self.receive() => drop(message?),
                job = timeout_at(idle, jobs.recv()) => {
                    let Ok(Some(job)) = job else { break };
                    self.work(job).await?;
                    idle = Instant::now() + self.settings.idle_timeout();
                }
            }
        }
        drop(jobs);
        let _ = timeout(self.settings.shutdown_timeout(), self.request::<Value>(request::Shutdown::METHOD, ())).await;
        self.notify::<notification::Exit>(());
        Ok(())
    }

    async fn work(&mut self, Job { question, mut reply }: Job) -> Result<(), Fault> {
        self.announce(question.files.as_ref());
        let document = lsp::TextDocumentIdentifier::new(uri(&question.path)?);
        let version = self.next_id();
        let text_document =
            lsp::TextDocumentItem::new(document.uri.clone(), question.language.clone(), version, question.text.clone());
        self.notify::<notification::DidOpenTextDocument>(lsp::DidOpenTextDocumentParams { text_document });
        let answer = tokio::select! {
            biased;
            () = reply.closed() => None,
            answer = self.answer(&question, document.clone(), version) => Some(answer?),
        };
        match answer {
            Some(answer) => _ = reply.send(answer),
            None => {
                self.notify::<notification::Cancel>(lsp::CancelParams { id: lsp::NumberOrString::Number(self.last_id) })
            }
        }
        self.notify::<notification::DidCloseTextDocument>(lsp::DidCloseTextDocumentParams { text_document: document });
        Ok(())
    }

    async fn initialize(&mut self) -> Result<(), Fault> {
        // No process id: ours would mean nothing inside a sandbox, and the server ends with us anyway.
        #[expect(deprecated, reason = "many servers still go by `rootUri`")]
        let parameters = lsp::InitializeParams {
            client_info: Some(lsp::ClientInfo { name: "troupe".into(), version: None }),
            root_uri: Some(self.root.clone()),
            workspace_folders: Some(self.folders()),
            initialization_options: Some(self.settings.initialization_options.clone()),
            capabilities: capabilities(),
            ..Default::default()
        };
        // Left as JSON, so that an odd capability which we never use cannot fail the start.
        let answer = self.request::<Value>(request::Initialize::METHOD, parameters).await?;
        self.capabilities = answer.map_err(|error| error.message)?["capabilities"].clone();
        self.notify::<notification::Initialized>(lsp::InitializedParams {});
        // Some servers do nothing until they have been told of their settings.
        let settings = self.settings.configuration.clone();
        self.notify::<notification::DidChangeConfiguration>(lsp::DidChangeConfigurationParams { settings });
        Ok(())
    }

    fn folders(&self) -> Vec<lsp::WorkspaceFolder> {
        vec![lsp::WorkspaceFolder { uri: self.root.clone(), name: "workspace".into() }]
    }

    /// Tells it of the files that have changed since the last question, by whatever means.
    fn announce(&mut self, now: Option<&Snapshot>) {
        let Some(now) = now else { return };
        let Some(before) = self.files.replace(now.clone()) else { return };
        let touched = now.iter().filter_map(|(path, time)| match before.get(path) {
            None => Some((path, FileChangeType::CREATED)),
            Some(then) => (then != time).then_some((path, FileChangeType::CHANGED)),
        });
        let gone = before.keys().filter(|path| !now.contains_key(*path)).map(|path| (path, FileChangeType::DELETED));
        let event = |(path, kind): (&PathBuf, _)| Some(FileEvent::new(uri(path).ok()?, kind));
        let changes: Vec<_> = touched.chain(gone).filter_map(event).collect();
        if !changes.is_empty() {
            self.behind = true;
            self.notify::<notification::DidChangeWatchedFiles>(lsp::DidChangeWatchedFilesParams { changes });
        }
    }

    async fn answer(
        &mut self,
        question: &Question,
        document: lsp::TextDocumentIdentifier,
        version: i32,
    ) -> Answer<Findings> {
        let (name, at) = match question.query {
            Query::Definition(at) => ("definition", at),
            Query::References(at) => ("references", at),
            Query::Implementation(at) => ("implementation", at),
            Query::Hover(at) => ("hover", at),
            _ if self.offers("diagnostic") => return self.pulled(document).await,
            _ => return self.published(&question.path, version).await,
        };
        if !self.offers(name) {
            return Ok(Err(ToolError::new("LSP_UNSUPPORTED_OPERATION", format!("this server offers no {name}"))));
        }
        // Asked too early, a server answers from the files that it has found so far. LSP has no word
        // for being ready, but one that has checked a file usually is.
        let spans_files = matches!(question.query, Query::References(_) | Query::Implementation(_));
        if spans_files && self.behind && !self.silent {
            let checked = timeout(CATCH_UP_LIMIT, self.published(&question.path, version)).await;
            self.silent = checked.ok().transpose()?.is_none();
            self.behind = false;
        }
        let method = format!("textDocument/{name}");
        let position = lsp::Position::new(at.line.saturating_sub(1), at.character.saturating_sub(1));
        let place = lsp::TextDocumentPositionParams::new(document, position);
        Ok(match question.query {
            Query::Hover(_) => self.request(&method, place).await?.map(findings::hover),
            Query::References(_) => {
                let parameters = lsp::ReferenceParams {
                    text_document_position: place,
                    context: lsp::ReferenceContext { include_declaration: true },
                    work_done_progress_params: Default::default(),
                    partial_result_params: Default::default(),
                };
                self.request(&method, parameters).await?.map(findings::locations)
            }
            _ => self.request(&method, place).await?.map(findings::locations),
        })
    }

    fn offers(&self, name: &str) -> bool {
        !matches!(self.capabilities[format!("{name}Provider")], Value::Null | Value::Bool(false))
    }

    /// Asks for diagnostics.
    async fn pulled(&mut self, document: lsp::TextDocumentIdentifier) -> Answer<Findings> {
        // `DocumentDiagnosticParams` would send nulls where the protocol allows none.
        let parameters = json!({"textDocument": document});
        let report = self.request::<Value>(request::DocumentDiagnosticRequest::METHOD, parameters).await?;
        Ok(report.and_then(|report| findings::diagnostics(&report["items"])))
    }

    /// Waits for the diagnostics that a server sends unasked.
    async fn published(&mut self, path: &Path, version: i32) -> Answer<Findings> {
        let mut latest = None;
        let mut deadline = Instant::now() + DIAGNOSTICS_LIMIT;
        while let Ok(message) = timeout_at(deadline, self.receive()).await {
            let message = message?;
            // Closing a file clears its diagnostics, which must not be taken for a clean result.
            if message["method"] == PublishDiagnostics::METHOD
                && Url::deserialize(&message["params"]["uri"]).is_ok_and(|about| findings::path(&about) == path)
                && (message["params"]["version"] == version || !self.versioned)
            {
                latest = Some(findings::diagnostics(&message["params"]["diagnostics"]));
                deadline = Instant::now() + SETTLING;
            }
        }
        let silent =
            || format!("the server said nothing of this file within {DIAGNOSTICS_LIMIT:?}, so it is unchecked");
        Ok(latest.unwrap_or_else(|| Err(ToolError::new("LSP_NO_DIAGNOSTICS", silent()))))
    }

    async fn request<T: DeserializeOwned>(&mut self, method: &str, parameters: impl Serialize) -> Answer<T> {
        let failed = |why: String| ToolError::new("LSP_FAILED", why);
        loop {
            let id = self.next_id();
            self.send(json!({"id": id, "method": method}), &parameters);
            let response = loop {
                let message = self.receive().await?;
                if message["id"] == id && message["method"].is_null() {
                    break message;
                }
            };
            match &response["error"] {
                Value::Null => {
                    let unreadable = |error| failed(format!("the server's answer is not LSP: {error}"));
                    return Ok(T::deserialize(&response["result"]).map_err(unreadable));
                }
                // It was indexing, or gave up the request for its own reasons.
                error if error["code"] == CONTENT_MODIFIED || error["code"] == SERVER_CANCELLED => {
                    sleep(SETTLING).await
                }
                error => return Ok(Err(failed(format!("the server said: {}", error["message"])))),
            }
        }
    }

    /// The next message. If it is a request, it has been answered.
    async fn receive(&mut self) -> Result<Value, Fault> {
        let message = self.inbox.next().await.ok_or("it ended")??;
        let Some(method) = message["method"].as_str() else { return Ok(message) };
        self.versioned |= method == PublishDiagnostics::METHOD && message["params"]["version"].is_number();
        let id = &message["id"];
        let response = match method {
            _ if id.is_null() => return Ok(message),
            request::WorkspaceConfiguration::METHOD => {
                let items = message["params"]["items"].as_array().map_or(0, Vec::len);
                json!({"id": id, "result": vec![&self.settings.configuration; items]})
            }
            request::WorkspaceFoldersRequest::METHOD => json!({"id": id, "result": self.folders()}),
            request::RegisterCapability::METHOD
            | request::UnregisterCapability::METHOD
            | request::WorkDoneProgressCreate::METHOD => json!({"id": id, "result": null}),
            _ => json!({"id": id, "error": {"code": -32601, "message": "this client only asks questions"}}),
        };
        self.send(response, ());
        Ok(message)
    }

    fn next_id(&mut self) -> i32 {
        self.last_id += 1;
        self.last_id
    }

    fn notify<N: Notification>(&self, parameters: N::Params) {
        self.send(json!({"method": N::METHOD}), parameters);
    }

    /// A server that cannot be written to has ended, which the next read shows.
    fn send(&self, mut message: Value, parameters: impl Serialize) {
        let parameters = json!(parameters);
        if !parameters.is_null() {
            message["params"] = parameters;
        }
        let _ = self.outbox.send(frame(message));
    }
}
