//! The parts that the line editor calls back, all on its own thread. They read the newest [`Frame`].

use std::borrow::Cow;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use reedline::{
    Color, Completer, CompletionResult, EditCommand, EditMode, Emacs, ExternalOutput, Prompt, PromptEditMode,
    PromptHistorySearch, ReedlineEvent, ReedlineRawEvent, RepaintSignal, Span, Suggestion,
};
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{broadcast, watch};
use troupe_text::plain;

use crate::screen::{Ask, Frame, Scrollback, Typed};
use crate::style::{Line, Tone};

/// What Enter asks of the loop around the editor while an ask is on the screen.
pub(super) const ANSWER: &str = "answer";
const NO_ASK: u64 = 0;

/// The prompt, and the completer of commands.
#[derive(Clone)]
pub(super) struct View {
    pub(super) frame: watch::Receiver<Frame>,
    pub(super) scrollback: Scrollback,
    pub(super) colour: bool,
    /// Set when the editor is to take its prompt away, and end.
    pub(super) closing: Arc<AtomicBool>,
    /// The id of the ask whose prompt is on the screen. Only a line that is entered there answers it.
    drawn: Arc<AtomicU64>,
    /// The latest ask that has its answer, which the frame may not know yet.
    answered: u64,
    /// Whether this is the prompt as it stays in the scrollback, above a line that was entered.
    transient: bool,
}

impl View {
    pub(super) fn new(frame: watch::Receiver<Frame>, scrollback: Scrollback, colour: bool) -> Self {
        let drawn = Arc::new(AtomicU64::new(NO_ASK));
        Self { frame, scrollback, colour, closing: Arc::default(), drawn, answered: NO_ASK, transient: false }
    }

    pub(super) fn transient(&self) -> Self {
        Self { transient: true, ..self.clone() }
    }

    /// Gives `line` to the ask that was on the screen, unless it is a command. A bare Enter decides nothing.
    pub(super) fn answer(&mut self, line: String) -> Option<Typed> {
        let word = line.split_whitespace().next()?;
        let commands = self.frame.borrow().commands.clone();
        if commands.iter().any(|command| word.strip_prefix('/') == Some(&command.name)) {
            self.scrollback.print([Line::new(Tone::Accent, "› ").and(Tone::Plain, &line)]);
            return Some(Typed::Line(line));
        }
        let ask = self.drawn.swap(NO_ASK, Ordering::Relaxed);
        self.answered = self.answered.max(ask);
        Some(Typed::Answer { ask, line })
    }

    fn ask(&self) -> Option<Ask> {
        self.frame.borrow().ask.clone().filter(|ask| ask.id > self.answered)
    }

    fn is_closing(&self) -> bool {
        self.closing.load(Ordering::Relaxed)
    }

    fn usual_indicator(&self) -> Line {
        match self.frame.borrow().addressee {
            0 => Line::new(Tone::Accent, "› "),
            number => Line::new(Tone::Accent, format!("#{number} › ")),
        }
    }
}

impl Prompt for View {
    fn render_prompt_left(&self) -> Cow<'_, str> {
        if self.transient {
            return "\n".into();
        }
        if self.is_closing() {
            return "".into();
        }
        let ask = self.ask();
        let frame = self.frame.borrow();
        let partial = frame.partial.as_ref().map(|partial| partial.paint(self.colour) + "\n");
        let status = ask.as_ref().map_or(&frame.status, |ask| &ask.summary);
        format!("{}\n{}\n", partial.unwrap_or_default(), status.paint(self.colour)).into()
    }

    fn render_prompt_indicator(&self, _: PromptEditMode) -> Cow<'_, str> {
        if self.transient {
            return self.usual_indicator().paint(self.colour).into();
        }
        if self.is_closing() {
            return "".into();
        }
        // What is asked must be on the screen before it can be answered.
        let drawn = self.drawn.load(Ordering::Relaxed);
        let ask = self.ask().filter(|ask| ask.id == drawn || self.scrollback.is_printed());
        self.drawn.store(ask.as_ref().map_or(NO_ASK, |ask| ask.id), Ordering::Relaxed);
        let indicator = ask.map_or_else(|| self.usual_indicator(), |ask| Line::new(Tone::Warning, ask.prompt));
        indicator.paint(self.colour).into()
    }

    fn render_prompt_right(&self) -> Cow<'_, str> {
        "".into()
    }

    fn render_prompt_multiline_indicator(&self) -> Cow<'_, str> {
        "  ".into()
    }

    fn render_prompt_history_search_indicator(&self, search: PromptHistorySearch) -> Cow<'_, str> {
        format!("search `{}`: ", search.term).into()
    }

    fn get_prompt_color(&self) -> Color {
        Color::Default
    }
}

impl Completer for View {
    fn complete(&mut self, line: &str, position: usize) -> CompletionResult {
        let commands = self.frame.borrow().commands.clone();
        let typed = line.get(..position).and_then(|typed| typed.strip_prefix('/'));
        let fitting = commands.iter().filter(|command| typed.is_some_and(|typed| command.name.starts_with(typed)));
        let suggestions = fitting.map(|command| Suggestion {
            value: plain(&format!("/{}", command.name)),
            description: Some(plain(&command.description)),
            span: Span::new(0, position),
            append_whitespace: true,
            ..Suggestion::default()
        });
        CompletionResult::fresh(suggestions.collect::<Vec<_>>())
    }
}

/// Emacs's keys, with answers and pastes told apart.
pub(super) struct Keys {
    pub(super) emacs: Emacs,
    pub(super) view: View,
}

impl EditMode for Keys {
    fn parse_event(&mut self, event: ReedlineRawEvent) -> ReedlineEvent {
        match self.emacs.parse_event(event) {
            // An answer takes another way than a line, so that it stays out of the history.
            ReedlineEvent::Enter if self.view.drawn.load(Ordering::Relaxed) != NO_ASK => {
                ReedlineEvent::ExecuteHostCommand(ANSWER.to_owned())
            }
            ReedlineEvent::Edit(mut edits) => {
                for edit in &mut edits {
                    if let EditCommand::InsertString(pasted) = edit {
                        *pasted = plain(pasted);
                    }
                }
                ReedlineEvent::Edit(edits)
            }
            other => other,
        }
    }

    fn edit_mode(&self) -> PromptEditMode {
        self.emacs.edit_mode()
    }
}

/// Polled between keys: it hands over the lines for the scrollback, and has a new frame drawn.
pub(super) struct Printer {
    pub(super) view: View,
    pub(super) lines: broadcast::Receiver<Line>,
    pub(super) repaint: RepaintSignal,
    /// Makes the editor return.
    pub(super) stop: Arc<AtomicBool>,
}

impl ExternalOutput for Printer {
    fn drain(&mut self) -> io::Result<Vec<String>> {
        if self.view.frame.has_changed().unwrap_or(false) {
            self.view.frame.mark_unchanged();
            self.repaint.request_repaint();
        }
        // Read first, so that all that was printed before the close is among the lines.
        let closing = self.view.closing.load(Ordering::Acquire);
        let waiting = std::iter::from_fn(|| match self.lines.try_recv() {
            Ok(line) => Some(line),
            Err(TryRecvError::Lagged(lost)) => {
                Some(Line::new(Tone::Faint, format!("… {lost} lines came too fast to show")))
            }
            Err(_) => None,
        });
        let mut lines: Vec<_> = waiting.map(|line| line.paint(self.view.colour)).collect();
        if closing {
            // The last line also makes the editor draw the prompt once more, now empty.
            lines.push(String::new());
            self.stop.store(true, Ordering::Relaxed);
        }
        Ok(lines)
    }
}
