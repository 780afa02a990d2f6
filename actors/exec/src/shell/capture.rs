//! Collecting a stream as a terminal would show it: a window in memory, and a capped copy on disk once it outgrows that.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use troupe_messages::agent::Agent;
use troupe_messages::fs::Spill;
use troupe_screen::Screen;

use super::window::Window;

/// The size of a pipe's buffer.
pub(super) const READ_BYTES: usize = 64 * 1024;

/// How much of the latest output can still be redrawn.
const SCREEN_BYTES: usize = 32 * 1024;

/// The reader's side of a stream.
pub(super) struct Captured {
    /// The latest output. What scrolls out of it goes to the window and to the copy.
    screen: Screen,
    pub(super) window: Window,
    /// The copy on disk, and how much it holds if that is not everything.
    saved: Option<(PathBuf, Option<u64>)>,
}

impl Captured {
    /// What has come since the last time, with a line on where to find whatever was left out.
    pub(super) fn take(&mut self) -> String {
        self.window.push(self.screen.report().as_bytes());
        let excerpt = self.window.take();
        let mut text = excerpt.text;
        if excerpt.truncated {
            let place = match &self.saved {
                Some((path, None)) => format!("full output: {}", path.display()),
                Some((path, Some(bytes))) => format!("first {bytes} bytes: {}", path.display()),
                None => "full output: (unavailable)".to_owned(),
            };
            super::push_line(&mut text, &format!("[output truncated; {place}]"));
        }
        text
    }

    /// Gives the text that is final if only `kept` bytes may still change.
    fn settle(&mut self, kept: usize) -> String {
        let scrolled = self.screen.scroll_out(self.screen.text().len().saturating_sub(kept));
        self.window.push(&scrolled.text.as_bytes()[scrolled.reported..]);
        scrolled.text
    }
}

enum Copy {
    /// All so far, while it still fits the window.
    Held(Vec<u8>),
    Writing {
        file: Box<dyn AsyncWrite + Send + Unpin>,
        written: u64,
    },
    Stopped,
}

/// The writer's side of a stream.
pub(super) struct Capture {
    pub(super) captured: Arc<Mutex<Captured>>,
    agent: Agent,
    label: &'static str,
    copy: Copy,
    window_bytes: usize,
    spill_bytes: u64,
}

impl Capture {
    pub(super) fn new(agent: &Agent, label: &'static str, window_bytes: usize, spill_bytes: u64) -> Self {
        let captured = Captured { screen: Screen::default(), window: Window::new(window_bytes), saved: None };
        let captured = Arc::new(Mutex::new(captured));
        Self { captured, agent: agent.clone(), label, copy: Copy::Held(Vec::new()), window_bytes, spill_bytes }
    }

    /// Collects `stream` until it ends.
    pub(super) async fn drain(mut self, mut stream: impl AsyncRead + Unpin) {
        let mut buffer = Vec::with_capacity(READ_BYTES);
        while let Ok(1..) = stream.read_buf(&mut buffer).await {
            self.push(&buffer).await;
            buffer.clear();
        }
        self.end().await;
    }

    pub(super) async fn end(&mut self) {
        self.captured.lock().screen.finish();
        self.settle(0).await;
        self.close().await;
    }

    /// A copy on another host is known to be stored only now.
    async fn close(&mut self) {
        if let Copy::Writing { mut file, .. } = std::mem::replace(&mut self.copy, Copy::Stopped)
            && file.shutdown().await.is_err()
        {
            self.captured.lock().saved = None;
        }
    }

    pub(super) async fn push(&mut self, bytes: &[u8]) {
        self.captured.lock().screen.feed(bytes);
        // A reader sees all of the screen, so whatever it is not shown is in the copy.
        self.settle(SCREEN_BYTES.min(self.window_bytes / 2)).await;
        // An endless stream is always ready, and would otherwise keep the arbiter to itself.
        tokio::task::yield_now().await;
    }

    async fn settle(&mut self, kept: usize) {
        let (text, unsettled) = {
            let mut captured = self.captured.lock();
            (captured.settle(kept), captured.screen.text().len())
        };
        let bytes = text.as_bytes();
        match &mut self.copy {
            Copy::Held(held) => {
                held.extend_from_slice(bytes);
                if held.len() + unsettled > self.window_bytes {
                    let held = std::mem::take(held);
                    self.copy = self.open().await.unwrap_or(Copy::Stopped);
                    self.write(&held).await;
                }
            }
            Copy::Writing { .. } => self.write(bytes).await,
            Copy::Stopped => {}
        }
    }

    async fn open(&mut self) -> Option<Copy> {
        let spill = self.agent.ctx().service::<dyn Spill>().ok()?;
        let created = spill.open(&self.agent, self.label).await;
        let (path, file) =
            created.inspect_err(|error| tracing::warn!("a command's output is not saved: {error}")).ok()?;
        self.captured.lock().saved = Some((path, None));
        Some(Copy::Writing { file, written: 0 })
    }

    async fn write(&mut self, bytes: &[u8]) {
        let Copy::Writing { file, written } = &mut self.copy else { return };
        let room = usize::try_from(self.spill_bytes - *written).unwrap_or(usize::MAX);
        let part = &bytes[..room.min(bytes.len())];
        let stored = file.write_all(part).await.is_ok() && file.flush().await.is_ok();
        if stored {
            *written += part.len() as u64;
        }
        if !stored || part.len() < bytes.len() {
            if let Some((_, length)) = &mut self.captured.lock().saved {
                *length = Some(*written);
            }
            self.close().await;
        }
    }
}
