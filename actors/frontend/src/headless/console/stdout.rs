//! Standard output: the answer, or with `--json` the events.

use std::io::{self, IsTerminal};
use std::mem;
use std::sync::Arc;

use serde_json::{Value, json};
use troupe_client::Answer;
use troupe_client::transcript::{Call, ends_request, is_replacement};
use troupe_messages::content::Block;
use troupe_messages::llm::{Chunk, Usage};
use troupe_messages::log::Event;
use troupe_messages::records::{
    AssistantAttempt, AssistantChunk, AssistantMessage, StepEnd, StepStart, ToolCalled, ToolResult, TurnEnd, TurnStart,
};
use troupe_text::plain;

use crate::outbox::{Renderer, json_line};

pub(super) enum Message {
    Logged(Arc<[Event]>),
    Line(String),
    Answer(Answer),
}

#[derive(Default)]
pub(super) struct Stdout {
    json: bool,
    /// The text of the reply that is streaming.
    partial: String,
    /// What the open step has used.
    usage: Option<Usage>,
    answered: bool,
}

impl Renderer for Stdout {
    type Message = Message;

    fn render(&mut self, message: Message, out: &mut Vec<u8>) {
        match message {
            Message::Logged(_) if self.answered => {}
            Message::Logged(events) => events.iter().for_each(|event| self.event(event, out)),
            Message::Line(line) => out.extend((line + "\n").into_bytes()),
            Message::Answer(answer) => out.extend((self.answer(answer) + "\n").into_bytes()),
        }
    }
}

impl Stdout {
    pub(super) fn new(json: bool) -> Self {
        Self { json, ..Self::default() }
    }

    fn answer(&mut self, answer: Answer) -> String {
        self.answered = true;
        let text = if self.partial.is_empty() { answer.to_string() } else { mem::take(&mut self.partial) };
        match answer.value {
            Some(value) if self.json => json!({"type": "final", "text": text, "value": value}).to_string(),
            None if self.json => json!({"type": "final", "text": text}).to_string(),
            _ if io::stdout().is_terminal() => plain(&text).to_string(),
            _ => text,
        }
    }

    fn event(&mut self, event: &Event, out: &mut Vec<u8>) {
        if let Some(AssistantChunk { chunk: Chunk::TextDelta { text, .. }, .. }) = event.parse() {
            self.partial.push_str(&text);
        } else if ends_request(event) || event.is::<TurnEnd>() {
            self.partial.clear();
        }
        if self.json && !is_replacement(event) {
            self.json_lines(event).iter().flatten().for_each(|line| out.extend(json_line(line)));
        }
    }

    fn json_lines(&mut self, event: &Event) -> Option<Vec<Value>> {
        let line = if let Some(TurnStart { turn, .. }) = event.parse() {
            json!({"type": "status", "phase": "turn_start", "turn": turn})
        } else if let Some(StepStart(at)) = event.parse() {
            json!({"type": "status", "phase": "step_start", "turn": at.turn, "step": at.step})
        } else if let Some(StepEnd(at)) = event.parse() {
            let mut line = json!({"type": "status", "phase": "step_end", "turn": at.turn, "step": at.step});
            if let Some(usage) = self.usage.take() {
                line["usage"] = json!(usage);
            }
            line
        } else if let Some(TurnEnd { turn, reason, .. }) = event.parse() {
            json!({"type": "status", "phase": "turn_end", "turn": turn, "reason": reason})
        } else if let Some(call) = event.parse::<ToolCalled>().map(Call::from) {
            json!({"type": "tool_call", "callId": call.id, "tool": call.name, "input": call.arguments})
        } else if let Some(ToolResult { message, .. }) = event.parse() {
            let status = if message.is_error == Some(true) { "error" } else { "completed" };
            json!({"type": "tool_result", "callId": message.tool_call_id, "status": status, "result": message.text()})
        } else if let Some(AssistantAttempt { usage, .. }) = event.parse() {
            *self.usage.get_or_insert_default() += usage?;
            return None;
        } else {
            let AssistantMessage { message, usage, .. } = event.parse()?;
            if let Some(usage) = usage {
                *self.usage.get_or_insert_default() += usage;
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
}
