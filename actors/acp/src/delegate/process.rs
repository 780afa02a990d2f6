//! The other program while it runs: its input, its output as lines of JSON, and its end.

use std::time::Duration;

use futures::StreamExt;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LinesCodec};
use troupe_kernel::{Ctx, Fault};
use troupe_messages::subprocess::{Child, ProcessTree};
use troupe_screen::Tail;

const MAX_LINE_BYTES: usize = 64 << 20;
/// How long a program gets to act on a cancel, and how long its last output gets to arrive.
pub(super) const SHORT_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Process {
    input: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    lines: FramedRead<Box<dyn AsyncRead + Send + Unpin>, LinesCodec>,
    stderr: Tail,
    tree: Box<dyn ProcessTree>,
    /// The message that asks it to stop what it is doing, if its protocol has one.
    pub(super) cancel: Option<Value>,
}

impl Process {
    /// Its error output is read for as long as `ctx` lives, so that it never blocks on that.
    pub(super) fn attach(ctx: &Ctx, child: Child) -> Self {
        let (stderr, reading) = Tail::of(child.stderr);
        ctx.detach(reading);
        let lines = FramedRead::new(child.stdout, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
        Self { input: child.stdin, lines, stderr, tree: child.tree, cancel: None }
    }

    /// A program that has closed its input is ending, which [`Process::receive`] reports.
    async fn write(&mut self, text: &str) {
        if let Some(input) = &mut self.input {
            let _ = input.write_all(text.as_bytes()).await.and(input.flush().await);
        }
    }

    pub(super) async fn send(&mut self, message: Value) {
        self.write(&format!("{message}\n")).await;
    }

    /// Makes `text` its whole input.
    pub(super) async fn feed(&mut self, text: &str) {
        self.write(text).await;
        self.input = None;
    }

    /// The next JSON object that it prints. Other lines, such as a launcher's banner, are passed over.
    pub(super) async fn receive(&mut self) -> Result<Value, Fault> {
        loop {
            let line = tokio::select! {
                biased;
                line = self.lines.next() => line,
                // What it started may hold the pipe open.
                _ = self.tree.exit() => timeout(SHORT_WAIT, self.lines.next()).await.ok().flatten(),
            };
            let Some(line) = line else {
                let status = timeout(SHORT_WAIT, self.tree.exit()).await;
                let status = status.map_or_else(|_| "it closed its output".into(), |status| status.to_string());
                return Err(format!("it ended without an answer ({status})").into());
            };
            if let Ok(object @ Value::Object(_)) = serde_json::from_str(&line?) {
                return Ok(object);
            }
        }
    }

    /// Closes its input and gives it `eof_grace` to end by itself. Then it ends all of its processes.
    pub(super) async fn end(&mut self, eof_grace: Duration, signal_grace: Duration) {
        let ending = async {
            if let Some(cancel) = self.cancel.take() {
                self.send(cancel).await;
            }
            self.input = None;
            while self.receive().await.is_ok() {}
            self.tree.exit().await
        };
        let _ = timeout(eof_grace, ending).await;
        self.tree.terminate(signal_grace).await;
    }

    /// The end of its error output.
    pub(super) async fn stderr(&self) -> String {
        let _ = timeout(SHORT_WAIT, self.stderr.closed()).await;
        self.stderr.text()
    }
}

/// A field that should be text, or nothing.
pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
