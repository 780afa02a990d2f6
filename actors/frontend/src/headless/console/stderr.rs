//! Standard error: reasoning, progress, and the live display.

use std::sync::Arc;

use troupe_client::transcript::{Call, Note, Topic, ends_request, is_replacement};
use troupe_messages::llm::Chunk;
use troupe_messages::log::Event;
use troupe_messages::records::{AssistantChunk, AssistantMessage, ToolCalled, ToolResult};
use troupe_text::{glimpse, plain};

use crate::outbox::Renderer;

const NOTE: &str = "troupe:";
const PROGRESS: &str = "·";

pub(super) enum Message {
    Logged(Arc<[Event]>),
    Note(String),
    Progress(String),
    Draw(Vec<String>),
    NarrateWorkflows,
    /// The answer comes next.
    Finish,
}

#[derive(Default)]
pub(super) struct Stderr {
    watched: bool,
    shows_reasoning: bool,
    shows_workflows: bool,
    /// While reasoning is being printed: whether its last line is complete.
    reasoning: Option<bool>,
    /// The live display that is on the screen, below the cursor.
    drawn: Vec<String>,
    finished: bool,
}

impl Renderer for Stderr {
    type Message = Message;

    fn render(&mut self, message: Message, out: &mut Vec<u8>) {
        match message {
            Message::Logged(_) if self.finished => {}
            Message::Logged(events) => events.iter().for_each(|event| self.event(event, out)),
            Message::Note(text) => self.line(NOTE, &text, out),
            Message::Progress(text) => self.line(PROGRESS, &text, out),
            Message::Draw(lines) => self.draw(lines, out),
            Message::NarrateWorkflows => self.shows_workflows = true,
            Message::Finish => {
                self.finished = true;
                self.erase(out);
                self.end_reasoning(out);
            }
        }
    }
}

impl Stderr {
    pub(super) fn new(watched: bool, shows_reasoning: bool) -> Self {
        Self { watched, shows_reasoning, shows_workflows: watched, ..Self::default() }
    }

    fn event(&mut self, event: &Event, out: &mut Vec<u8>) {
        if ends_request(event) {
            self.end_reasoning(out);
        }
        if self.shows_reasoning
            && let Some(AssistantChunk { chunk: Chunk::ReasoningDelta { text, .. }, .. }) = event.parse()
        {
            self.reason(&text, out);
        } else if let Some(Note { topic, text }) = Note::of(event) {
            match topic {
                Topic::Retry => self.line(NOTE, &text, out),
                Topic::Workflow if self.shows_workflows => self.line(PROGRESS, &text, out),
                Topic::Fault | Topic::Compacting if self.watched => self.line(PROGRESS, &text, out),
                _ => {}
            }
        } else if self.watched
            && !is_replacement(event)
            && let Some(text) = progress(event)
        {
            self.line(PROGRESS, &text, out);
        }
    }

    fn reason(&mut self, text: &str, out: &mut Vec<u8>) {
        if !text.is_empty() && self.reasoning.replace(text.ends_with('\n')).is_none() {
            self.erase(out);
            out.extend(b"troupe: reasoning:\n");
        }
        out.extend(plain(text).as_bytes());
    }

    fn end_reasoning(&mut self, out: &mut Vec<u8>) {
        if self.reasoning.take() == Some(false) {
            out.push(b'\n');
        }
    }

    fn line(&mut self, mark: &str, text: &str, out: &mut Vec<u8>) {
        self.end_reasoning(out);
        self.erase(out);
        out.extend(format!("{mark} {}\n", plain(text)).as_bytes());
    }

    fn erase(&mut self, out: &mut Vec<u8>) {
        if !self.drawn.is_empty() {
            self.drawn.clear();
            out.extend(b"\r\x1b[J");
        }
    }

    fn draw(&mut self, lines: Vec<String>, out: &mut Vec<u8>) {
        if lines.is_empty() {
            self.erase(out);
        } else if self.reasoning.is_none() && self.drawn != lines {
            // Wrapping is off meanwhile, so the height is known. The cursor goes back to the top,
            // so that a warning from elsewhere lands above the next frame.
            let text = lines.join("\n");
            out.extend(format!("\r\x1b[J\x1b[?7l{}\x1b[?7h\n\x1b[{}A", plain(&text), lines.len()).as_bytes());
            self.drawn = lines;
        }
    }
}

/// A line about a call, its failure, or what the model says beside its calls.
fn progress(event: &Event) -> Option<String> {
    if let Some(call) = event.parse::<ToolCalled>().map(Call::from) {
        return Some(call.headline());
    }
    if let Some(ToolResult { message, .. }) = event.parse() {
        return (message.is_error == Some(true)).then(|| format!("  {}", glimpse(&message.text())));
    }
    // A reply without calls is the answer, which goes to stdout.
    let AssistantMessage { message, .. } = event.parse()?;
    message.calls().next().map(|_| glimpse(&message.text())).filter(|text| !text.is_empty())
}
