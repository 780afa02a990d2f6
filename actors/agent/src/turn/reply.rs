//! Logging a stream: each chunk as it comes, then the message that they make or the failed attempt.

use std::collections::{BTreeMap, HashSet};

use futures::StreamExt;
use serde_json::Value;
use troupe_kernel::Fault;
use troupe_messages::content::{Block, Message, Role, Source};
use troupe_messages::ids::CallId;
use troupe_messages::llm::{CallConfig, Chunk, Chunks, Failure, FinishKind, Usage, code};
use troupe_messages::log::{Draft, Record};
use troupe_messages::records::{AssistantAttempt, AssistantChunk, AssistantMessage, At};
use troupe_messages::session::Durability;
use troupe_messages::tools::{Output, ToolError};

use super::Running;
use crate::closing;

/// The most chunks in one append, when they come faster than they are logged.
const BATCH: usize = 64;
/// Far above the output limit of any model.
const MAX_REPLY_BYTES: usize = 32 << 20;

enum End {
    Finished(FinishKind, Option<Value>),
    Failed(Failure),
    Cancelled,
}

#[derive(Default)]
struct Reply {
    blocks: BTreeMap<u32, Block>,
    bytes: usize,
    usage: Option<Usage>,
}

impl Running {
    /// Gives the failure, if the stream ended in one.
    pub(super) async fn log_reply(&self, config: &CallConfig, chunks: Chunks) -> Result<Option<Failure>, Fault> {
        let at = self.at();
        let mut batches = chunks.ready_chunks(BATCH);
        let mut reply = Reply::default();
        let mut events = Vec::new();
        let end = 'stream: loop {
            let batch = match self.turn.cancel.run_until_cancelled(batches.next()).await {
                Some(Some(batch)) => batch,
                Some(None) => break End::Failed(Failure::new(code::STREAM_CLOSED, "the reply ended without a finish")),
                None => break End::Cancelled,
            };
            events.reserve(batch.len() + 1);
            for chunk in batch {
                let chunk = match chunk {
                    Ok(chunk) => chunk,
                    Err(failure) => break 'stream End::Failed(failure),
                };
                let end = reply.take_in(&chunk);
                events.push(chunk_event(at, chunk));
                if let Some(end) = end {
                    break 'stream end;
                }
            }
            self.session.append_all(Durability::Buffered, std::mem::take(&mut events)).await?;
        };
        drop(batches);

        // The last chunks go with the message: a log never holds a finished stream without it.
        let source = Source::new("model").with("provider", &*config.provider).with("model", &*config.model);
        let mut failed = None;
        match end {
            End::Finished(finish, replay) => {
                let source = replay.into_iter().fold(source, |source, replay| source.with("replayState", replay));
                let mut message = reply.into_message(at, source);
                if let Some(content) = std::sync::Arc::get_mut(&mut message.message).map(|message| &mut message.content)
                {
                    make_call_ids_unique(content, &self.session.state().call_ids);
                }
                message.finish = Some(finish);
                let refusals =
                    if finish == FinishKind::MaxTokens { refuse_calls(at, &message.message) } else { Vec::new() };
                events.push(message.into());
                events.extend(refusals);
            }
            End::Cancelled if reply.keep_only_text() => {
                let mut message = reply.into_message(at, source);
                message.interrupted = true;
                events.push(message.into());
            }
            End::Cancelled => events.push(reply.into_attempt(at, None)),
            End::Failed(failure) => events.push(reply.into_attempt(at, Some(failed.insert(failure).clone()))),
        }
        self.session.append_all(Durability::Buffered, events).await?;
        Ok(failed)
    }
}

impl Reply {
    fn take_in(&mut self, chunk: &Chunk) -> Option<End> {
        match chunk {
            Chunk::TextDelta { index, text: more } => {
                self.bytes += more.len();
                if let Block::Text { text } = self.blocks.entry(*index).or_insert_with(|| Block::text("")) {
                    text.push_str(more);
                }
            }
            Chunk::ReasoningDelta { text: more, .. } | Chunk::ToolCallDelta { arguments_delta: more, .. } => {
                self.bytes += more.len()
            }
            Chunk::BlockEnd { index, block } => drop(self.blocks.insert(*index, block.clone())),
            Chunk::Usage { usage } => self.usage = Some(*usage),
            Chunk::Finish { reason, replay_state } => return Some(End::Finished(reason.kind, replay_state.clone())),
            _ => {}
        }
        let too_long = || Failure::new("REPLY_TOO_LONG", format!("the reply passed {} MiB", MAX_REPLY_BYTES >> 20));
        (self.bytes > MAX_REPLY_BYTES).then(|| End::Failed(too_long()))
    }

    /// Unfinished reasoning has no signature, and a call of a cancelled reply must not run.
    /// Tells whether any text is left.
    fn keep_only_text(&mut self) -> bool {
        self.blocks.retain(|_, block| matches!(block, Block::Text { text } if !text.trim().is_empty()));
        !self.blocks.is_empty()
    }

    fn into_message(self, at: At, source: Source) -> AssistantMessage {
        let message = Message::new(Role::Assistant, self.blocks.into_values().collect(), source);
        let mut record = AssistantMessage::new(at.turn, at.step, message.into());
        record.usage = self.usage;
        record
    }

    fn into_attempt(self, at: At, failure: Option<Failure>) -> Draft {
        let mut record = AssistantAttempt::new(at.turn, at.step, failure);
        record.usage = self.usage;
        record.into()
    }
}

/// Without the record that a draft usually carries along, since no chunk changes the state.
fn chunk_event(at: At, chunk: Chunk) -> Draft {
    let mut draft = Draft::raw(AssistantChunk::TYPE, &AssistantChunk::new(at.turn, at.step, chunk));
    draft.ignorable = AssistantChunk::IGNORABLE;
    draft
}

/// Some providers leave ids blank, or number them anew in each reply.
fn make_call_ids_unique(content: &mut [Block], earlier: &HashSet<CallId>) {
    let mut here = HashSet::new();
    for block in content {
        if let Block::ToolCall(call) = block
            && (call.id.as_str().is_empty() || earlier.contains(&call.id) || !here.insert(call.id.clone()))
        {
            call.id = format!("call_{}", CallId::random().as_str().replace('-', "")).into();
        }
    }
}

/// The calls of a reply that was cut off may be incomplete, so none runs.
fn refuse_calls(at: At, message: &Message) -> Vec<Draft> {
    let error =
        ToolError::new("TOOL_NOT_STARTED", "the reply was cut off at the output limit, so this call was not run");
    let output = Output::from(error).concluding();
    message.calls().flat_map(|call| [closing::called(at, call), closing::result(at, call, output.clone())]).collect()
}
