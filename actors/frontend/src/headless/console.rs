//! What a run prints, and where.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::mem;

use parking_lot::Mutex;
use serde_json::{Value, json};
use troupe_messages::content::Block;
use troupe_messages::frontend::{fresh, retry, workflow_remark};
use troupe_messages::host::Host;
use troupe_messages::ids::SessionId;
use troupe_messages::llm::{Chunk, Usage};
use troupe_messages::log::{Event, Header};
use troupe_messages::records::{
    AssistantAttempt, AssistantChunk, AssistantMessage, StepEnd, StepStart, ToolCalled, ToolResult, TurnEnd, TurnStart,
};
use troupe_messages::session::Logged;
use troupe_text::plain;

use super::progress;
use crate::outbox::{BACKLOG_LIMIT, Outbox};

/// The two output streams of a run.
pub(super) struct Console {
    stdout: Outbox,
    stderr: Outbox,
    json: bool,
    /// Whether a person is watching stderr.
    watched: bool,
    /// Whether that terminal can move its cursor.
    can_draw: bool,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    root: Option<SessionId>,
    /// The text of the reply that is streaming.
    partial: String,
    /// What the open step has used.
    usage: Option<Usage>,
    /// While reasoning is being printed: whether its last line is complete.
    reasoning: Option<bool>,
    /// The live display that is on the screen, below the cursor.
    drawn: Vec<String>,
    /// Whether workflows' lines are printed even when nobody is watching.
    narrate: bool,
}

impl Console {
    pub(super) fn new(host: &Host, json: bool) -> io::Result<Self> {
        let (home, watched) = (&host.home, io::stderr().is_terminal());
        Ok(Self {
            stdout: Outbox::stdout(home, BACKLOG_LIMIT)?,
            stderr: Outbox::stderr(home)?,
            json,
            watched,
            can_draw: watched && host.var("TERM") != Some("dumb"),
            seen: Mutex::default(),
        })
    }

    /// From here on, reports the events of this session.
    pub(super) fn follow(&self, header: &Header) {
        self.seen.lock().root = Some(header.id.clone());
        if self.json {
            self.stdout
                .push_json(&json!({"type": "session", "sessionId": header.id, "cwd": header.cwd.to_string_lossy()}));
        }
        self.progress(format_args!("session {}", header.id));
    }

    pub(super) fn hear(&self, logged: &Logged) {
        let seen = &mut *self.seen.lock();
        if seen.root.as_ref() != Some(&logged.session) {
            return;
        }
        for event in logged.events.iter() {
            if let Some(AssistantChunk { chunk, .. }) = event.parse() {
                self.stream(seen, chunk);
                continue;
            }
            if event.is::<AssistantMessage>() || event.is::<AssistantAttempt>() {
                seen.partial.clear();
                self.end_reasoning(seen);
            }
            if self.json {
                json_lines(seen, event).iter().flatten().for_each(|line| self.stdout.push_json(line));
            }
            if let Some(line) = retry(event) {
                self.line(seen, "troupe:", &line);
            }
            let line = self.watched.then(|| progress::describe(event)).flatten();
            if let Some(line) = line.or_else(|| (self.watched || seen.narrate).then(|| workflow_remark(event))?) {
                self.line(seen, "·", &line);
            }
        }
    }

    fn stream(&self, seen: &mut Seen, chunk: Chunk) {
        match chunk {
            Chunk::TextDelta { text, .. } => seen.partial.push_str(&text),
            Chunk::ReasoningDelta { text, .. } if !self.json && !text.is_empty() => {
                if seen.reasoning.replace(text.ends_with('\n')).is_none() {
                    self.erase(seen);
                    self.stderr.push(b"troupe: reasoning:\n");
                }
                self.stderr.push(plain(&text).as_bytes());
            }
            _ => {}
        }
    }

    fn end_reasoning(&self, seen: &mut Seen) {
        if seen.reasoning.take() == Some(false) {
            self.stderr.push(b"\n");
        }
    }

    fn line(&self, seen: &mut Seen, mark: &str, text: &str) {
        self.end_reasoning(seen);
        self.erase(seen);
        self.stderr.push(format!("{mark} {}\n", plain(text)).as_bytes());
    }

    fn erase(&self, seen: &mut Seen) {
        if !mem::take(&mut seen.drawn).is_empty() {
            self.stderr.push(b"\r\x1b[J");
        }
    }

    pub(super) fn can_draw(&self) -> bool {
        self.can_draw
    }

    /// Shows `lines` below all other output, in the place of the last ones.
    pub(super) fn draw(&self, lines: &[String]) {
        let seen = &mut *self.seen.lock();
        if lines.is_empty() {
            self.erase(seen);
        } else if seen.reasoning.is_none() && seen.drawn != lines {
            // Wrapping is off meanwhile, so the height is known. The cursor goes back to the top,
            // so that a warning from elsewhere lands above the next frame.
            let (text, height) = (plain(&lines.join("\n")), lines.len());
            self.stderr.push(format!("\r\x1b[J\x1b[?7l{text}\x1b[?7h\n\x1b[{height}A").as_bytes());
            seen.drawn = lines.to_vec();
        }
    }

    /// From here on, prints a workflow's phases, logs and failures to a file or pipe too.
    pub(super) fn narrate_workflows(&self) {
        self.seen.lock().narrate = true;
    }

    /// A line for a person who is watching.
    pub(super) fn progress(&self, line: impl Display) {
        if self.watched {
            self.line(&mut self.seen.lock(), "·", &line.to_string());
        }
    }

    /// A line on stderr.
    pub(super) fn note(&self, line: impl Display) {
        self.line(&mut self.seen.lock(), "troupe:", &line.to_string());
    }

    /// Reports a failure outside any turn.
    pub(super) fn refuse(&self, message: &str) {
        if self.json {
            self.stdout.push_json(&json!({"type": "error", "message": message}));
        }
        self.note(message);
    }

    /// The text of a reply that was still streaming.
    pub(super) fn partial(&self) -> String {
        mem::take(&mut self.seen.lock().partial)
    }

    /// Prints the answer, and nothing of the session after it. `value` is the answer as data, if it is that.
    pub(super) async fn answer(&self, text: &str, value: Option<&Value>) {
        {
            let seen = &mut *self.seen.lock();
            seen.root = None;
            self.erase(seen);
            self.end_reasoning(seen);
        }
        // On a shared terminal, the progress must come first.
        if self.watched {
            let _ = self.stderr.flush().await;
        }
        match value {
            Some(value) if self.json => self.stdout.push_json(&json!({"type": "final", "text": text, "value": value})),
            None if self.json => self.stdout.push_json(&json!({"type": "final", "text": text})),
            _ if io::stdout().is_terminal() => self.print(&plain(text)),
            _ => self.print(text),
        }
        if self.watched {
            let _ = self.stdout.flush().await;
        }
    }

    /// A line on stdout, as it is.
    pub(super) fn print(&self, text: &str) {
        self.stdout.push(format!("{text}\n").as_bytes());
    }

    /// Waits until stdout can no longer be written, and says why.
    pub(super) async fn failed(&self) -> String {
        self.stdout.failed().await
    }

    /// Waits until all is written, and says whether stdout took it.
    pub(super) async fn flush(&self) -> bool {
        let written = self.stdout.flush().await.inspect_err(|reason| self.note(reason));
        let _ = self.stderr.flush().await;
        written.is_ok()
    }
}

/// The `--json` lines for one event.
fn json_lines(seen: &mut Seen, event: &Event) -> Option<Vec<Value>> {
    let line = if let Some(TurnStart { turn, .. }) = event.parse() {
        json!({"type": "status", "phase": "turn_start", "turn": turn})
    } else if let Some(StepStart(at)) = event.parse() {
        json!({"type": "status", "phase": "step_start", "turn": at.turn, "step": at.step})
    } else if let Some(StepEnd(at)) = event.parse() {
        let mut line = json!({"type": "status", "phase": "step_end", "turn": at.turn, "step": at.step});
        if let Some(usage) = seen.usage.take() {
            line["usage"] = json!(usage);
        }
        line
    } else if let Some(TurnEnd { turn, reason, .. }) = event.parse() {
        json!({"type": "status", "phase": "turn_end", "turn": turn, "reason": reason})
    } else if let Some(ToolCalled { call_id, name, arguments, .. }) = event.parse() {
        let input = serde_json::from_str(&arguments).unwrap_or(Value::String(arguments));
        json!({"type": "tool_call", "callId": call_id, "tool": name, "input": input})
    } else if let Some(ToolResult { message, .. }) = fresh(event) {
        let status = if message.is_error == Some(true) { "error" } else { "completed" };
        json!({"type": "tool_result", "callId": message.tool_call_id, "status": status, "result": message.text()})
    } else if let Some(AssistantAttempt { usage, .. }) = event.parse() {
        *seen.usage.get_or_insert_default() += usage?;
        return None;
    } else {
        let AssistantMessage { message, usage, .. } = fresh(event)?;
        if let Some(usage) = usage {
            *seen.usage.get_or_insert_default() += usage;
        }
        let blocks = message.content.iter().filter_map(|block| match block {
            Block::Text { text } => Some(json!({"type": "text", "text": text})),
            Block::Reasoning { text } => Some(json!({"type": "thinking", "text": text})),
            _ => None,
        });
        return Some(blocks.collect());
    };
    Some(vec![line])
}
