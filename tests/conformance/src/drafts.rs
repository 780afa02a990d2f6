//! Events for tests to append.

use troupe_messages::content::{Block, Message, Role, Source, ToolCall};
use troupe_messages::llm::{Chunk, Usage};
use troupe_messages::log::{Draft, Header};
use troupe_messages::records::{
    AssistantChunk, AssistantMessage, At, Ending, InboxSpliced, Queue, StepEnd, StepStart, ToolCalled, ToolResult,
    TurnEnd, TurnStart, UserMessage,
};
use troupe_messages::session::State;

pub fn header(id: &str) -> Header {
    Header::new(id.into(), "/work")
}

pub fn texts(state: &State) -> Vec<String> {
    state.history.iter().map(|node| node.message.text()).collect()
}

pub fn queue(text: &str) -> Draft {
    InboxSpliced::new(Queue::NextTurn, 0, 0, vec![Message::user(text).into()]).into()
}

pub fn user(text: &str) -> Draft {
    UserMessage(Message::user(text).into()).into()
}

pub fn chunk(text: &str) -> Draft {
    AssistantChunk::new(1, 1, Chunk::TextDelta { index: 0, text: text.into() }).into()
}

pub fn reply(text: &str, calls: &[&str]) -> Draft {
    let calls = calls.iter().map(|id| Block::ToolCall(ToolCall::new(*id, "tool", "{}")));
    let content = (!text.is_empty()).then(|| Block::text(text)).into_iter().chain(calls).collect();
    let mut reply = AssistantMessage::new(1, 1, Message::new(Role::Assistant, content, Source::new("model")).into());
    reply.usage = Some(Usage::new(10, 1, 0, 0));
    reply.into()
}

pub fn call(id: &str) -> Draft {
    ToolCalled::new(1, 1, id.into(), "tool".into(), "{}".into()).into()
}

pub fn result(id: &str, text: &str) -> Draft {
    ToolResult::new(1, 1, Message::tool_result(&id.into(), vec![Block::text(text)], false).into()).into()
}

pub fn begin(turn: u32) -> Vec<Draft> {
    vec![TurnStart::new(turn).into(), StepStart(At::new(turn, 1)).into(), user(&format!("q{turn}"))]
}

pub fn end(turn: u32) -> Vec<Draft> {
    vec![StepEnd(At::new(turn, 1)).into(), TurnEnd::new(turn, Ending::Completed).into()]
}

/// Seven events, which add `q<number>` and `a<number>` to the history.
pub fn turn(number: u32) -> Vec<Draft> {
    let answer = format!("a{number}");
    begin(number).into_iter().chain([chunk(&answer), reply(&answer, &[])]).chain(end(number)).collect()
}
