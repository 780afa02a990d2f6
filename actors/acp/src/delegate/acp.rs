//! Any agent that speaks version 1 of the Agent Client Protocol on its standard streams.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::pin::pin;

use agent_client_protocol::schema::ProtocolVersion;
use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::{
    CancelNotification, ContentBlock, ContentChunk, InitializeRequest, NewSessionRequest, PermissionOption,
    PermissionOptionKind, PromptRequest, RequestPermissionOutcome, RequestPermissionRequest, RequestPermissionResponse,
    SelectedPermissionOutcome, SessionNotification, SessionUpdate, StopReason,
};
use agent_client_protocol::{
    Agent, Client, Error, Lines, UntypedMessage, is_incoming_transport_closed, on_receive_notification,
    on_receive_request,
};
use async_trait::async_trait;
use futures::{TryStreamExt, sink, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::host::Host;
use troupe_messages::llm::FinishKind;

use super::reply::{ChunkSender, Reply};
use super::{Program, Protocol, Task};

/// Delegates to an ACP agent.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct AcpAgent {
    /// The name that tools ask for. Default: `acp`.
    provider_name: Option<String>,
    /// A path, or a name on `PATH`.
    command: PathBuf,
    /// Its arguments.
    #[serde(default)]
    args: Vec<String>,
    /// Where it works. Default: where the child would.
    cwd: Option<PathBuf>,
    /// The answer to each of its requests for permission. Default: `reject`.
    #[serde(default)]
    permission: Permission,
    /// Variables for it. It inherits no key.
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// Where it keeps its own state. It may write there, besides where its parent may.
    #[serde(default)]
    state_directories: Vec<PathBuf>,
    /// How long it gets to end once its input is closed. Default: 6000.
    dispose_eof_grace_ms: Option<u64>,
    /// How long it then gets between SIGTERM and SIGKILL. Default: 3000.
    dispose_grace_ms: Option<u64>,
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Permission {
    #[default]
    Reject,
    Allow,
}

impl Plugin for AcpAgent {
    const NAME: &'static str = "subagent-acp";
    const INJECT: &'static [&'static str] = &[Host::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let host = ctx.service::<Host>()?;
        let absolute = |path: PathBuf| host.path(&path).unwrap_or_else(|_| host.cwd.join(path));
        Program {
            name: self.provider_name.unwrap_or_else(|| "acp".into()),
            command: self.command,
            args: self.args,
            env: self.env,
            cwd: self.cwd.map(absolute),
            state: self.state_directories.into_iter().map(absolute).collect(),
            eof_grace_ms: self.dispose_eof_grace_ms,
            signal_grace_ms: self.dispose_grace_ms,
            protocol: Box::new(self.permission),
        }
        .register(&ctx)
    }
}

#[async_trait(?Send)]
impl Protocol for Permission {
    async fn run(&self, task: Task, reply: &mut Reply) -> Result<Option<FinishKind>, Fault> {
        let Task { prompt, directory, input, mut output } = task;
        let outgoing = sink::unfold(input, async |mut input, line: String| {
            input.write(&(line + "\n")).await;
            Ok(input)
        });
        let incoming = stream::poll_fn(move |context| output.poll_recv(context)).map_ok(|object| object.to_string());
        let chunks = reply.chunks.clone();
        let client = Client
            .v1()
            .on_receive_notification(
                async |notification: SessionNotification, _| pass_on(notification.update, reply).await,
                on_receive_notification!(),
            )
            .on_receive_request(
                async |request: RequestPermissionRequest, responder, _| {
                    responder.respond(self.choose(&request.options))
                },
                on_receive_request!(),
            )
            // Otherwise a request that names a session would wait for a handler of that session.
            .on_receive_request(
                async |_: UntypedMessage, responder, _| responder.respond_with_error(Error::method_not_found()),
                on_receive_request!(),
            );
        let ask = async |agent| ask(agent, directory, prompt, chunks).await;
        match client.connect_with(Lines::new(outgoing, incoming), ask).await {
            Ok(StopReason::EndTurn) => Ok(Some(FinishKind::Stop)),
            Ok(StopReason::MaxTokens) => Ok(Some(FinishKind::MaxTokens)),
            Ok(other) => Err(format!("it stopped with {}", serde_json::to_string(&other)?).into()),
            Err(error) if is_incoming_transport_closed(&error) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

async fn ask(
    agent: ConnectionTo<Agent>,
    directory: PathBuf,
    prompt: String,
    chunks: ChunkSender,
) -> Result<StopReason, Error> {
    let version = agent.send_request(InitializeRequest::new(ProtocolVersion::V1)).block_task().await?.protocol_version;
    if version != ProtocolVersion::V1 {
        return Err(Error::invalid_request().data(format!("it speaks ACP version {version}, and troupe speaks 1")));
    }
    let session = agent.send_request(NewSessionRequest::new(directory)).block_task().await?.session_id;
    if chunks.is_closed() {
        return Ok(StopReason::Cancelled);
    }
    let mut answer = pin!(agent.send_request(PromptRequest::new(session.clone(), vec![prompt.into()])).block_task());
    tokio::select! {
        answer = &mut answer => return Ok(answer?.stop_reason),
        () = chunks.closed() => agent.send_notification(CancelNotification::new(session))?,
    }
    Ok(answer.await?.stop_reason)
}

async fn pass_on(update: SessionUpdate, reply: &mut Reply) -> Result<(), Error> {
    match update {
        SessionUpdate::AgentMessageChunk(ContentChunk { content: ContentBlock::Text(content), .. }) => {
            reply.add_text(&content.text).await;
        }
        SessionUpdate::ToolCall(call) => reply.log_tool_use(&call.title).await.map_err(Error::into_internal_error)?,
        _ => {}
    }
    Ok(())
}

impl Permission {
    fn choose(self, options: &[PermissionOption]) -> RequestPermissionResponse {
        let kinds = match self {
            Self::Allow => [PermissionOptionKind::AllowOnce, PermissionOptionKind::AllowAlways],
            Self::Reject => [PermissionOptionKind::RejectOnce, PermissionOptionKind::RejectAlways],
        };
        RequestPermissionResponse::new(match kinds.iter().find_map(|kind| options.iter().find(|it| it.kind == *kind)) {
            Some(option) => {
                RequestPermissionOutcome::Selected(SelectedPermissionOutcome::new(option.option_id.clone()))
            }
            None => RequestPermissionOutcome::Cancelled,
        })
    }
}
