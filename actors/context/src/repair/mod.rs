//! Replies that look finished and are not: a tool call or its result written as text, or reasoning alone.
//!
//! A call that can be read without a guess is run. Anything else goes back to the model, and the
//! turn fails if that does not help. The count comes from the history, so it survives a restart.

mod text_calls;

use std::sync::Arc;

use futures::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Next, Plugin};
use troupe_messages::agent::{Agent, TurnStopping};
use troupe_messages::content::{Block, History, Message, Node, Role, Source, ToolCall};
use troupe_messages::llm::{BlockType, Chunk, Failure, Finish, FinishKind, Purpose, Request, ToolSet};

use self::text_calls::TextCall;

/// Runs or sends back a tool call that the model wrote as text, and asks again after reasoning alone.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct ReplyRepair {
    /// How many such replies in a row are sent back before the turn fails. Default: 2.
    max_repairs: Option<usize>,
}

impl Plugin for ReplyRepair {
    const NAME: &'static str = "reply-repair";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let max_repairs = self.max_repairs.unwrap_or(2);
        ctx.around(move |request: Request, next: Next<Request>| async move {
            if request.purpose != Purpose::Step {
                return next.run(request).await;
            }
            let repairs = repairs_in_a_row(&request.history);
            let mut watcher = Watcher {
                agent: request.agent.clone(),
                tools: request.tools.clone(),
                warned: repairs > 0,
                last_chance: repairs >= max_repairs,
                ..Watcher::default()
            };
            Ok(next.run(request).await?.flat_map(move |chunk| stream::iter(watcher.see(chunk))).boxed())
        });
        // First, since hooks and goals must not take such a reply for the end.
        ctx.first().on_serial(|stopping: Arc<TurnStopping>| async move {
            let Some(stall) = latest_stall(&stopping) else { return Ok(None) };
            stopping.agent.steer(Message::notice(Source::new(Self::NAME), stall.advice)).await?;
            Ok(Some(()))
        });
        Ok(())
    }
}

/// What is wrong with a reply.
struct Stall {
    /// For the model.
    advice: &'static str,
    /// For the user, if the advice does not help.
    failure: &'static str,
}

const CALL_AS_TEXT: Stall = Stall {
    advice: "Your reply holds a tool call as text, so nothing ran. Make it as a real tool call, or end your reply \
             with valid JSON in this form: <tool_call>{\"name\": \"…\", \"arguments\": {…}}</tool_call>\n\
             If you only meant to show it, put it in a code block and add a sentence after it.",
    failure: "the model keeps writing tool calls or their results as text; check that the server uses the \
              model's own chat template and tool parser, or choose another model",
};
/// It gives a result, though no tool has run.
const RESULT_AS_TEXT: Stall =
    Stall { advice: "Only tools write results. Call a tool, or answer in a plain sentence.", ..CALL_AS_TEXT };
const NO_ANSWER: Stall = Stall {
    advice: "Your reply had no answer and no tool call. Call a tool, or give your answer.",
    failure: "the model keeps ending its reply with no answer and no tool call; check the server's reasoning \
              parser, or choose another model",
};

/// What is wrong with a reply that says `text` and makes no call.
fn stall_in(text: &str, tools: &ToolSet, history: &[Node]) -> Option<Stall> {
    match text.trim() {
        "" => Some(NO_ANSWER),
        _ if text_calls::find(text, tools).is_some() => Some(CALL_AS_TEXT),
        // After a real result, small models put a true answer in the same tags.
        text if text_calls::is_result(text) && !tools.specs.is_empty() && !has_result(history) => Some(RESULT_AS_TEXT),
        _ => None,
    }
}

fn latest_stall(stopping: &TurnStopping) -> Option<Stall> {
    let session = stopping.agent.session();
    let state = session.state();
    let open = state.open.as_ref()?;
    // A turn that was cut off already ends as such.
    if open.called || open.truncated {
        return None;
    }
    let reply = &state.history.last().filter(|node| node.message.role == Role::Assistant)?.message;
    stall_in(&reply.text(), &state.prefix.as_ref()?.tools, &state.history)
}

/// Whether a tool has given a result since a person last spoke.
fn has_result(history: &[Node]) -> bool {
    let messages = history.iter().rev().map(|node| &node.message);
    messages.take_while(|message| message.source.kind != "user").any(|message| message.role == Role::Tool)
}

/// How often the model has been asked again since it last made a call or a person last spoke.
fn repairs_in_a_row(history: &[Node]) -> usize {
    let messages = history.iter().rev().map(|node| &node.message);
    let recent = messages.take_while(|message| message.role != Role::Tool && message.source.kind != "user");
    recent.filter(|message| message.source.kind == ReplyRepair::NAME).count()
}

/// Follows one reply, and changes only its end.
#[derive(Default)]
struct Watcher {
    agent: Option<Agent>,
    tools: Arc<ToolSet>,
    /// The model has just been told how to make a call and how to only show one.
    warned: bool,
    last_chance: bool,
    /// The text blocks that have ended, joined.
    text: String,
    text_indexes: Vec<u32>,
    next_index: u32,
    made_a_call: bool,
}

impl Watcher {
    /// What to pass on for `chunk`.
    fn see(&mut self, chunk: Result<Chunk, Failure>) -> Vec<Result<Chunk, Failure>> {
        match &chunk {
            Ok(Chunk::BlockEnd { index, block }) => {
                self.next_index = self.next_index.max(index.saturating_add(1));
                self.made_a_call |= matches!(block, Block::ToolCall(_));
                if let Block::Text { text } = block {
                    self.text.push_str(text);
                    self.text_indexes.push(*index);
                }
            }
            Ok(Chunk::Finish { reason, .. }) if reason.kind != FinishKind::MaxTokens && !self.made_a_call => {
                return self.ending().unwrap_or_else(|| vec![chunk]);
            }
            _ => {}
        }
        vec![chunk]
    }

    /// What takes the place of the reply's finish, if anything.
    fn ending(&self) -> Option<Vec<Result<Chunk, Failure>>> {
        // Only a call in a wrapper is run. Any other reply is searched once, when its turn is about to stop.
        if text_calls::has_wrapper(&self.text)
            && let Some(TextCall::Calls { before, calls }) = text_calls::find(&self.text, &self.tools)
            && (self.warned || !self.may_be_quoting())
        {
            return Some(self.as_calls(before, calls).into_iter().map(Ok).collect());
        }
        let stall = self.last_chance.then(|| stall_in(&self.text, &self.tools, &self.history()))??;
        Some(vec![Err(Failure::new("STALLED_REPLY", stall.failure))])
    }

    /// Read anew, since holding the request's through a whole stream would make the next append copy it.
    fn history(&self) -> History {
        self.agent.as_ref().map(|agent| agent.session().state().history.clone()).unwrap_or_default()
    }

    /// Whether a file, a page or a person has shown the model a wrapper. Repeating such text must not run it.
    fn may_be_quoting(&self) -> bool {
        let history = self.history();
        let mut shown = history.iter().map(|node| &node.message).filter(|message| message.role != Role::Assistant);
        shown.any(|message| message.source.kind != ReplyRepair::NAME && text_calls::has_wrapper(&message.text()))
    }

    /// Ends the text blocks again without the calls, since a message is made from the last end of each block.
    fn as_calls(&self, before: &str, calls: Vec<ToolCall>) -> Vec<Chunk> {
        let kept = std::iter::once(before).chain(std::iter::repeat(""));
        let ends = self.text_indexes.iter().zip(kept);
        let mut chunks: Vec<_> =
            ends.map(|(&index, text)| Chunk::BlockEnd { index, block: Block::text(text) }).collect();
        for (call, index) in calls.into_iter().zip(self.next_index..) {
            let ToolCall { id, name, arguments, .. } = call.clone();
            chunks.push(Chunk::BlockStart { index, block_type: BlockType::ToolCall });
            chunks.push(Chunk::ToolCallDelta { index, id, name: Some(name), arguments_delta: arguments });
            chunks.push(Chunk::BlockEnd { index, block: Block::ToolCall(call) });
        }
        // The provider's notes on the reply describe other blocks than these.
        chunks.push(Chunk::Finish { reason: Finish::new(FinishKind::ToolCalls), replay_state: None });
        chunks
    }
}
