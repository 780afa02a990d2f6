//! One agent's log, as lines. A stored log and a live one look the same.

use std::collections::HashMap;

use troupe_messages::content::Message;
use troupe_messages::frontend::{Todo, edits, fresh, headline, remark, retry, todos, workflow_remark};
use troupe_messages::ids::{CallId, Seq};
use troupe_messages::llm::Chunk;
use troupe_messages::log::Event;
use troupe_messages::records::{
    AssistantAttempt, AssistantChunk, AssistantMessage, Ending, ToolCalled, ToolResult, TurnEnd, UserMessage,
};
use troupe_text::glimpse;

use crate::style::{Line, Tone, diff, markdown, shortened};

const OUTPUT_LINES: usize = 6;
const OUTPUT_WIDTH: usize = 200;
const DIFF_LINES: usize = 120;
/// How much of a stored log is shown.
const REPLAYED_LINES: usize = 500;
/// Tools whose success says nothing that the call or another event does not.
const TACIT: [&str; 5] = ["read", "skill", "subagent", "subagent_fork", "todo_write"];
/// Begins the id of a message that the editor has echoed already.
pub(crate) const TYPED: &str = "typed-";

#[derive(Default)]
pub(crate) struct Transcript {
    lines: Vec<Line>,
    next_seq: Seq,
    /// What has streamed since the last line break.
    partial: String,
    /// Whether the block that streams is reasoning.
    streaming: Option<bool>,
    /// Whether the reply's text came in chunks. In dsh's logs it does not.
    streamed: bool,
    in_fence: bool,
    /// The tool and headline of each call that has no result yet.
    calls: HashMap<CallId, (String, String)>,
    /// The call that the last line names.
    latest_call: Option<CallId>,
    replaying: bool,
    /// The width that prose is wrapped to; more than 0.
    pub(crate) columns: usize,
}

impl Transcript {
    /// Starts from a stored log.
    pub(crate) fn replay(events: &[Event], columns: usize) -> Self {
        let mut transcript = Self { replaying: true, columns, ..Self::default() };
        let settled = events.iter().rposition(|event| event.is::<AssistantMessage>() || event.is::<AssistantAttempt>());
        for (index, event) in events.iter().enumerate() {
            if Some(index) > settled || !event.is::<AssistantChunk>() {
                transcript.hear(event);
            }
        }
        let earlier = transcript.lines.len().saturating_sub(REPLAYED_LINES);
        if earlier > 0 {
            let note = format!("… {earlier} earlier lines; `troupe sessions show` prints all");
            transcript.lines.splice(..earlier, [Line::new(Tone::Faint, note)]);
        }
        Self { replaying: false, ..transcript }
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
        match (self.calls.values().map(|(tool, _)| tool).min(), self.streaming) {
            (Some(tool), _) => tool,
            (None, Some(true)) => "thinking",
            (None, Some(false)) => "writing",
            (None, None) => "working",
        }
    }

    pub(crate) fn hear(&mut self, event: &Event) {
        if event.seq < self.next_seq {
            return;
        }
        self.next_seq = event.seq + 1;
        if let Some(AssistantChunk { chunk, .. }) = event.parse() {
            match chunk {
                Chunk::TextDelta { text, .. } => self.stream(false, &text),
                Chunk::ReasoningDelta { text, .. } => self.stream(true, &text),
                Chunk::BlockEnd { .. } => self.end_block(),
                _ => {}
            }
        } else if let Some(AssistantMessage { message, .. }) = fresh(event) {
            if !self.streamed {
                self.stream(false, &message.text());
            }
            self.end_block();
            self.streamed = false;
        } else if event.is::<AssistantAttempt>() {
            self.end_block();
            if std::mem::take(&mut self.streamed) {
                self.note(Tone::Faint, "that reply broke off, and does not count");
            }
        } else if let Some(UserMessage(message)) = fresh(event) {
            self.input(&message);
        } else if let Some(ToolCalled { call_id, name, arguments, .. }) = event.parse() {
            let headline = headline(&name, &serde_json::from_str(&arguments).unwrap_or_default());
            let subject = headline.strip_prefix(&name).unwrap_or_default();
            self.lines.push(Line::new(Tone::Accent, "● ").and(Tone::Strong, &name).and(Tone::Plain, subject));
            self.latest_call = Some(call_id.clone());
            self.calls.insert(call_id, (name, headline));
        } else if let Some(result) = fresh(event) {
            self.result(&result);
        } else if let Some(TurnEnd { reason, .. }) = event.parse() {
            self.end_block();
            self.ending(&reason);
        } else if let Some(todos) = todos(event) {
            self.lines.extend(todos.iter().map(todo));
        } else if let Some(line) = retry(event) {
            self.note(Tone::Warning, &line);
        } else if let Some(line) = remark(event).or_else(|| workflow_remark(event)) {
            self.note(Tone::Faint, &line);
        }
    }

    fn note(&mut self, tone: Tone, text: &str) {
        self.lines.extend(Line::each(tone, "· ", text));
    }

    fn styled(&self, line: &str) -> Line {
        match self.streaming {
            Some(true) => Line::new(Tone::Faint, line).wrapped(self.columns),
            _ if is_fence(line) => Line::new(Tone::Faint, line),
            _ if self.in_fence => Line::new(Tone::Accent, line),
            _ if line.starts_with("    ") || line.starts_with('|') => markdown(line),
            _ => markdown(line).wrapped(self.columns),
        }
    }

    fn stream(&mut self, reasoning: bool, text: &str) {
        if text.is_empty() {
            return;
        }
        if self.streaming != Some(reasoning) {
            self.end_block();
            self.lines.push(Line::default());
        }
        (self.streaming, self.streamed) = (Some(reasoning), self.streamed || !reasoning);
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
        (self.streaming, self.in_fence) = (None, false);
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

    fn result(&mut self, result: &ToolResult) {
        let (message, edits) = (&result.message, edits(result));
        let (tool, headline) = message.tool_call_id.as_ref().and_then(|id| self.calls.remove(id)).unwrap_or_default();
        let failed = message.is_error == Some(true);
        if !failed && TACIT.contains(&tool.as_str()) {
            return;
        }
        // Calls that overlap are named first and answered later.
        if self.latest_call.take() != message.tool_call_id {
            self.lines.push(Line::new(Tone::Faint, format!("  {headline}:")));
        }
        if edits.is_empty() {
            let (text, tone) = (message.text(), if failed { Tone::Bad } else { Tone::Faint });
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
    let (tone, mark) = match todo.status.as_str() {
        "completed" => (Tone::Faint, 'x'),
        "in_progress" => (Tone::Accent, '>'),
        _ => (Tone::Plain, ' '),
    };
    Line::new(tone, format!("  [{mark}] {}", glimpse(&todo.content)))
}
