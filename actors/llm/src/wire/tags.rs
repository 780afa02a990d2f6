//! Parts reasoning from the answer, where a server leaves it in the text between tags such as `<think>`.
//!
//! Only the start of a reply's first block counts, so tags that an answer quotes stay text.

use std::collections::VecDeque;
use std::mem::take;

use bytes::Bytes;
use memchr::memmem;
use serde_json::{Value, json};
use troupe_messages::content::Block;
use troupe_messages::llm::{BlockType, Chunk, Failure};

const TAGS: [(&str, &str); 4] =
    [("<think>", "</think>"), ("<thinking>", "</thinking>"), ("<thought>", "</thought>"), ("[THINK]", "[/THINK]")];

type Item = Result<Chunk, Failure>;

/// A filter on a reply's chunks. The first block may become two, and the others then move up by one.
#[derive(Default)]
pub(super) struct Tags {
    state: State,
    /// The first block's text that has not been passed on, since it may be the start of a tag.
    held: String,
    /// What has been passed on of the reasoning or the answer, whichever is being written.
    written: String,
    /// Chunks of other blocks, which wait until it is known whether they move.
    waiting: Vec<Item>,
    ready: VecDeque<Item>,
    outcome: Outcome,
    /// What the reply answers. If that holds a closing tag, one in the reply is likely a quotation.
    pub(super) prompt: Box<[Bytes]>,
}

/// How far the first block has come.
#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    NotStarted,
    Opening,
    Reasoning {
        closing: &'static str,
    },
    Answer,
    /// It did not open with a tag.
    Plain,
    Over,
}

/// What has become of the first block.
#[derive(Clone, Copy, Default, PartialEq)]
enum Outcome {
    #[default]
    Unchanged,
    Reasoning,
    ReasoningAndAnswer,
}

impl Tags {
    /// The next chunk, taking as many from `source` as that needs.
    pub(super) fn pop(&mut self, mut source: impl FnMut() -> Option<Item>) -> Option<Item> {
        loop {
            if let Some(item) = self.ready.pop_front() {
                return Some(item);
            }
            match (self.state, source()?) {
                (State::Over, item) => return Some(self.moved(item)),
                (State::NotStarted, Ok(Chunk::BlockStart { block_type: BlockType::Text, .. })) => {
                    self.state = State::Opening;
                }
                (State::Plain, item @ Ok(Chunk::TextDelta { index: 0, .. })) => return Some(item),
                (_, Ok(Chunk::TextDelta { index: 0, text })) => self.read(&text),
                (_, Ok(Chunk::BlockEnd { index: 0, block: Block::Text { text } })) => self.end(text),
                (State::NotStarted | State::Plain, item) => {
                    self.state = State::Over;
                    return Some(item);
                }
                (_, Err(failure)) => {
                    self.waiting.retain(|item| matches!(item, Ok(Chunk::Usage { .. })));
                    self.waiting.push(Err(failure));
                    self.release();
                }
                (_, item) => self.waiting.push(item),
            }
        }
    }

    fn read(&mut self, piece: &str) {
        self.held.push_str(piece);
        if let State::Opening = self.state {
            let start = self.held.trim_start();
            if let Some((rest, closing)) =
                TAGS.iter().find_map(|(open, close)| start.strip_prefix(open).zip(Some(*close)))
            {
                self.held = rest.to_owned();
                self.state = State::Reasoning { closing };
                self.outcome = Outcome::Reasoning;
                self.emit(Chunk::BlockStart { index: 0, block_type: BlockType::Reasoning });
            } else if !TAGS.iter().any(|(opening, _)| opening.starts_with(start)) {
                self.leave_as_text();
            }
        }
        if let State::Reasoning { closing } = self.state {
            if let Some(end) = self.held.find(closing) {
                self.end_reasoning(end);
                self.held.drain(..closing.len());
            } else {
                let begun = (1..closing.len()).rev().find(|length| self.held.ends_with(&closing[..*length]));
                self.reason(self.held.len() - begun.unwrap_or(0));
            }
        }
        if let State::Answer = self.state {
            self.answer();
        }
    }

    fn leave_as_text(&mut self) {
        let text = take(&mut self.held);
        self.emit(Chunk::BlockStart { index: 0, block_type: BlockType::Text });
        if !text.is_empty() {
            self.emit(Chunk::TextDelta { index: 0, text });
        }
        self.state = State::Plain;
        if !self.waiting.is_empty() {
            self.release();
        }
    }

    /// Passes on this many of the held bytes as reasoning.
    fn reason(&mut self, length: usize) {
        if length > 0 {
            let text: String = self.held.drain(..length).collect();
            self.written.push_str(&text);
            self.emit(Chunk::ReasoningDelta { index: 0, text });
        }
    }

    fn end_reasoning(&mut self, length: usize) {
        self.reason(length);
        let block = Block::Reasoning { text: take(&mut self.written) };
        self.emit(Chunk::BlockEnd { index: 0, block });
        self.state = State::Answer;
    }

    fn answer(&mut self) {
        let mut text = take(&mut self.held);
        if self.written.is_empty() {
            text = text.trim_start().to_owned();
            if text.is_empty() {
                return;
            }
            self.start_answer();
        }
        self.written.push_str(&text);
        self.emit(Chunk::TextDelta { index: 1, text });
    }

    fn start_answer(&mut self) {
        self.outcome = Outcome::ReasoningAndAnswer;
        self.emit(Chunk::BlockStart { index: 1, block_type: BlockType::Text });
    }

    fn end(&mut self, whole: String) {
        match self.state {
            State::Reasoning { .. } => self.end_reasoning(self.held.len()),
            State::Answer => {}
            State::Opening => {
                self.leave_as_text();
                self.emit(Chunk::BlockEnd { index: 0, block: Block::text(whole) });
            }
            // Its deltas have gone out as text, but the message is made from the ends of blocks.
            _ => match split_at_lone_closing_tag(&whole, &self.prompt) {
                Some((reasoning, answer)) => {
                    self.outcome = Outcome::Reasoning;
                    self.emit(Chunk::BlockEnd { index: 0, block: Block::Reasoning { text: reasoning.to_owned() } });
                    if !answer.is_empty() {
                        self.start_answer();
                        answer.clone_into(&mut self.written);
                    }
                }
                None => self.emit(Chunk::BlockEnd { index: 0, block: Block::text(whole) }),
            },
        }
        if self.outcome == Outcome::ReasoningAndAnswer {
            let block = Block::text(take(&mut self.written));
            self.emit(Chunk::BlockEnd { index: 1, block });
        }
        self.release();
    }

    fn emit(&mut self, chunk: Chunk) {
        self.ready.push_back(Ok(chunk));
    }

    fn release(&mut self) {
        self.state = State::Over;
        for item in take(&mut self.waiting) {
            self.ready.push_back(self.moved(item));
        }
    }

    /// A later chunk, with room made for the answer's block.
    fn moved(&self, mut item: Item) -> Item {
        let added = self.outcome == Outcome::ReasoningAndAnswer;
        match &mut item {
            Ok(
                Chunk::BlockStart { index, .. }
                | Chunk::TextDelta { index, .. }
                | Chunk::ReasoningDelta { index, .. }
                | Chunk::ToolCallDelta { index, .. }
                | Chunk::BlockEnd { index, .. },
            ) => *index += u32::from(added),
            Ok(Chunk::Finish { replay_state: Some(state), .. }) if self.outcome != Outcome::Unchanged => {
                if let Some(Value::Array(notes)) = state.get_mut("blocks") {
                    notes.splice(..usize::from(!added), [json!({"type": BlockType::Reasoning})]);
                }
            }
            _ => {}
        }
        item
    }
}

/// Some chat templates put the opening tag in the prompt, so the reply has only the closing one. In doubt the tag
/// is taken as quoted, since it is better to show reasoning than to hide a part of the answer.
fn split_at_lone_closing_tag<'a>(text: &'a str, prompt: &[Bytes]) -> Option<(&'a str, &'a str)> {
    let (opening, closing) = TAGS[0];
    let (reasoning, answer) = text.split_once(closing)?;
    let follows_a_thought = reasoning.is_empty() || reasoning.ends_with(['\n', '.', '!', '?', '。']);
    let is_introduced = reasoning.ends_with("\n\n") || reasoning.trim_end().ends_with([':', '：']);
    let is_in_a_sentence = answer.starts_with([' ', ',', '.', ';', ':', ')', '"', '\'']);
    let in_code = reasoning.matches('`').count() % 2 == 1 || reasoning.matches("~~~").count() % 2 == 1;
    let is_the_subject = reasoning.contains(opening)
        || answer.contains(closing)
        || prompt.iter().any(|segment| memmem::find(segment, closing.as_bytes()).is_some());
    let is_quoted = is_introduced || is_in_a_sentence || in_code || is_the_subject;
    (follows_a_thought && !is_quoted).then(|| (reasoning, answer.trim_start()))
}
