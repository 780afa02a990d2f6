//! A plugin as a model adapter, and requests and replies as they cross the bridge.

use std::time::Duration;

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use troupe_kernel::Fault;
use troupe_messages::content::{Block, ToolCall};
use troupe_messages::ids::CallId;
use troupe_messages::llm::{Adapter, BlockType, Chunk, Chunks, Failure, Finish, FinishKind, Request, Usage, code};

use super::client::{Client, Exchange};
use super::rpc::Step;
use super::{agent_json, read};

/// The longest silence between two pieces of a reply.
const IDLE_LIMIT: Duration = Duration::from_secs(300);
const FAILED: &str = "PLUGIN_FAILED";

pub(super) struct PluginAdapter(pub(super) Client);

/// A whole reply, or what is left of it after its deltas.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Reply {
    text: String,
    tool_calls: Vec<ReplyCall>,
    usage: Usage,
    max_tokens: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ReplyCall {
    id: Option<CallId>,
    name: String,
    /// An object, or its JSON as text.
    arguments: Value,
}

pub(super) fn request_json(request: &Request) -> Value {
    json!({
        "agent": request.agent.as_ref().map(agent_json),
        "config": request.config,
        "system": request.system.as_ref().map(|system| system.text()),
        "messages": request.history.iter().map(|node| &node.message).collect::<Vec<_>>(),
        "tools": request.tools,
    })
}

impl Reply {
    pub(super) fn read(answer: Value) -> Result<Self, Fault> {
        match answer {
            Value::String(text) => Ok(Self { text, ..Self::default() }),
            other => Ok(read::<Option<Self>>("the reply", other)?.unwrap_or_default()),
        }
    }

    /// What `chunks` add up to, or their failure.
    pub(super) fn to_json(chunks: &[Result<Chunk, Failure>]) -> Value {
        let mut reply = Self::default();
        for chunk in chunks {
            match chunk {
                Err(failure) => return json!({ "failure": failure }),
                Ok(Chunk::BlockEnd { block: Block::Text { text }, .. }) => reply.text.push_str(text),
                Ok(Chunk::BlockEnd { block: Block::ToolCall(call), .. }) => reply.tool_calls.push(ReplyCall {
                    id: Some(call.id.clone()),
                    name: call.name.clone(),
                    arguments: call.arguments.clone().into(),
                }),
                Ok(Chunk::Usage { usage }) => reply.usage = *usage,
                Ok(Chunk::Finish { reason, .. }) => reply.max_tokens = reason.kind == FinishKind::MaxTokens,
                Ok(_) => {}
            }
        }
        json!(reply)
    }

    /// The chunks that end a reply of which `streamed` has gone out.
    pub(super) fn chunks(self, mut streamed: String) -> Vec<Result<Chunk, Failure>> {
        let mut chunks = delta(&mut streamed, self.text);
        let first_call = u32::from(!streamed.is_empty());
        chunks.extend((!streamed.is_empty()).then(|| Chunk::BlockEnd { index: 0, block: Block::text(streamed) }));
        let kind = match (self.max_tokens, self.tool_calls.is_empty()) {
            (true, _) => FinishKind::MaxTokens,
            (false, true) => FinishKind::Stop,
            (false, false) => FinishKind::ToolCalls,
        };
        for (index, ReplyCall { id, name, arguments }) in (first_call..).zip(self.tool_calls) {
            let arguments = arguments.as_str().map_or_else(|| arguments.to_string(), str::to_owned);
            let call = ToolCall::new(id.unwrap_or_else(CallId::random), name, arguments);
            chunks.push(Chunk::BlockStart { index, block_type: BlockType::ToolCall });
            chunks.push(Chunk::ToolCallDelta {
                index,
                id: call.id.clone(),
                name: Some(call.name.clone()),
                arguments_delta: call.arguments.clone(),
            });
            chunks.push(Chunk::BlockEnd { index, block: Block::ToolCall(call) });
        }
        let mut usage = Usage::default();
        usage += self.usage; // Works out the total.
        chunks.extend([Chunk::Usage { usage }, Chunk::Finish { reason: Finish::new(kind), replay_state: None }]);
        chunks.into_iter().map(Ok).collect()
    }
}

fn delta(streamed: &mut String, text: String) -> Vec<Chunk> {
    if text.is_empty() {
        return Vec::new();
    }
    let start = streamed.is_empty().then_some(Chunk::BlockStart { index: 0, block_type: BlockType::Text });
    streamed.push_str(&text);
    start.into_iter().chain([Chunk::TextDelta { index: 0, text }]).collect()
}

impl Adapter for PluginAdapter {
    fn stream(&self, request: Request) -> Chunks {
        let exchange = self.0.begin("model/stream", &request_json(&request), request.agent.as_ref(), IDLE_LIMIT);
        stream::unfold(Some((exchange, String::new())), advance).flat_map(stream::iter).boxed()
    }
}

type Progress = Option<(Exchange, String)>;

async fn advance(progress: Progress) -> Option<(Vec<Result<Chunk, Failure>>, Progress)> {
    let (mut exchange, mut streamed) = progress?;
    let failure = match exchange.step().await {
        Ok(Step::Callback(callback)) => {
            let mut chunks = Vec::new();
            match callback.params["text"].as_str() {
                Some(text) if callback.method == "model/delta" => {
                    chunks = delta(&mut streamed, text.to_owned());
                    callback.answer(Ok(Value::Null));
                }
                _ => callback.refuse(),
            }
            return Some((chunks.into_iter().map(Ok).collect(), Some((exchange, streamed))));
        }
        Ok(Step::Done(Ok(answer))) => match Reply::read(answer) {
            Ok(reply) => return Some((reply.chunks(streamed), None)),
            Err(fault) => Failure::new(FAILED, fault.to_string()),
        },
        Ok(Step::Done(Err(error))) => Failure::new(error.code().unwrap_or(FAILED), error.to_string()),
        // The plugin is on its way back, so the attempt is worth repeating.
        Err(gone) => Failure::new(code::TRANSPORT, gone.to_string()),
    };
    Some((vec![Err(failure)], None))
}
