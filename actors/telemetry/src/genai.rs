//! The attributes of OpenTelemetry's conventions for generative AI.

use opentelemetry::trace::Status;
use opentelemetry::{Array, Context, StringValue};
use serde_json::{Value, json};
use tracing::{Dispatch, Span, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use troupe_messages::content::{Block, Message, Role};
use troupe_messages::llm::{Chunk, Failure, FinishKind, Request, Usage};
use troupe_messages::records::Ending;

/// The most of one text that a span holds.
const MAX_TEXT_BYTES: usize = 16 << 10;

/// Whether what users, models and tools have said may leave the machine.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    Withheld,
    Captured,
}

impl Content {
    pub(crate) fn record(self, span: &Span, key: &'static str, text: impl FnOnce() -> String) {
        if self == Self::Captured {
            span.set_attribute(key, text());
        }
    }

    /// An error's text may quote content, so only its code is always sent.
    pub(crate) fn fail(self, span: &Span, code: &str, text: &str) {
        span.set_attribute("error.type", code.to_owned());
        span.set_status(Status::error(if self == Self::Captured { cut(text) } else { code }.to_owned()));
    }

    pub(crate) fn end_turn(self, span: &Span, ending: &Ending) {
        span.set_attribute("troupe.turn.ending", ending.kind());
        match ending {
            Ending::Completed => {}
            Ending::Error { error } | Ending::Budget { error } => self.fail(span, &error.code, &error.message),
            other => self.fail(span, other.kind(), &other.to_string()),
        }
    }
}

/// Opens spans with the plugin's own subscriber.
#[derive(Clone)]
pub(crate) struct Tracer {
    pub(crate) dispatch: Dispatch,
    pub(crate) content: Content,
}

impl Tracer {
    /// Parents are set by context: a span that held its parent would close it through the host's subscriber.
    pub(crate) fn open(&self, parent: Option<Context>, make: impl FnOnce() -> Span) -> Span {
        let span = tracing::dispatcher::with_default(&self.dispatch, make);
        let _ = span.set_parent(parent.unwrap_or_default());
        span.context(); // Starts its clock.
        span
    }
}

pub(crate) fn cut(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_TEXT_BYTES)]
}

/// The conventions' name for one of our routes.
pub(crate) fn provider_name(route: &str) -> &str {
    if route == "deepseek-official" { "deepseek" } else { route }
}

/// One attempt at a model request. Dropping it ends the span.
pub(crate) struct RequestSpan {
    span: Span,
    content: Content,
    reply: Vec<Value>,
    usage: Option<Usage>,
    ended: bool,
}

impl RequestSpan {
    pub(crate) fn new(tracer: &Tracer, parent: Option<Context>, request: &Request) -> Self {
        let config = &request.config;
        let content = tracer.content;
        let span = tracer.open(parent, || {
            info_span!(
                parent: None, "request", otel.name = format!("chat {}", config.model), otel.kind = "client",
                gen_ai.operation.name = "chat", gen_ai.provider.name = provider_name(&config.provider),
                gen_ai.request.model = config.model,
                gen_ai.conversation.id = request.agent.as_ref().map(|agent| agent.id().as_str()),
            )
        });
        if let Some(limit) = config.max_tokens {
            span.set_attribute("gen_ai.request.max_tokens", count(limit));
        }
        content.record(&span, "gen_ai.input.messages", || {
            // Only what is new since the last reply, or a long session's traces would grow quadratically.
            let history = &request.history;
            let start =
                history.iter().rposition(|node| node.message.role == Role::Assistant).map_or(0, |last| last + 1);
            Value::from_iter(history[start..].iter().map(|node| message(&node.message))).to_string()
        });
        Self { span, content, reply: Vec::new(), usage: None, ended: false }
    }

    pub(crate) fn observe(&mut self, chunk: &Result<Chunk, Failure>) {
        let span = &self.span;
        match chunk {
            Ok(Chunk::BlockEnd { block, .. }) if self.content == Content::Captured => self.reply.extend(part(block)),
            Ok(Chunk::Usage { usage }) => self.usage = Some(*usage),
            Ok(Chunk::Finish { reason, .. }) => {
                let reason = match reason.kind {
                    FinishKind::ToolCalls => "tool_call",
                    FinishKind::MaxTokens => "length",
                    _ => "stop",
                };
                let reasons = Array::from(vec![StringValue::from(reason)]);
                span.set_attribute("gen_ai.response.finish_reasons", opentelemetry::Value::Array(reasons));
                self.content.record(span, "gen_ai.output.messages", || {
                    json!([{"role": "assistant", "parts": self.reply, "finish_reason": reason}]).to_string()
                });
                self.ended = true;
            }
            Err(failure) => {
                self.content.fail(span, &failure.code, &failure.message);
                self.ended = true;
            }
            Ok(_) => {}
        }
    }
}

impl Drop for RequestSpan {
    fn drop(&mut self) {
        if let Some(usage) = self.usage {
            // The conventions count cached tokens as input too.
            self.span.set_attribute("gen_ai.usage.input_tokens", count(usage.prompt_tokens()));
            self.span.set_attribute("gen_ai.usage.output_tokens", count(usage.output_tokens));
            self.span.set_attribute("gen_ai.usage.cache_read.input_tokens", count(usage.cache_read_tokens));
            self.span.set_attribute("gen_ai.usage.cache_creation.input_tokens", count(usage.cache_write_tokens));
        }
        if !self.ended {
            self.content.fail(&self.span, "ABORTED", "the request was given up");
        }
    }
}

fn count(tokens: u64) -> i64 {
    tokens.try_into().unwrap_or(i64::MAX)
}

fn message(message: &Message) -> Value {
    let parts = match &message.tool_call_id {
        Some(id) => vec![json!({"type": "tool_call_response", "id": id, "response": cut(&message.text())})],
        None => message.content.iter().filter_map(part).collect(),
    };
    json!({"role": message.role, "parts": parts})
}

fn part(block: &Block) -> Option<Value> {
    Some(match block {
        Block::Text { text } => json!({"type": "text", "content": cut(text)}),
        Block::Reasoning { text } => json!({"type": "reasoning", "content": cut(text)}),
        Block::ToolCall(call) => {
            json!({"type": "tool_call", "id": call.id, "name": call.name, "arguments": cut(&call.arguments)})
        }
        _ => return None,
    })
}
