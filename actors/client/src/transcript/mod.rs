//! A log as a conversation. Front ends render the entries, and read no events themselves.

mod call;
mod note;

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;

use troupe_messages::command::{CommandDone, CommandOutcome, CommandRun};
use troupe_messages::content::Message;
use troupe_messages::ids::{CallId, MessageId, RunId, Seq};
use troupe_messages::llm::{Chunk, Failure, Usage};
use troupe_messages::log::{Event, Record, SurfaceOp};
use troupe_messages::policy::{ApprovalAsked, ApprovalDecided, Verdict};
use troupe_messages::records::{
    AssistantAttempt, AssistantChunk, AssistantMessage, ToolCalled, ToolResult, TurnEnd, TurnStart, UserMessage,
};
use troupe_messages::todo::{Todo, Todos};
use troupe_messages::workflow::{Report, RunEnd, RunPause, RunStart};

pub use self::call::{Call, Edit, edits, headline, subject};
pub use self::note::{Note, Topic};

/// What one event adds to a conversation.
#[derive(Debug)]
pub enum Entry {
    /// The turn of this number opens.
    TurnStarted(u32),
    /// A prompt, or a notice in the user's role. Its source tells which.
    Input(Arc<Message>),
    /// What the model sees in place of earlier messages, after compaction.
    Replacement(Arc<Message>),
    /// A piece of the reply that is streaming.
    Delta {
        /// Names the reply, as [`Reply::id`] will.
        reply: Seq,
        /// What it is a piece of.
        part: Part,
        /// Never empty.
        text: String,
    },
    /// The block that was streaming is complete.
    BlockEnded,
    /// A whole reply, in place of its deltas.
    Reply(Reply),
    /// A request got no reply. Its deltas do not count.
    Attempt(Option<Failure>),
    /// A call starts.
    Call(Arc<Call>),
    /// A call waits for approval, or has its verdict.
    Approval {
        /// The call.
        call: CallId,
        /// Nothing while it waits.
        verdict: Option<Verdict>,
    },
    /// A call ends.
    Result {
        /// Nothing if it never started.
        call: Option<Arc<Call>>,
        /// What it gave.
        result: ToolResult,
    },
    /// The model's whole todo list.
    Todos(Vec<Todo>),
    /// A slash command starts.
    Command {
        /// Its end cites this.
        id: MessageId,
        /// As it was typed.
        line: String,
    },
    /// A slash command ends.
    CommandEnded {
        /// As in its start.
        id: MessageId,
        /// What it said, or why it failed.
        result: Result<String, String>,
    },
    /// A person starts a workflow. One that the model starts is a call.
    RunStarted {
        /// Its report cites this.
        id: RunId,
        /// The workflow's.
        name: String,
    },
    /// A workflow ends or pauses, whoever started it.
    RunStopped(Report),
    /// Something beside the conversation.
    Note(Note),
    /// A turn closes.
    TurnEnded(TurnEnd),
}

/// The parts of a reply that stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part {
    /// What the model says.
    Text,
    /// What it thinks first.
    Reasoning,
}

/// The model's reply.
#[derive(Debug)]
pub struct Reply {
    /// The seq of its first event.
    pub id: Seq,
    /// Its text, reasoning and calls.
    pub message: Arc<Message>,
    /// What the provider counted.
    pub usage: Option<Usage>,
    /// Whether deltas came before it. None do in dsh's logs, or in a log that was read without chunks.
    pub streamed: bool,
}

/// Turns one session's events into entries. They depend on the events alone, so a stored log looks as it did live.
#[derive(Clone, Default)]
pub struct Transcript {
    /// The first chunk of the reply that is streaming.
    first_chunk: Option<Seq>,
    streamed: bool,
    /// The calls that have no result yet.
    calls: HashMap<CallId, Arc<Call>>,
    /// The call that each open request for approval is about.
    approvals: HashMap<String, CallId>,
}

impl Transcript {
    /// Takes the next event. One that is malformed, or that no person is shown, gives nothing.
    pub fn apply(&mut self, event: &Event) -> Option<Entry> {
        // Compaction rewrites what the model sees, not what was said.
        if is_replacement(event) {
            return event.parse().map(|UserMessage(message)| Entry::Replacement(message));
        }
        Some(match &*event.kind {
            AssistantChunk::TYPE => self.chunk(event.seq, event.parse::<AssistantChunk>()?.chunk)?,
            AssistantMessage::TYPE => {
                let AssistantMessage { message, usage, .. } = event.parse()?;
                let first = self.first_chunk.take().or(event.source_event_seqs.first().copied());
                let streamed = mem::take(&mut self.streamed);
                Entry::Reply(Reply { id: first.unwrap_or(event.seq), message, usage, streamed })
            }
            AssistantAttempt::TYPE => {
                self.first_chunk = None;
                self.streamed = false;
                Entry::Attempt(event.parse::<AssistantAttempt>()?.failure)
            }
            TurnStart::TYPE => Entry::TurnStarted(event.parse::<TurnStart>()?.turn),
            TurnEnd::TYPE => Entry::TurnEnded(event.parse()?),
            UserMessage::TYPE => Entry::Input(event.parse::<UserMessage>()?.0),
            ToolCalled::TYPE => {
                let call = Arc::new(Call::from(event.parse::<ToolCalled>()?));
                self.calls.insert(call.id.clone(), call.clone());
                Entry::Call(call)
            }
            ToolResult::TYPE => {
                let result: ToolResult = event.parse()?;
                let call = self.calls.remove(result.message.tool_call_id.as_ref()?);
                Entry::Result { call, result }
            }
            ApprovalAsked::TYPE => {
                let ApprovalAsked { id, call_id, .. } = event.parse()?;
                self.approvals.insert(id, call_id.clone());
                Entry::Approval { call: call_id, verdict: None }
            }
            ApprovalDecided::TYPE => {
                let ApprovalDecided { id, outcome, .. } = event.parse()?;
                Entry::Approval { call: self.approvals.remove(&id)?, verdict: Some(outcome) }
            }
            Todos::TYPE => Entry::Todos(event.parse::<Todos>()?.todos),
            CommandRun::TYPE => {
                let CommandRun { command_id, name, args, .. } = event.parse()?;
                Entry::Command { id: command_id, line: format!("/{name} {args}").trim_end().to_owned() }
            }
            CommandDone::TYPE => {
                let done: CommandDone = event.parse()?;
                let result = if done.kind == CommandOutcome::Success { Ok(done.text) } else { Err(done.text) };
                Entry::CommandEnded { id: done.command_id, result }
            }
            RunStart::TYPE => {
                let start = event.parse::<RunStart>().filter(|start| start.call_id.is_none())?;
                Entry::RunStarted { id: start.run_id, name: start.workflow.name }
            }
            RunEnd::TYPE => Entry::RunStopped(event.parse::<RunEnd>()?.0),
            RunPause::TYPE => Entry::RunStopped(event.parse::<RunPause>()?.0),
            _ => Entry::Note(Note::of(event)?),
        })
    }

    /// The calls that have started and not ended, in no order.
    pub fn running_calls(&self) -> impl Iterator<Item = &Call> {
        self.calls.values().map(Arc::as_ref)
    }

    fn chunk(&mut self, seq: Seq, chunk: Chunk) -> Option<Entry> {
        let reply = *self.first_chunk.get_or_insert(seq);
        let (part, text) = match chunk {
            Chunk::TextDelta { text, .. } if !text.is_empty() => (Part::Text, text),
            Chunk::ReasoningDelta { text, .. } if !text.is_empty() => (Part::Reasoning, text),
            Chunk::BlockEnd { .. } => return Some(Entry::BlockEnded),
            _ => return None,
        };
        self.streamed = true;
        Some(Entry::Delta { reply, part, text })
    }
}

/// Whether `event` is compaction's stand-in for earlier ones.
pub fn is_replacement(event: &Event) -> bool {
    matches!(event.surface_op, Some(SurfaceOp::Replace(_)))
}

/// Whether `event` is the outcome of a step's request: a reply, or an attempt that got none.
pub fn ends_request(event: &Event) -> bool {
    event.is::<AssistantAttempt>() || (event.is::<AssistantMessage>() && !is_replacement(event))
}
