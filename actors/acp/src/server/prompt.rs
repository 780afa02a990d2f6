//! `session/prompt` and `session/cancel`.

use std::sync::Arc;

use agent_client_protocol::Result;
use agent_client_protocol::v1::Responder;
use agent_client_protocol::v1::schema::{
    ContentBlock, ContentChunk, EmbeddedResourceResource, PromptRequest, PromptResponse, SessionUpdate, StopReason,
};
use serde_json::json;
use tokio_util::sync::CancellationToken;
use troupe_kernel::describe;
use troupe_messages::agent::{Agent, Guard};
use troupe_messages::attachments::Attachments;
use troupe_messages::command::{Command, Commands};
use troupe_messages::content::{Block, Message, Role, Source};
use troupe_messages::ids::SessionId;
use troupe_messages::records::{Cause, Ending};

use super::{Server, failed, invalid, json, ours};

/// A prompt that has been taken on.
struct Admitted {
    agent: Agent,
    _loaded: Guard,
    cancel: CancellationToken,
    /// The last turn before it.
    turn: u32,
    /// Its line, if it is a slash command.
    command: Option<String>,
}

impl Server {
    /// Returns once the prompt is stored, and responds when all its work has ended.
    pub(super) async fn prompt(self: &Arc<Self>, request: PromptRequest, responder: Responder) {
        let admitted = match self.take_on(request).await {
            Ok(admitted) => admitted,
            Err(error) => return drop(responder.respond_with_error(error)),
        };
        let server = self.clone();
        self.ctx.detach(async move {
            let (id, withdrawn) = (admitted.agent.id(), responder.cancellation());
            let watch = async {
                withdrawn.cancelled().await;
                server.cancel(id);
                std::future::pending().await
            };
            let outcome = tokio::select! {
                outcome = server.see_through(&admitted) => outcome,
                never = watch => never,
            };
            if let Some(open) = server.open.lock().get_mut(id) {
                open.prompt.take_if(|cancel| *cancel == admitted.cancel);
            }
            let _ = responder.respond_with_result(outcome.map(PromptResponse::new).and_then(json));
        });
    }

    async fn take_on(&self, request: PromptRequest) -> Result<Admitted> {
        let id = ours(&request.session_id);
        let agent = self.agent(&id).await?;
        if self.open.lock().get(&id).is_some_and(|open| open.prompt.is_some()) {
            return Err(invalid(format!("session {id} is answering another prompt; wait for it, or cancel it")));
        }
        let message = self.message(request.prompt).await?;
        let text = message.text();
        let name = text.trim().strip_prefix('/').and_then(|line| line.split_whitespace().next());
        let is_command =
            name.is_some_and(|name| agent.ctx().entries::<Command>().named(&name.to_lowercase()).is_some());
        let (_loaded, turn, cancel) = (agent.pin(), agent.session().state().at.turn, CancellationToken::new());
        if !is_command {
            agent.followup(message).await.map_err(failed)?;
        }
        if let Some(open) = self.open.lock().get_mut(&id) {
            open.prompt = Some(cancel.clone());
        }
        Ok(Admitted { agent, _loaded, cancel, turn, command: is_command.then_some(text) })
    }

    async fn message(&self, prompt: Vec<ContentBlock>) -> Result<Message> {
        let (mut said, mut images) = (String::new(), Vec::new());
        for block in prompt {
            match block {
                ContentBlock::Image(image) => images.push(json!({"type": "image", "data": image.data})),
                other => said += &text(other)?,
            }
        }
        let mut blocks = Vec::from_iter((!said.trim().is_empty()).then(|| Block::text(said)));
        if !images.is_empty() {
            let attachments =
                self.ctx.service::<dyn Attachments>().map_err(|_| invalid("this profile takes no images"))?;
            let images = serde_json::from_value(images.into()).map_err(failed)?;
            blocks.extend(attachments.admit(images).await.map_err(|error| invalid(error.message))?);
        }
        if blocks.is_empty() {
            return Err(invalid("the prompt is empty"));
        }
        Ok(Message::new(Role::User, blocks, Source::new("user")))
    }

    async fn see_through(&self, Admitted { agent, cancel, turn, command, .. }: &Admitted) -> Result<StopReason> {
        if let Some(line) = command {
            let commands = self.ctx.await_service::<dyn Commands>().await.map_err(failed)?;
            if let Some(Some(outcome)) = cancel.run_until_cancelled(commands.run(agent, line)).await {
                let said = outcome.unwrap_or_else(|fault| describe(&*fault)) + "\n\n";
                self.feed.send(agent.id(), SessionUpdate::AgentMessageChunk(ContentChunk::new(said.into())));
            }
        }
        agent.quiet().await;
        // Every update must be out before the response. A session that was closed has sent its events already.
        let _ = agent.session().sync().await;
        self.ctx.drain().await;
        let session = agent.session();
        let state = session.state();
        match state.ending.as_ref().filter(|_| state.at.turn > *turn) {
            _ if cancel.is_cancelled() => Ok(StopReason::Cancelled),
            _ if state.open.is_some() && !agent.is_running() => {
                Err(failed("the session was closed in the middle of its turn"))
            }
            None | Some(Ending::Completed) => Ok(StopReason::EndTurn),
            Some(Ending::MaxTokens) => Ok(StopReason::MaxTokens),
            Some(Ending::Aborted { .. }) => Ok(StopReason::Cancelled),
            Some(Ending::Budget { .. }) => Ok(StopReason::MaxTurnRequests),
            Some(Ending::Blocked) => Ok(StopReason::Refusal),
            Some(other) => Err(failed(other.to_string())),
        }
    }

    pub(super) fn cancel(&self, id: &SessionId) {
        let Some(prompt) = self.open.lock().get(id).map(|open| open.prompt.clone()) else { return };
        prompt.inspect(CancellationToken::cancel);
        self.feed.agent(id).inspect(|agent| agent.cancel(Cause::user()));
    }
}

/// A block as the model reads it.
fn text(block: ContentBlock) -> Result<String> {
    match block {
        ContentBlock::Text(block) => Ok(block.text),
        ContentBlock::ResourceLink(link) => Ok(format!("[{}]({})", link.name, link.uri)),
        ContentBlock::Resource(embedded) => match embedded.resource {
            EmbeddedResourceResource::TextResourceContents(file) => {
                Ok(format!("\n<resource uri={:?}>\n{}\n</resource>\n", file.uri, file.text))
            }
            _ => Err(invalid("an embedded resource must be text; send a link to a binary file")),
        },
        _ => Err(invalid("a prompt cannot hold audio")),
    }
}
