//! Builds a reply's chunks from what a wire's reader finds, by the same rules for every wire.

use std::collections::VecDeque;

use serde_json::{Map, Value, json};
use troupe_messages::content::{Block, ToolCall};
use troupe_messages::ids::CallId;
use troupe_messages::llm::{BlockType, Chunk, Failure, Finish, FinishKind, Usage, code};

const LARGEST_REPLY: usize = 32 << 20;
const MOST_BLOCKS: usize = 10_000;
/// A block is searched for a loop once in this many deltas.
const LOOP_CHECK_EVERY: usize = 256;
const LONGEST_PHRASE: usize = 1024;
/// How much of one repeated phrase counts as a loop. Arguments may hold a file of test data.
const LOOP_IN_TEXT: usize = 8 << 10;
const LOOP_IN_ARGUMENTS: usize = 64 << 10;

/// A block as it grows.
pub(super) struct Draft {
    pub(super) kind: BlockType,
    /// The index that the provider last gave it.
    pub(super) index: Option<i64>,
    pub(super) content: String,
    /// A call's arguments, if no delta brings any.
    pub(super) first_arguments: Option<String>,
    pub(super) id: CallId,
    pub(super) name: String,
    /// What is needed to send the block back, such as its signature.
    pub(super) notes: Map<String, Value>,
    deltas: usize,
    pub(super) complete: bool,
}

/// Why the provider stopped, in no wire's words.
#[derive(Clone, Copy, Default)]
pub(super) enum Stop {
    #[default]
    Done,
    OutOfTokens,
    Filtered,
}

#[derive(Default)]
pub(super) struct Reply {
    pub(super) blocks: Vec<Draft>,
    pub(super) usage: Option<Usage>,
    /// The text or reasoning block that [`Reply::write`] adds to.
    open_text: Option<usize>,
    /// How many blocks have had their end sent. Ends go out in order.
    closed: usize,
    size: usize,
    notes: Map<String, Value>,
    ready: VecDeque<Result<Chunk, Failure>>,
    ended: bool,
}

impl Reply {
    pub(super) fn new(wire: &str) -> Self {
        let notes = Map::from_iter([("kind".into(), wire.into()), ("version".into(), 1.into())]);
        Self { blocks: Vec::with_capacity(1), notes, ..Self::default() }
    }

    /// Keeps something that is needed to send the whole reply back.
    pub(super) fn note(&mut self, key: &str, value: impl Into<Value>) {
        self.notes.insert(key.to_owned(), value.into());
    }

    /// Starts a block that the provider has given `index`, and gives its position.
    pub(super) fn start(&mut self, kind: BlockType, index: Option<i64>) -> Result<usize, Failure> {
        if let Some(text) = self.open_text.take() {
            self.complete(text);
        }
        let position = self.blocks.len();
        if position == MOST_BLOCKS {
            return Err(Failure::new(crate::code::MALFORMED_RESPONSE, "the reply has over 10,000 blocks"));
        }
        self.blocks.push(Draft {
            kind,
            index,
            content: String::new(),
            first_arguments: None,
            id: "".into(),
            name: String::new(),
            notes: Map::new(),
            deltas: 0,
            complete: false,
        });
        self.ready.push_back(Ok(Chunk::BlockStart { index: position as u32, block_type: kind }));
        Ok(position)
    }

    /// Gives a call its id and name. A blank one overwrites nothing.
    pub(super) fn identify(&mut self, index: usize, id: &str, name: &str) {
        let call = &mut self.blocks[index];
        if call.id.as_str().is_empty() && !id.is_empty() {
            call.id = id.into();
        }
        if call.name.is_empty() {
            name.clone_into(&mut call.name);
        }
    }

    /// Counts `bytes` that are kept towards the limit on a reply's size.
    pub(super) fn grow(&mut self, bytes: usize) -> Result<(), Failure> {
        self.size += bytes;
        if self.size > LARGEST_REPLY {
            return Err(Failure::new(crate::code::MALFORMED_RESPONSE, "the reply is over 32 MiB"));
        }
        Ok(())
    }

    /// Adds to a block's text or arguments.
    pub(super) fn extend(&mut self, index: usize, text: &str) -> Result<(), Failure> {
        if text.is_empty() {
            return Ok(());
        }
        self.grow(text.len())?;
        let block = &mut self.blocks[index];
        if block.complete {
            return Err(Failure::new(crate::code::MALFORMED_RESPONSE, "the provider added to a block after its end"));
        }
        block.content.push_str(text);
        block.deltas += 1;
        if block.deltas.is_multiple_of(LOOP_CHECK_EVERY) && block.is_looping() {
            return Err(Failure::new(crate::code::REPETITION, "the model kept repeating one phrase"));
        }
        let index = index as u32;
        let text = text.to_owned();
        self.ready.push_back(Ok(match block.kind {
            BlockType::Reasoning => Chunk::ReasoningDelta { index, text },
            BlockType::ToolCall => {
                let name = (block.deltas == 1).then(|| block.name.clone());
                Chunk::ToolCallDelta { index, id: block.id.clone(), name, arguments_delta: text }
            }
            _ => Chunk::TextDelta { index, text },
        }));
        Ok(())
    }

    /// Adds text or reasoning, for a wire that does not say where blocks end. Gives the block, if there was any.
    pub(super) fn write(&mut self, kind: BlockType, text: &str) -> Result<Option<usize>, Failure> {
        if text.is_empty() {
            return Ok(None);
        }
        let open = self.open_text.filter(|block| self.blocks[*block].kind == kind);
        let block = open.map_or_else(|| self.start(kind, None), Ok)?;
        self.open_text = Some(block);
        self.extend(block, text).map(|()| self.open_text)
    }

    /// Nothing more will be added to this block.
    pub(super) fn complete(&mut self, index: usize) {
        self.blocks[index].complete = true;
        while let Some(draft) = self.blocks.get_mut(self.closed).filter(|draft| draft.complete) {
            let text = std::mem::take(&mut draft.content);
            let block = match draft.kind {
                BlockType::Reasoning => Block::Reasoning { text },
                BlockType::ToolCall => {
                    let given = Some(text).filter(|text| !text.trim().is_empty()).or(draft.first_arguments.take());
                    let arguments = given.unwrap_or_else(|| "{}".to_owned());
                    Block::ToolCall(ToolCall::new(draft.id.clone(), draft.name.as_str(), arguments))
                }
                _ => Block::Text { text },
            };
            self.ready.push_back(Ok(Chunk::BlockEnd { index: self.closed as u32, block }));
            self.closed += 1;
        }
    }

    /// Ends the reply. Calls count as calls whatever reason the provider gave.
    pub(super) fn finish(&mut self, stop: Stop) -> Result<(), Failure> {
        let kind = match stop {
            _ if self.ended => return Ok(()),
            Stop::Filtered => return Err(Failure::new(crate::code::CONTENT_FILTER, "the provider withheld the reply")),
            Stop::OutOfTokens => FinishKind::MaxTokens,
            _ if self.blocks.is_empty() => return Err(Failure::new(code::EMPTY_RESPONSE, "the model sent no content")),
            _ if self.blocks.iter().any(|block| block.kind == BlockType::ToolCall) => FinishKind::ToolCalls,
            Stop::Done => FinishKind::Stop,
        };
        for index in self.closed..self.blocks.len() {
            self.complete(index);
        }
        let replay_state = self.replay_state();
        self.end(Ok(Chunk::Finish { reason: Finish::new(kind), replay_state }));
        Ok(())
    }

    /// Most replies need none, and it would be stored twice with each.
    fn replay_state(&mut self) -> Option<Value> {
        let needed = [REASONING_DETAILS, GENERATION].iter().any(|note| self.notes.contains_key(*note));
        if !needed && self.blocks.iter().all(|block| block.notes.is_empty()) {
            return None;
        }
        let blocks = self.blocks.iter_mut().map(|block| {
            let kind = ("type".to_owned(), json!(block.kind));
            Value::Object([kind].into_iter().chain(std::mem::take(&mut block.notes)).collect())
        });
        Some(json!({"response": self.notes, "blocks": Vec::from_iter(blocks)}))
    }

    /// Ends the reply with `failure`, unless it has ended.
    pub(super) fn fail(&mut self, failure: Failure) {
        if !self.ended {
            self.end(Err(failure));
        }
    }

    /// A failed attempt is paid for too, so its usage goes out as well.
    fn end(&mut self, last: Result<Chunk, Failure>) {
        self.ready.extend(self.usage.map(|usage| Ok(Chunk::Usage { usage })));
        self.ready.push_back(last);
        self.ended = true;
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ended
    }

    pub(super) fn pop(&mut self) -> Option<Result<Chunk, Failure>> {
        let next = self.ready.pop_front();
        if next.is_none() {
            self.ready.shrink_to(4);
        }
        next
    }
}

/// The note that holds OpenRouter's `reasoning_details`, which belong to no one block.
pub(super) const REASONING_DETAILS: &str = "reasoningDetails";
/// The note that holds a reply's generation, unless that is 0.
pub(super) const GENERATION: &str = "generation";

impl Draft {
    fn is_looping(&self) -> bool {
        let span = if self.kind == BlockType::ToolCall { LOOP_IN_ARGUMENTS } else { LOOP_IN_TEXT };
        let Some(start) = self.content.len().checked_sub(span) else { return false };
        let tail = &self.content.as_bytes()[start..];
        (1..=LONGEST_PHRASE).any(|period| tail[period..] == tail[..span - period])
    }
}
