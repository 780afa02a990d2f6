//! The part of an event that the fold acts on.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use troupe_messages::content::{Message, Role};
use troupe_messages::ids::CallId;
use troupe_messages::llm::{FinishKind, Usage};
use troupe_messages::log::{Event, Record, SurfaceOp};
use troupe_messages::records::{
    AssistantAttempt, AssistantMessage, At, EndSeed, Ending, InboxSpliced, RequestHeader, RequestPrefix, StepEnd,
    StepStart, SystemMessage, ToolCalled, ToolResult, TurnEnd, TurnStart, UserMessage,
};

use super::CHUNK;

/// Nesting that is safely within what `serde_json` will parse.
const SHALLOW: usize = 100;

pub(super) enum Fact {
    Chunk,
    TurnStart(u32),
    TurnEnd(u32, Ending),
    StepStart(At),
    StepEnd(At),
    Splice(InboxSpliced),
    Prefix(RequestPrefix),
    Attempt(Option<Usage>),
    Call(CallId),
    Surface(SurfaceMessage),
    /// The end of a fork's inherited prefix.
    Inherited,
    Other,
}

/// A model-visible message.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct SurfaceMessage {
    pub(super) message: Arc<Message>,
    pub(super) usage: Option<Usage>,
    pub(super) finish: Option<FinishKind>,
    #[serde(default)]
    pub(super) concludes_turn: bool,
    /// The positions in the history that it takes the place of, once the rules have found them.
    #[serde(skip)]
    pub(super) replaces: Option<Range<usize>>,
}

impl SurfaceMessage {
    fn new(message: &Arc<Message>) -> Self {
        Self { message: message.clone(), usage: None, finish: None, concludes_turn: false, replaces: None }
    }
}

/// Whether a message on the surface belongs in the history.
pub(super) fn in_history(message: &Message) -> bool {
    message.role != Role::System && !(message.role == Role::Assistant && message.content.is_empty())
}

/// The role that a shipped type's message must have.
pub(super) fn role_of(kind: &str) -> Option<Role> {
    match kind {
        SystemMessage::TYPE => Some(Role::System),
        UserMessage::TYPE => Some(Role::User),
        AssistantMessage::TYPE => Some(Role::Assistant),
        ToolResult::TYPE => Some(Role::Tool),
        _ => None,
    }
}

impl Fact {
    /// Takes it from `record` where that is sure to equal what a later load will parse. This also
    /// keeps what the record shares, such as its tools, shared.
    pub(super) fn of(event: &Event, record: Option<&(dyn Any + Send + Sync)>) -> Result<Self, String> {
        match record.and_then(Self::typed) {
            Some(Self::Prefix(prefix))
                if prefix.tools.specs.iter().all(|tool| nests_within(&tool.parameters, SHALLOW)) =>
            {
                Self::Prefix(prefix).check_envelope(event)
            }
            Some(fact) if is_shallow(event.data.get()) => fact.check_envelope(event),
            _ => Self::parse(event),
        }
    }

    fn typed(record: &(dyn Any + Send + Sync)) -> Option<Self> {
        let shown = if let Some(reply) = record.downcast_ref::<AssistantMessage>() {
            SurfaceMessage { usage: reply.usage, finish: reply.finish, ..SurfaceMessage::new(&reply.message) }
        } else if let Some(result) = record.downcast_ref::<ToolResult>() {
            SurfaceMessage { concludes_turn: result.concludes_turn, ..SurfaceMessage::new(&result.message) }
        } else if let Some(UserMessage(message)) = record.downcast_ref() {
            SurfaceMessage::new(message)
        } else if let Some(system) = record.downcast_ref::<SystemMessage>() {
            SurfaceMessage::new(&system.message)
        } else if let Some(request) = record.downcast_ref::<RequestHeader>() {
            return Some(Self::Prefix(request.header.clone()));
        } else {
            return record.downcast_ref().cloned().map(Self::Splice);
        };
        Some(Self::Surface(shown))
    }

    pub(super) fn parse(event: &Event) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Closed {
            turn: u32,
            reason: Value,
        }

        #[derive(Deserialize)]
        struct Attempted {
            usage: Option<Usage>,
        }

        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Called {
            call_id: CallId,
        }

        let fact = match &*event.kind {
            CHUNK => Self::Chunk,
            TurnStart::TYPE => Self::TurnStart(data::<TurnStart>(event)?.turn),
            TurnEnd::TYPE => {
                // dsh has endings of its own. To us they all mean that the turn did not run its course.
                let Closed { turn, reason } = data(event)?;
                Self::TurnEnd(turn, Ending::deserialize(reason).unwrap_or(Ending::Interrupted))
            }
            StepStart::TYPE => Self::StepStart(data(event)?),
            StepEnd::TYPE => Self::StepEnd(data(event)?),
            InboxSpliced::TYPE => Self::Splice(data(event)?),
            RequestHeader::TYPE => Self::Prefix(data::<RequestHeader>(event)?.header),
            AssistantAttempt::TYPE => Self::Attempt(data::<Attempted>(event)?.usage),
            ToolCalled::TYPE => Self::Call(data::<Called>(event)?.call_id),
            EndSeed::TYPE if data::<EndSeed>(event)?.inherited => Self::Inherited,
            UserMessage::TYPE => Self::Surface(SurfaceMessage::new(&data(event)?)),
            kind if event.surface_op.is_some() || role_of(kind).is_some() => Self::Surface(data(event)?),
            _ => Self::Other,
        };
        fact.check_envelope(event)
    }

    /// Checks that the envelope and the data agree.
    fn check_envelope(self, event: &Event) -> Result<Self, String> {
        match (&self, event.surface_op) {
            (Self::Surface(shown), Some(SurfaceOp::Append | SurfaceOp::Replace(_))) => match role_of(&event.kind) {
                Some(role) if role != shown.message.role => Err(format!("its message must have the role {role:?}")),
                _ => Ok(self),
            },
            (Self::Surface(_), _) => Err("a message needs a `surfaceOp`".into()),
            (_, Some(_)) => Err("only a message may have a `surfaceOp`".into()),
            (_, None) => Ok(self),
        }
    }
}

fn data<T: DeserializeOwned>(event: &Event) -> Result<T, String> {
    serde_json::from_str(event.data.get()).map_err(|error| format!("its data is malformed: {error}"))
}

fn nests_within(value: &Value, levels: usize) -> bool {
    match value {
        Value::Array(items) => levels > 0 && items.iter().all(|item| nests_within(item, levels - 1)),
        Value::Object(fields) => levels > 0 && fields.values().all(|field| nests_within(field, levels - 1)),
        _ => true,
    }
}

fn is_shallow(json: &str) -> bool {
    if memchr::memchr2_iter(b'{', b'[', json.as_bytes()).nth(SHALLOW).is_none() {
        return true;
    }
    let mut depth = 0_usize;
    let mut quoted = false;
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => quoted = !quoted,
            b'{' | b'[' if !quoted && depth == SHALLOW => return false,
            b'{' | b'[' if !quoted => depth += 1,
            b'}' | b']' if !quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    true
}
