//! One agent's transcript, as lines. A stored log and a live one look the same.

use troupe_client::transcript::{self, Call, Entry, Part, Topic, Transcript, edits};
use troupe_messages::content::Message;
use troupe_messages::ids::{CallId, Seq};
use troupe_messages::log::Event;
use troupe_messages::records::{AssistantChunk, Ending, ToolResult};
use troupe_messages::todo::{Todo, TodoStatus};
use troupe_text::glimpse;

use crate::style::{Line, Tone, diff, markdown, shortened};

const OUTPUT_LINES: usize = 6;
const OUTPUT_WIDTH: usize = 200;
const DIFF_LINES: usize = 120;
/// How much of a stored log is shown.
const REPLAYED_LINES: usize = 500;
/// Tools whose success says nothing that the call or another event does not.
const SILENT_TOOLS: [&str; 5] = ["read", "skill", "subagent", "subagent_fork", "todo_write"];
/// Begins the id of a message that the editor has echoed already.
pub(crate) const TYPED: &str = "typed-";

#[derive(Default)]
pub(crate) struct Renderer {
    transcript: Transcript,
    lines: Vec<Line>,
    /// The events before this one were read from the store, and may also come live.
    live_from: Seq,
    /// What has streamed since the last line break.
    partial: String,
    /// What the block that streams is part of.
    streaming: Option<Part>,
    /// Whether any of the present reply's text has been shown.
    shown_text: bool,
    in_fence: bool,
    /// The call that the last line names.
    latest_call: Option<CallId>,
    replaying: bool,
    /// The width that prose is wrapped to; more than 0.
    pub(crate) columns: usize,
}

impl Renderer {
    /// Starts from a stored log.
    pub(crate) fn replay(events: &[Event], columns: usize) -> Self {
        let mut renderer = Self { replaying: true, columns, ..Self::default() };
        let last_reply = events.iter().rposition(transcript::ends_request);
        for (index, event) in events.iter().enumerate() {
            if Some(index) > last_reply || !event.is::<AssistantChunk>() {
                renderer.apply(event);
            }
        }
        let earlier = renderer.lines.len().saturating_sub(REPLAYED_LINES);
        if earlier > 0 {
            let note = format!("… {earlier} earlier lines; `troupe sessions show` prints all");
            renderer.lines.splice(..earlier, [Line::new(Tone::Faint, note)]);
        }
        Self { replaying: false, live_from: events.last().map_or(0, |last| last.seq + 1), ..renderer }
    }

    /// The lines that are complete and were not taken before.
    pub(crate) fn take(&mut self) -> Vec<Line> {
        std::mem::take(&mut self.lines)
    }

    /// The end of the line that is streaming, in at most `room` characters.
    pub(crate) fn partial(&self, room: usize) -> Option<Line> {
        let start = self.partial.char_indices().rev().nth(room).map_or(0, |(start, _)| start);
        (!self.partial.is_empty()).then(|| self.styled(&self.partial[start..]))
    }

    /// What the agent is at, in a few words.
    pub(crate) fn activity(&self) -> &str {
        match (self.transcript.running_calls().map(|call| &call.name).min(), self.streaming) {
            (Some(tool), _) => tool,
            (None, Some(Part::Reasoning)) => "thinking",
            (None, Some(Part::Text)) => "writing",
            (None, None) => "working",
        }
    }

    pub(crate) fn apply(&mut self, event: &Event) {
        if event.seq >= self.live_from
            && let Some(entry) = self.transcript.apply(event)
        {
            self.render(entry);
        }
    }

    fn render(&mut self, entry: Entry) {
        match entry {
            Entry::Input(message) => self.input(&message),
            Entry::Delta { part, text, .. } => self.stream(part, &text),
            Entry::BlockEnded => self.end_block(),
            Entry::Reply(reply) => {
                if !self.shown_text {
                    self.stream(Part::Text, &reply.message.text());
                }
                self.end_block();
                self.shown_text = false;
            }
            Entry::Attempt(_) => {
                self.end_block();
                if std::mem::take(&mut self.shown_text) {
                    self.note(Tone::Faint, "that reply broke off, and does not count");
                }
            }
            Entry::Call(call) => {
                let headline = call.headline();
                let subject = headline.strip_prefix(&call.name).unwrap_or_default();
                self.lines.push(Line::new(Tone::Accent, "● ").and(Tone::Strong, &call.name).and(Tone::Plain, subject));
                self.latest_call = Some(call.id.clone());
            }
            Entry::Result { call, result } => self.result(call.as_deref(), &result),
            Entry::Todos(todos) => self.lines.extend(todos.iter().map(todo)),
            Entry::Note(note) if note.is_warning() => self.note(Tone::Warning, &note.text),
            Entry::Note(note) if note.topic != Topic::History => self.note(Tone::Faint, &note.text),
            Entry::TurnEnded(end) => {
                self.end_block();
                self.ending(&end.reason);
            }
            _ => {}
        }
    }

    fn note(&mut self, tone: Tone, text: &str) {
        self.lines.extend(Line::each(tone, "· ", text));
    }

    fn styled(&self, line: &str) -> Line {
        match self.streaming {
            Some(Part::Reasoning) => Line::new(Tone::Faint, line).wrapped(self.columns),
            _ if is_fence(line) => Line::new(Tone::Faint, line),
            _ if self.in_fence => Line::new(Tone::Accent, line),
            _ if line.starts_with("    ") || line.starts_with('|') => markdown(line),
            _ => markdown(line).wrapped(self.columns),
        }
    }

    fn stream(&mut self, part: Part, text: &str) {
        if text.is_empty() {
            return;
        }
        if self.streaming != Some(part) {
            self.end_block();
            self.lines.push(Line::default());
        }
        self.streaming = Some(part);
        self.shown_text |= part == Part::Text;
        for piece in text.split_inclusive('\n') {
            self.partial.push_str(piece);
            if piece.ends_with('\n') {
                self.end_line();
            }
        }
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.partial);
        self.lines.push(self.styled(line.trim_end_matches(['\r', '\n'])));
        self.in_fence ^= is_fence(&line);
    }

    fn end_block(&mut self) {
        if !self.partial.is_empty() {
            self.end_line();
        }
        self.streaming = None;
        self.in_fence = false;
    }

    fn input(&mut self, message: &Message) {
        match message.source.kind.as_str() {
            "user" if self.replaying || !message.id.as_str().starts_with(TYPED) => {
                let text = message.text().trim_end().replace('\n', "\n  ");
                self.lines.extend([Line::default(), Line::new(Tone::Accent, "› ").and(Tone::Plain, text)]);
            }
            "agent-message" | "subagent-settled" | "tool-jobs" | "goal" => {
                let sender = message.source.detail("senderSessionId").map(|id| format!(" {id}"));
                let text = sender.map_or_else(|| message.text(), |sender| message.text().replacen(&sender, "", 1));
                self.lines.push(Line::new(Tone::Faint, format!("· {}", glimpse(&text))).wrapped(self.columns));
            }
            _ => {}
        }
    }

    fn result(&mut self, call: Option<&Call>, result: &ToolResult) {
        let failed = result.message.is_error == Some(true);
        if !failed && call.is_some_and(|call| SILENT_TOOLS.contains(&call.name.as_str())) {
            return;
        }
        // Calls that overlap are named first and answered later.
        let latest = self.latest_call.take();
        if let Some(call) = call.filter(|call| latest.as_ref() != Some(&call.id)) {
            self.lines.push(Line::new(Tone::Faint, format!("  {}:", call.headline())));
        }
        let edits = edits(result);
        if edits.is_empty() {
            let text = result.message.text();
            let tone = if failed { Tone::Bad } else { Tone::Faint };
            let mut lines: Vec<_> = text.lines().map(|line| Line::new(tone, format!("  {}", clipped(line)))).collect();
            // An exit code and the like come last.
            let last = (lines.len() > OUTPUT_LINES).then(|| lines.pop()).flatten();
            self.lines.extend(shortened(lines, OUTPUT_LINES - 2).into_iter().chain(last));
        } else {
            let hunks: Vec<_> =
                edits.iter().map(|edit| diff(edit.old_text.as_deref().unwrap_or_default(), &edit.new_text)).collect();
            self.lines.extend(shortened(hunks.join(&Line::new(Tone::Faint, "  ⋮")), DIFF_LINES));
        }
    }

    fn ending(&mut self, ending: &Ending) {
        match ending {
            Ending::Completed => {}
            Ending::Aborted { .. } => self.note(Tone::Warning, "cancelled"),
            Ending::MaxTokens => self.note(Tone::Warning, "the reply was cut off at the output limit"),
            other => self.note(Tone::Bad, &format!("the turn ended: {other}")),
        }
    }
}

fn is_fence(line: &str) -> bool {
    line.trim_start().starts_with("```")
}

fn clipped(line: &str) -> String {
    line.char_indices().nth(OUTPUT_WIDTH).map_or_else(|| line.to_owned(), |(end, _)| format!("{}…", &line[..end]))
}

fn todo(todo: &Todo) -> Line {
    let (tone, mark) = match todo.status {
        TodoStatus::Completed => (Tone::Faint, 'x'),
        TodoStatus::InProgress => (Tone::Accent, '>'),
        _ => (Tone::Plain, ' '),
    };
    Line::new(tone, format!("  [{mark}] {}", glimpse(&todo.content)))
}
