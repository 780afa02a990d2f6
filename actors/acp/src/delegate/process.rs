//! The other program while it runs: its input, its output as lines of JSON, and its end.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LinesCodec};
use troupe_kernel::Ctx;
use troupe_messages::subprocess::{Child, ProcessTree};
use troupe_screen::Tail;

const MAX_LINE_BYTES: usize = 64 << 20;
/// How long a program gets to act on a cancel, and how long its last output gets to arrive.
pub(super) const SHORT_WAIT: Duration = Duration::from_secs(1);

/// The JSON objects that it prints. Other lines, such as a launcher's banner, are passed over.
pub(super) type Output = mpsc::Receiver<io::Result<Value>>;

/// Its standard input, which ends when this is dropped.
pub(super) struct Input(Option<Box<dyn AsyncWrite + Send + Unpin>>);

impl Input {
    /// A program that has closed its input is ending, and the end of its output will tell of that.
    pub(super) async fn write(&mut self, text: &str) {
        if let Some(input) = &mut self.0 {
            let _ = input.write_all(text.as_bytes()).await.and(input.flush().await);
        }
    }

    /// Makes `text` the whole input.
    pub(super) async fn finish_with(mut self, text: &str) {
        self.write(text).await;
    }
}

pub(super) struct Process {
    pub(super) tree: Arc<dyn ProcessTree>,
    stderr: Tail,
}

impl Process {
    /// Reads its streams for as long as `ctx` lives, so that it never blocks on them.
    pub(super) fn attach(ctx: &Ctx, child: Child) -> (Self, Input, Output) {
        let tree = Arc::<dyn ProcessTree>::from(child.tree);
        let (stderr, reading) = Tail::of(child.stderr);
        ctx.detach(reading);
        let (objects, output) = mpsc::channel(1);
        ctx.detach(read_objects(child.stdout, tree.clone(), objects));
        (Self { tree, stderr }, Input(child.stdin), output)
    }

    /// Why its output has ended.
    pub(super) async fn status(&self) -> String {
        let status = timeout(SHORT_WAIT, self.tree.exit()).await;
        status.map_or_else(|_| "it closed its output".into(), |status| status.to_string())
    }

    /// The end of its error output.
    pub(super) async fn stderr(&self) -> String {
        let _ = timeout(SHORT_WAIT, self.stderr.closed()).await;
        self.stderr.text()
    }
}

async fn read_objects(
    stdout: impl AsyncRead + Unpin,
    tree: Arc<dyn ProcessTree>,
    objects: mpsc::Sender<io::Result<Value>>,
) {
    let mut lines = FramedRead::new(stdout, LinesCodec::new_with_max_length(MAX_LINE_BYTES));
    loop {
        let line = tokio::select! {
            biased;
            line = lines.next() => line,
            // What it started may hold the pipe open.
            _ = tree.exit() => timeout(SHORT_WAIT, lines.next()).await.ok().flatten(),
        };
        let Some(line) = line else { return };
        let object = line.map(|line| serde_json::from_str(&line).ok().filter(Value::is_object));
        if let Some(object) = object.map_err(io::Error::other).transpose() {
            let _ = objects.send(object).await;
        }
    }
}

/// A field that should be text, or nothing.
pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
