//! The other program's streams: JSON lines in both directions, and what it says as a model's reply.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::StreamExt;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LinesCodec};
use troupe_kernel::{Fault, describe};
use troupe_messages::content::Block;
use troupe_messages::llm::{BlockType, Chunk, Failure, Finish, FinishKind, Usage};
use troupe_messages::log::Draft;
use troupe_messages::session::Session;
use troupe_messages::subprocess::{Child, ProcessTree};

/// The other program uses a tool, with this title.
const ACTIVITY: &str = "delegate/activity";
const MAX_LINE_BYTES: usize = 64 << 20;
/// How much of its error output, and of its last words, a failure quotes.
const QUOTED_BYTES: usize = 2000;
const MAX_TITLE_BYTES: usize = 500;
/// How long a program gets to act on a cancel, and how long its last output gets to arrive.
const MOMENT: Duration = Duration::from_secs(1);

pub(super) struct Link {
    input: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    lines: FramedRead<Box<dyn AsyncRead + Send + Unpin>, LinesCodec>,
    complaints: JoinHandle<Vec<u8>>,
    tree: Box<dyn ProcessTree>,
    directory: PathBuf,
    session: Session,
    replies: mpsc::Sender<Result<Chunk, Failure>>,
    said: String,
    /// What it says next starts a paragraph.
    paused: bool,
    /// The message that asks it to stop, if its protocol has one.
    pub(super) cancel: Option<Value>,
}

impl Link {
    pub(super) fn new(
        child: Child,
        directory: PathBuf,
        session: Session,
        replies: mpsc::Sender<Result<Chunk, Failure>>,
    ) -> Self {
        Self {
            input: child.stdin,
            lines: FramedRead::new(child.stdout, LinesCodec::new_with_max_length(MAX_LINE_BYTES)),
            complaints: tokio::spawn(tail(child.stderr)),
            tree: child.tree,
            directory,
            session,
            replies,
            said: String::new(),
            paused: false,
            cancel: None,
        }
    }

    pub(super) fn directory(&self) -> &Path {
        &self.directory
    }

    /// A program that has closed its input is ending, which [`Link::receive`] reports.
    async fn write(&mut self, text: &str) {
        if let Some(input) = &mut self.input {
            let _ = input.write_all(text.as_bytes()).await.and(input.flush().await);
        }
    }

    pub(super) async fn send(&mut self, message: &Value) {
        self.write(&format!("{message}\n")).await;
    }

    /// Makes `text` its whole input.
    pub(super) async fn feed(&mut self, text: &str) {
        self.write(text).await;
        self.input = None;
    }

    /// Its next JSON object. Other lines, such as a launcher's banner, are passed over.
    pub(super) async fn receive(&mut self) -> Result<Value, Fault> {
        loop {
            let line = tokio::select! {
                biased;
                line = self.lines.next() => line,
                // What it started may hold the pipe open.
                _ = self.tree.exit() => timeout(MOMENT, self.lines.next()).await.ok().flatten(),
            };
            let Some(line) = line else {
                let status = timeout(MOMENT, self.tree.exit()).await;
                let status = status.map_or_else(|_| "it closed its output".into(), |status| status.to_string());
                return Err(format!("it ended without an answer ({status})").into());
            };
            if let Ok(message @ Value::Object(_)) = serde_json::from_str(&line?) {
                return Ok(message);
            }
        }
    }

    async fn pass_on(&mut self, chunk: Chunk) {
        let _ = self.replies.send(Ok(chunk)).await;
    }

    /// Adds to its answer.
    pub(super) async fn say(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        if self.said.is_empty() {
            self.pass_on(Chunk::BlockStart { index: 0, block_type: BlockType::Text }).await;
        }
        let gap = if std::mem::take(&mut self.paused) && !self.said.is_empty() { "\n\n" } else { "" };
        let text = format!("{gap}{text}");
        self.said.push_str(&text);
        self.pass_on(Chunk::TextDelta { index: 0, text }).await;
    }

    /// Adds a paragraph to its answer.
    pub(super) async fn say_whole(&mut self, text: &str) {
        self.paused = true;
        self.say(text).await;
    }

    /// Logs that it used a tool of its own.
    pub(super) async fn did(&mut self, title: &str) -> Result<(), Fault> {
        self.paused = true;
        let title = &title[..title.floor_char_boundary(MAX_TITLE_BYTES)];
        self.session.append(Draft::raw(ACTIVITY, &json!({ "title": title }))).await?;
        Ok(())
    }

    pub(super) async fn used(&mut self, usage: Usage) {
        self.pass_on(Chunk::Usage { usage }).await;
    }

    /// Ends its processes, and then the reply. No `finish` means that it was cancelled.
    pub(super) async fn close(
        mut self,
        finish: Option<Result<FinishKind, Fault>>,
        (patience, grace): (Duration, Duration),
    ) -> Result<(), Fault> {
        let patience = if matches!(finish, Some(Ok(_))) { patience } else { MOMENT };
        let cancel = self.cancel.take().filter(|_| finish.is_none());
        let leave = async {
            if let Some(cancel) = cancel {
                self.send(&cancel).await;
            }
            self.input = None;
            while self.receive().await.is_ok() {}
            self.tree.exit().await
        };
        let _ = timeout(patience, leave).await;
        self.tree.terminate(grace).await;
        match finish {
            None => Ok(()),
            Some(Err(fault)) => Err(self.explain(&fault).await.into()),
            Some(Ok(kind)) => {
                if self.said.is_empty() {
                    self.say("(it finished without a message)").await;
                }
                let block = Block::text(std::mem::take(&mut self.said));
                self.pass_on(Chunk::BlockEnd { index: 0, block }).await;
                self.pass_on(Chunk::Finish { reason: Finish::new(kind), replay_state: None }).await;
                Ok(())
            }
        }
    }

    async fn explain(self, fault: &Fault) -> String {
        let complaints = timeout(MOMENT, self.complaints).await.ok().and_then(Result::ok).unwrap_or_default();
        let last_words = &self.said[self.said.ceil_char_boundary(self.said.len().saturating_sub(QUOTED_BYTES))..];
        let mut text = describe(&**fault);
        for (what, quote) in
            [("Its last words", last_words), ("Its error output", &String::from_utf8_lossy(&complaints))]
        {
            if !quote.trim().is_empty() {
                text += &format!("\n{what}: {}", quote.trim());
            }
        }
        text
    }
}

/// Reads a stream to its end, so that it never fills, and keeps the last of it.
async fn tail(mut stream: Box<dyn AsyncRead + Send + Unpin>) -> Vec<u8> {
    let mut kept = Vec::with_capacity(4 * QUOTED_BYTES);
    while let Ok(1..) = stream.read_buf(&mut kept).await {
        kept.drain(..kept.len().saturating_sub(QUOTED_BYTES));
    }
    kept
}

/// A field that should be text, or nothing.
pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
