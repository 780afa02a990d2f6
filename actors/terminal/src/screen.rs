//! What the conversation wants shown. Nothing here blocks: the editor's thread does the drawing.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use reedline::RepaintSignal;
use tokio::sync::oneshot;

use crate::style::{Line, Tone};
use crate::tty::Redirection;

/// How many lines may wait for a slow terminal. Older ones are then dropped; the log has them.
const BACKLOG: usize = 20_000;

#[derive(Default)]
pub(crate) struct Screen {
    frame: Mutex<Frame>,
    pub(crate) warnings: Mutex<Warnings>,
    pub(crate) repaint: OnceLock<RepaintSignal>,
}

/// Where warnings go.
#[derive(Default)]
pub(crate) enum Warnings {
    /// To standard error, while no editor draws there.
    #[default]
    Usual,
    Shown,
    Redirected(Redirection),
}

#[derive(Default)]
pub(crate) struct Frame {
    /// Lines on their way to the scrollback.
    pub(crate) backlog: VecDeque<Line>,
    pub(crate) dropped: usize,
    /// The line that is still streaming.
    pub(crate) partial: Option<Line>,
    pub(crate) status: Line,
    /// The number of the subagent that typing goes to.
    pub(crate) addressee: Option<usize>,
    pub(crate) ask: Option<Ask>,
    /// The names and descriptions of the slash commands.
    pub(crate) commands: Vec<(String, String)>,
    pub(crate) closing: bool,
}

/// A prompt that takes the next line.
pub(crate) struct Ask {
    /// Who asks what. It stays above the prompt, since other output may push the details up.
    pub(crate) summary: Line,
    pub(crate) prompt: String,
    /// Only a line that is entered after the prompt was drawn answers it.
    pub(crate) drawn: bool,
    pub(crate) reply: oneshot::Sender<String>,
}

impl Screen {
    pub(crate) fn frame(&self) -> MutexGuard<'_, Frame> {
        self.frame.lock()
    }

    /// Changes what stands below the scrollback.
    pub(crate) fn change(&self, change: impl FnOnce(&mut Frame)) {
        change(&mut self.frame());
        self.repaint.get().inspect(|signal| signal.request_repaint());
    }

    pub(crate) fn print(&self, lines: impl IntoIterator<Item = Line>) {
        let mut frame = self.frame();
        frame.backlog.extend(lines);
        let excess = frame.backlog.len().saturating_sub(BACKLOG);
        frame.backlog.drain(..excess);
        frame.dropped += excess;
    }

    pub(crate) fn say(&self, tone: Tone, text: &str) {
        self.print(Line::each(tone, "", text));
    }

    /// Takes a warning, if writing it to standard error would tear the prompt.
    pub(crate) fn warn(&self, text: &str) -> bool {
        match &mut *self.warnings.lock() {
            Warnings::Usual => return false,
            Warnings::Redirected(to) => drop(writeln!(to.0, "{}", text.trim_end())),
            // A panic is reported before it releases its locks.
            Warnings::Shown if self.frame.try_lock_for(Duration::from_secs(1)).is_none() => return false,
            Warnings::Shown => self.say(Tone::Warning, text),
        }
        true
    }

    /// The next line that is entered under `prompt`, unless the editor closes. One caller at a time.
    pub(crate) async fn ask(&self, summary: Line, prompt: &str) -> Option<String> {
        struct Asking<'a>(&'a Screen);

        impl Drop for Asking<'_> {
            fn drop(&mut self) {
                let mut unanswered = None;
                self.0.change(|frame| unanswered = frame.ask.take());
                unanswered.inspect(|_| self.0.say(Tone::Faint, "  (withdrawn)"));
            }
        }

        let ((reply, answer), _asking) = (oneshot::channel(), Asking(self));
        self.change(|frame| frame.ask = Some(Ask { summary, prompt: prompt.to_owned(), drawn: false, reply }));
        answer.await.ok()
    }
}
