//! One running shell that takes command after command on its standard input.

use std::process::ExitStatus;
use std::time::Duration;

use memchr::memmem;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;
use troupe_messages::ids::MessageId;
use troupe_messages::subprocess::Child;
use troupe_text::quoted;

use super::capture::{Capture, READ_BYTES};

/// The time between SIGTERM and SIGKILL when a shell is closed.
const GRACE: Duration = Duration::from_secs(1);

pub(super) enum Ending {
    Finished(u8),
    ShellExited(ExitStatus),
}

pub(super) struct Session {
    pub(super) child: Child,
    /// Ends each command's output, followed by three digits: the exit code.
    marker: String,
    /// Output that may be the start of a marker, or that came after one.
    unread: Vec<u8>,
}

impl Session {
    pub(super) async fn open(child: Child) -> Self {
        let mut session = Self { child, marker: format!("\n{}:", MessageId::random()), unread: Vec::new() };
        // Descriptor 113 is our way out, whatever a command does to 1 and 2.
        session.send("exec 113>&1 2>/dev/null\n").await;
        session
    }

    /// A shell that cannot be written to has ended, which the next read shows.
    async fn send(&mut self, text: &str) {
        if let Some(stdin) = &mut self.child.stdin {
            let _ = stdin.write_all(text.as_bytes()).await;
        }
    }

    pub(super) async fn run(&mut self, command: &str, capture: &mut Capture) -> Ending {
        // Inside quotes and `eval`, an unclosed quote or here-document cannot swallow the marker.
        let line = format!(
            "builtin eval -- {} </dev/null >&113 2>&1 113>&-; builtin printf '{}%03d' $? >&113\n",
            quoted(command),
            self.marker
        );
        self.send(&line).await;
        loop {
            if let Some(code) = self.scan(capture).await {
                return Ending::Finished(code);
            }
            self.unread.reserve(READ_BYTES);
            tokio::select! {
                Ok(1..) = self.child.stdout.read_buf(&mut self.unread) => {}
                status = self.child.tree.exit() => return Ending::ShellExited(status),
            }
        }
    }

    /// Passes on the output up to the marker, and gives the exit code if the marker has come.
    async fn scan(&mut self, capture: &mut Capture) -> Option<u8> {
        let length = self.marker.len() + 3;
        let found = memmem::find(&self.unread, self.marker.as_bytes()).filter(|at| at + length <= self.unread.len());
        let output: Vec<_> = self.unread.drain(..found.unwrap_or(self.unread.len().saturating_sub(length))).collect();
        capture.push(&output).await;
        found?;
        let digits: String = self.unread.drain(..length).skip(self.marker.len()).map(char::from).collect();
        self.unread.shrink_to_fit();
        digits.parse().ok()
    }

    /// Ends the shell and all that it started, and collects what they last printed.
    pub(super) async fn close(mut self, capture: &mut Capture) {
        self.child.tree.terminate(GRACE).await;
        let _ = timeout(GRACE, self.child.stdout.read_to_end(&mut self.unread)).await;
        if self.scan(capture).await.is_none() {
            capture.push(&self.unread).await;
        }
    }
}
