//! A history as every provider requires it: each call followed by its result, and nothing that a
//! provider would refuse for ever after.

use std::borrow::Cow;
use std::collections::VecDeque;

use bytes::Bytes;
use serde_json::{Map, Value};
use troupe_messages::content::{Block, Message, Node, Role, ToolCall};

use super::Target;
use super::reply::GENERATION;
use super::spans::Span;

const LOST_RESULT: &str = "No result was recorded for this call, so its outcome is unknown. Check before repeating it.";
const LOST_IMAGE: &str = "[An image was here, but its file can no longer be read]";
/// Stands in where a provider refuses a message without text.
pub(super) const NO_TEXT: &str = "(no text)";

/// One message, in the part that it plays.
#[derive(Clone, Copy)]
pub(super) enum Part<'a> {
    /// Text in the user's role. A result whose call is gone becomes one.
    Input(&'a Message),
    Reply(&'a Message, Context),
    Result(&'a Message, Called<'a>),
}

/// A call, and the reply that made it.
#[derive(Clone, Copy)]
pub(super) struct Called<'a> {
    pub(super) reply: &'a Message,
    pub(super) call: &'a ToolCall,
}

impl<'a> Called<'a> {
    /// Its own id, unless the provider has refused the history since. Then it is one that any takes, and unique even
    /// in an imported log.
    pub(super) fn id(self, target: &Target<'_>) -> Cow<'a, str> {
        if target.generation == 0 || generation(self.reply) == target.generation {
            return self.call.id.as_str().into();
        }
        let position = self.reply.calls().position(|call| std::ptr::eq(call, self.call));
        plain_id(&format!("{} {position:?}", self.reply.id)).into()
    }

    /// That id, in the form that Messages and Responses require.
    pub(super) fn wire_id(self, target: &Target<'_>) -> String {
        identifier(&self.id(target), 64).into_owned()
    }
}

/// Whether something before a reply was replaced after it was written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Context {
    Intact,
    Edited,
}

impl Part<'_> {
    /// What `encode` makes of the message, which it is asked only once for each target and part.
    pub(super) fn encoded(self, target: &Target<'_>, encode: impl FnOnce() -> Bytes) -> Bytes {
        let (message, variant) = match self {
            Self::Input(message) => (message, 0),
            Self::Reply(message, Context::Intact) => (message, 1),
            Self::Reply(message, Context::Edited) => (message, 2),
            Self::Result(message, _) => (message, 3),
        };
        // Images are too large to keep for every agent and fork that shows them.
        if message.images().next().is_some() {
            encode()
        } else {
            message.encoded.get_or(target.cache_key ^ variant, encode)
        }
    }
}

/// Visits the messages in wire order: a reply, one result for each of its calls, then any other input.
pub(super) fn walk(Span { nodes, mut newest }: Span, mut visit: impl FnMut(Part<'_>)) {
    for exchange in nodes.chunk_by(|_, next| next.message.role != Role::Assistant) {
        match exchange {
            [reply, rest @ ..] if reply.message.role == Role::Assistant => {
                // A replacement takes its place in the history, but keeps its own later seq.
                visit(Part::Reply(&reply.message, if newest > reply.seq { Context::Edited } else { Context::Intact }));
                answer(&reply.message, rest, &mut visit);
                // Many servers refuse two replies in a row, and a request that ends with one.
                if rest.is_empty() && reply.message.calls().next().is_none() {
                    visit(Part::Input(&Message::user(NO_TEXT)));
                }
            }
            opening => opening.iter().for_each(|node| visit(Part::Input(&node.message))),
        }
        newest = exchange.iter().map(|node| node.seq).fold(newest, u64::max);
    }
}

fn answer(reply: &Message, rest: &[Node], visit: &mut impl FnMut(Part<'_>)) {
    let mut rest: VecDeque<_> = rest.iter().map(|node| &*node.message).collect();
    for call in reply.calls() {
        let position = rest.iter().position(|message| message.tool_call_id.as_ref() == Some(&call.id));
        let result = match position.and_then(|position| rest.remove(position)) {
            Some(result) => result,
            None => &Message::tool_result(&call.id, vec![Block::text(LOST_RESULT)], true),
        };
        visit(Part::Result(result, Called { reply, call }));
    }
    for message in rest {
        visit(Part::Input(message));
    }
}

/// The text blocks that say something.
pub(super) fn texts(message: &Message) -> impl Iterator<Item = &str> {
    message.content.iter().filter_map(|block| match block {
        Block::Text { text } if !text.trim().is_empty() => Some(text.as_str()),
        _ => None,
    })
}

/// The reasoning blocks, joined.
pub(super) fn reasoning(reply: &Message) -> String {
    let texts = reply.content.iter().filter_map(|block| match block {
        Block::Reasoning { text } => Some(text.as_str()),
        _ => None,
    });
    texts.collect()
}

/// A part of a prompt or a result.
pub(super) enum Piece<'a> {
    Text(&'a str),
    Image { media_type: &'a str, base64: &'a str },
}

impl<'a> Piece<'a> {
    /// An image, or text that says something.
    pub(super) fn of(block: &'a Block, target: &Target<'a>) -> Option<Self> {
        match block {
            Block::Text { text } if !text.trim().is_empty() => Some(Self::Text(text)),
            Block::Image { attachment } => Some(match target.images.get(&attachment.attachment_id) {
                Some(base64) => Self::Image { media_type: &attachment.media_type, base64 },
                None => Self::Text(LOST_IMAGE),
            }),
            _ => None,
        }
    }
}

pub(super) fn data_url(media_type: &str, base64: &str) -> String {
    format!("data:{media_type};base64,{base64}")
}

/// The message's text blocks as paragraphs, for wires that take one string. Never empty.
pub(super) fn paragraphs(message: &Message) -> String {
    let joined = texts(message).collect::<Vec<_>>().join("\n\n");
    if joined.is_empty() { NO_TEXT.to_owned() } else { joined }
}

/// A reply's text. It is blank only beside calls, and then empty, since gateways refuse a text of spaces.
pub(super) fn reply_text(reply: &Message) -> String {
    match (reply.calls().next(), texts(reply).next()) {
        (None, _) => paragraphs(reply),
        (Some(_), Some(_)) => reply.text(),
        (Some(_), None) => String::new(),
    }
}

/// What the adapter noted of the whole `response` and of its `blocks` when a reply arrived. It is null for another
/// model's reply, whose signatures this one would refuse.
pub(super) fn notes<'a>(reply: &'a Message, target: &Target<'_>) -> &'a Value {
    reply.source.details.get("replayState").filter(|_| is_own(reply, target)).unwrap_or(&Value::Null)
}

/// Whether the model that is addressed wrote this reply, and has not refused the history since.
pub(super) fn is_own(reply: &Message, target: &Target<'_>) -> bool {
    reply.source.detail("provider") == Some(&target.config.provider)
        && reply.source.detail("model") == Some(&target.config.model)
        && generation(reply) == target.generation
}

fn generation(reply: &Message) -> u64 {
    reply.source.details.get("replayState").and_then(|state| state["response"][GENERATION].as_u64()).unwrap_or(0)
}

pub(super) fn latest_generation(history: &[Node]) -> u64 {
    let latest = history.iter().rev().find(|node| node.message.role == Role::Assistant);
    latest.map_or(0, |node| generation(&node.message))
}

/// A call's arguments, if they are a JSON object. Servers refuse any others, so `{}` is sent for those.
pub(super) fn arguments(call: &ToolCall) -> Option<Map<String, Value>> {
    serde_json::from_str(&call.arguments).ok()
}

/// The same as the model wrote them, for the wires that take a string.
pub(super) fn arguments_text(call: &ToolCall) -> &str {
    if arguments(call).is_some() { call.arguments.trim() } else { "{}" }
}

/// `name` if it is up to `longest` of `[A-Za-z0-9_-]`, as ids and tool names must be. Otherwise one
/// that is, always the same and distinct from others.
pub(super) fn identifier(name: &str, longest: usize) -> Cow<'_, str> {
    let allowed = |c: &char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-');
    if (1..=longest).contains(&name.len()) && name.chars().all(|c| allowed(&c)) {
        return name.into();
    }
    let start: String = name.chars().filter(allowed).take(longest - 17).collect();
    format!("{start}_{}", fingerprint([name.as_bytes()])).into()
}

/// `id` if it is nine letters and digits, which is all that Mistral takes. Otherwise such a one, always the same.
pub(super) fn plain_id(id: &str) -> String {
    const LENGTH: usize = 9;
    if id.len() == LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return id.to_owned();
    }
    let mut hash = fingerprint([id.as_bytes()]);
    hash.split_off(hash.len() - LENGTH)
}

/// FNV-1a as 16 hex digits. Unlike the standard hasher it is the same in every release, as logs need.
pub(super) fn fingerprint<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mix = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", parts.into_iter().flatten().fold(0xcbf2_9ce4_8422_2325, mix))
}
