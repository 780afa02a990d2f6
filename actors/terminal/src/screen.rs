//! What passes between the conversation and the editor's thread. Nothing here blocks.
//!
//! Lines go to the scrollback through a queue. What stands below them is a [`Frame`], which the conversation
//! alone publishes. What a person does comes back as [`Typed`].

use std::io::Write;
use std::sync::Arc;

use tokio::sync::broadcast;
use troupe_messages::command::Listed;

use crate::style::{Line, Tone};
use crate::tty::Redirection;

/// How many lines may wait for a slow terminal. Older ones are then dropped; the log has them.
const BACKLOG: usize = 20_000;

/// Takes lines for the scrollback, from any thread.
#[derive(Clone)]
pub(crate) struct Scrollback(broadcast::Sender<Line>);

impl Scrollback {
    /// The queue, and the end from which the editor prints.
    pub(crate) fn new() -> (Self, broadcast::Receiver<Line>) {
        let (sender, receiver) = broadcast::channel(BACKLOG);
        (Self(sender), receiver)
    }

    pub(crate) fn print(&self, lines: impl IntoIterator<Item = Line>) {
        for line in lines {
            // Once the editor has gone, nobody reads.
            let _ = self.0.send(line);
        }
    }

    pub(crate) fn say(&self, tone: Tone, text: &str) {
        self.print(Line::each(tone, "", text));
    }

    /// Whether the editor has taken every line.
    pub(crate) fn is_printed(&self) -> bool {
        self.0.is_empty()
    }
}

/// What stands below the scrollback.
#[derive(Default, PartialEq)]
pub(crate) struct Frame {
    /// The line that is still streaming.
    pub(crate) partial: Option<Line>,
    pub(crate) status: Line,
    /// The number of the agent that typing goes to. The main agent's is 0.
    pub(crate) addressee: usize,
    pub(crate) ask: Option<Ask>,
    pub(crate) commands: Arc<[Listed]>,
}

/// A prompt that takes the next line.
#[derive(Clone, PartialEq)]
pub(crate) struct Ask {
    /// They count from 1. An answer cites it, so that it cannot reach a prompt that the person has not seen.
    pub(crate) id: u64,
    /// Who asks what. It stays above the prompt, since other output may push the details up.
    pub(crate) summary: Line,
    pub(crate) prompt: &'static str,
}

/// What a person does at the editor.
pub(crate) enum Typed {
    Line(String),
    Answer { ask: u64, line: String },
    Interrupt { had_draft: bool },
    Quit,
}

/// Where warnings go.
#[derive(Default)]
pub(crate) enum Warnings {
    /// To standard error, while no editor draws there.
    #[default]
    Usual,
    Shown(Scrollback),
    Redirected(Redirection),
}

impl Warnings {
    /// Takes a warning, if writing it to standard error would tear the prompt.
    pub(crate) fn take(&self, text: &str) -> bool {
        match self {
            Self::Usual => return false,
            Self::Shown(scrollback) => scrollback.say(Tone::Warning, text),
            Self::Redirected(Redirection(file)) => drop(writeln!(&*file, "{}", text.trim_end())),
        }
        true
    }
}
