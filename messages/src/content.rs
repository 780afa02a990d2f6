//! Messages, as the log stores them and the model sees them.

use std::sync::Arc;

use bytes::Bytes;
use derive_new::new;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::ids::{CallId, MessageId};

/// Who a message is from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// The system prompt.
    System,
    /// A person, or a plugin in their place; [`Source`] tells which.
    User,
    /// The model.
    Assistant,
    /// The result of a call.
    Tool,
}

/// One part of a message.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Block {
    /// What is said.
    Text {
        /// Often Markdown, and never safe to print as it is.
        text: String,
    },
    /// What the model thought before it answered.
    Reasoning {
        /// It may be a summary, or empty, as the provider chooses.
        text: String,
    },
    /// A call that the model makes.
    ToolCall(ToolCall),
    /// A picture.
    Image {
        /// A reference; the bytes are not in the log.
        attachment: Box<Image>,
    },
    /// A kind that this version does not interpret, kept whole.
    #[serde(untagged)]
    Other(Map<String, Value>),
}

impl Block {
    /// A text block.
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text { text: text.into() }
    }

    /// A block that shows a stored image.
    pub fn image(image: Image) -> Self {
        Self::Image { attachment: Box::new(image) }
    }
}

/// The text blocks among `blocks`, joined.
pub fn text_of(blocks: &[Block]) -> String {
    let texts = blocks.iter().filter_map(|block| match block {
        Block::Text { text } => Some(text.as_str()),
        _ => None,
    });
    texts.collect()
}

/// A stored image.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Image {
    /// Only the provider that gave it can interpret it.
    pub attachment_id: String,
    /// Such as `image/png`.
    #[new(into)]
    pub media_type: String,
    /// The size of the stored file.
    pub bytes: u64,
    /// In pixels, as stored.
    pub width: u32,
    /// In pixels, as stored.
    pub height: u32,
    /// What people call it, such as the name of its file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub name: Option<String>,
    /// Its size before it was scaled down, if it was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub original_dimensions: Option<Dimensions>,
}

/// A size in pixels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Dimensions {
    /// From left to right.
    pub width: u32,
    /// From top to bottom.
    pub height: u32,
}

/// The model's request to run a tool.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct ToolCall {
    /// Its result cites this.
    #[new(into)]
    pub id: CallId,
    /// The tool, which may not exist.
    #[new(into)]
    pub name: String,
    /// As the model wrote them, which may not be valid JSON.
    #[new(into)]
    pub arguments: String,
}

/// What produced a message.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Source {
    /// Such as `user`, `model`, `tool` or `runtime-context`.
    #[new(into)]
    pub kind: String,
    /// Facts that go with the kind. `model` has `provider`, `model` and maybe `replayState`.
    #[serde(flatten)]
    #[new(default)]
    pub details: Map<String, Value>,
}

impl Source {
    /// Adds a detail.
    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.details.insert(key.to_owned(), value.into());
        self
    }

    /// A detail that is text.
    pub fn detail(&self, key: &str) -> Option<&str> {
        self.details.get(key)?.as_str()
    }
}

/// One message of a conversation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, new)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Message {
    /// Random, unless chosen with [`Message::with_id`].
    #[new(value = "MessageId::random()")]
    pub id: MessageId,
    /// Who the model takes it to be from.
    pub role: Role,
    /// Its parts, in order.
    pub content: Vec<Block>,
    /// What really produced it.
    pub source: Source,
    /// For [`Role::Tool`]: the call that this answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub tool_call_id: Option<CallId>,
    /// For [`Role::Tool`]: whether the call failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[new(default)]
    pub is_error: Option<bool>,
    /// A cache for adapters.
    #[serde(skip)]
    #[new(default)]
    pub encoded: Encoded,
}

impl Message {
    /// What a person typed.
    pub fn user(text: impl Into<String>) -> Self {
        Self::notice(Source::new("user"), text)
    }

    /// Text in the user's role that comes from elsewhere, such as a reminder or a child's report.
    pub fn notice(source: Source, text: impl Into<String>) -> Self {
        Self::new(Role::User, vec![Block::text(text)], source)
    }

    /// The result of a call.
    pub fn tool_result(call: &CallId, content: Vec<Block>, is_error: bool) -> Self {
        let message = Self::new(Role::Tool, content, Source::new("tool").with("callId", call.as_str()));
        Self { tool_call_id: Some(call.clone()), is_error: Some(is_error), ..message }
    }

    /// The same message under a chosen id.
    pub fn with_id(self, id: impl Into<MessageId>) -> Self {
        Self { id: id.into(), ..self }
    }

    /// Its text blocks, joined.
    pub fn text(&self) -> String {
        text_of(&self.content)
    }

    /// The images that it shows, in order.
    pub fn images(&self) -> impl Iterator<Item = &Image> {
        self.content.iter().filter_map(|block| match block {
            Block::Image { attachment } => Some(&**attachment),
            _ => None,
        })
    }

    /// The calls that it makes, in order.
    pub fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.content.iter().filter_map(|block| match block {
            Block::ToolCall(call) => Some(call),
            _ => None,
        })
    }
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        Self::user(text)
    }
}

impl From<String> for Message {
    fn from(text: String) -> Self {
        Self::user(text)
    }
}

/// A value's latest wire form, so that a long history is serialised once and not at every step.
/// It is no part of the value: a clone starts empty, and any two are equal.
#[derive(Debug, Default)]
#[expect(clippy::disallowed_types, reason = "a cache within a value that is shared and immutable")]
pub struct Encoded(parking_lot::Mutex<Option<(u64, Bytes)>>);

impl Encoded {
    /// The bytes for `form`, a hash of all that the encoding depends on besides the value.
    pub fn get_or(&self, form: u64, encode: impl FnOnce() -> Bytes) -> Bytes {
        let mut cached = self.0.lock();
        cached.take_if(|(have, _)| *have != form);
        cached.get_or_insert_with(|| (form, encode())).1.clone()
    }

    /// The bytes, if they are those for `form`.
    pub fn get(&self, form: u64) -> Option<Bytes> {
        self.0.lock().as_ref().filter(|(have, _)| *have == form).map(|(_, bytes)| bytes.clone())
    }

    /// Forgets the bytes.
    pub fn clear(&self) {
        *self.0.lock() = None;
    }
}

impl Clone for Encoded {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl PartialEq for Encoded {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

/// A message on the model-visible surface, with the event that put it there.
#[derive(Debug, Clone, PartialEq, new)]
#[non_exhaustive]
pub struct Node {
    /// The event. A replacement names nodes by this.
    pub seq: crate::ids::Seq,
    /// What the model sees.
    pub message: Arc<Message>,
}

/// A conversation, oldest first. Shared, so a request takes it without a copy; drop it promptly, or
/// the next append must copy the list.
pub type History = Arc<Vec<Node>>;
