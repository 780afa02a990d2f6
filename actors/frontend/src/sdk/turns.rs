//! The methods that give an agent work, stop it, and wait for it.

use futures::FutureExt;
use serde_json::{Value, json};
use troupe_messages::agent::{Agent, Agents, Delivery, StructuredOutput};
use troupe_messages::attachments::Attachments;
use troupe_messages::command::Commands;
use troupe_messages::content::{Block, Message, Role, Source};
use troupe_messages::ids::SessionId;
use troupe_messages::records::Cause;
use troupe_messages::session::State;

use super::error::{Code, Result, refused};
use super::server::{Answer, Server, encode, not_open};
use super::sessions::{make, open_or_make};
use super::settings::Settings;
use super::wire::Params;
use crate::work::persons_run;

const KEY_LIMIT: usize = 256;

pub(super) async fn prompt(server: &Server, mut params: Params) -> Result<Answer> {
    let (id, message): (SessionId, _) = (params.required("sessionId")?, message(server, &mut params).await?);
    let settings = Settings::take(server, &mut params).await?;
    if !server.open.contains(&id) {
        let _place = server.starting.acquire().await;
        make(server, id.clone(), None, settings).await?;
        return deliver(server, &id, Delivery::Followup, message).await;
    }
    if settings != Settings::default() {
        let agent = server.agent(&id).await?;
        // A resend must not put back settings that have changed since.
        if !agent.session().state().seen.contains(&message.id) {
            settings.apply(server, agent).await?;
        }
    }
    deliver(server, &id, Delivery::Followup, message).await
}

pub(super) async fn steer(server: &Server, params: Params) -> Result<Answer> {
    interject(server, Delivery::Steer, params).await
}

pub(super) async fn inject(server: &Server, params: Params) -> Result<Answer> {
    interject(server, Delivery::Inject, params).await
}

async fn interject(server: &Server, delivery: Delivery, mut params: Params) -> Result<Answer> {
    let (id, message): (SessionId, _) = (params.required("sessionId")?, message(server, &mut params).await?);
    params.finish()?;
    if !server.open.contains(&id) {
        return Err(not_open(&id));
    }
    deliver(server, &id, delivery, message).await
}

async fn deliver(server: &Server, id: &SessionId, delivery: Delivery, message: Message) -> Result<Answer> {
    let agents = server.agents().await?;
    let duplicate = agents.wake(id).await?.session().state().seen.contains(&message.id);
    let message_id = agents.send(id, delivery, message).await?;
    Answer::of(if duplicate {
        json!({"messageId": message_id, "duplicate": true})
    } else {
        json!({"messageId": message_id})
    })
}

/// The message of a request. Its id comes from the idempotency key, which the inbox then takes only once.
async fn message(server: &Server, params: &mut Params) -> Result<Message> {
    let mut blocks: Vec<Block> = params.required("contentBlocks")?;
    if blocks.is_empty() {
        let expected = r#"`contentBlocks` must be one or more of {"type": "text", "text": "…"}"#;
        return Err(Code::InvalidParams.because(expected));
    }
    if !blocks.iter().all(|block| matches!(block, Block::Text { .. })) {
        let admitted = server.ctx.await_service::<dyn Attachments>().await?.admit(blocks).await;
        blocks =
            admitted.map_err(|error| Code::InvalidParams.because(format!("`contentBlocks`: {}", error.message)))?;
    }
    let message = Message::new(Role::User, blocks, Source::new("user"));
    match params.optional::<String>("idempotencyKey")? {
        Some(key) if key.is_empty() || key.len() > KEY_LIMIT => {
            Err(Code::InvalidParams.because(format!("`idempotencyKey` must have 1 to {KEY_LIMIT} bytes")))
        }
        Some(key) => Ok(message.with_id(format!("key-{key}"))),
        None => Ok(message),
    }
}

pub(super) async fn cancel(server: &Server, mut params: Params) -> Result<Answer> {
    let id = params.required("sessionId")?;
    params.finish()?;
    server.agent(&id).await?.cancel(Cause::user());
    Answer::done()
}

/// Answers once the session and all below it are quiet.
pub(super) async fn wait(server: &Server, mut params: Params) -> Result<Answer> {
    let id = params.required("sessionId")?;
    params.finish()?;
    Ok(once_quiet(server, server.agent(&id).await?, |state| {
        let text = state.last_words(0).unwrap_or_default();
        let mut result = json!({"reason": state.ending, "text": text, "usage": state.usage});
        if let Some(output) = state.latest::<StructuredOutput>().filter(|output| output.turn == state.at.turn) {
            result["value"] = output.value;
        }
        if let Some((_, report)) = persons_run(state) {
            result["workflow"] = json!(report?);
        }
        state.open.is_none().then_some(result)
    }))
}

/// Answers with what `read` finds once the tree is quiet and its events are sent. It finds nothing if
/// the session was closed with the work still open.
pub(super) fn once_quiet(
    server: &Server,
    mut agent: Agent,
    read: impl Fn(&State) -> Option<Value> + Send + 'static,
) -> Answer {
    let (loaded, ctx) = (agent.pin(), server.ctx.clone());
    let outcome = async move {
        let found = loop {
            agent.quiet().await;
            let found = read(&agent.session().state());
            // A later prompt may have opened a turn in the meantime.
            let current = ctx.service::<dyn Agents>()?.get(agent.id());
            match current.filter(|current| found.is_none() && current.is_running()) {
                Some(current) => agent = current,
                None => break found,
            }
        };
        // A session that was closed has stored and broadcast everything already.
        let _ = agent.session().sync().await;
        ctx.drain().await;
        drop(loaded);
        let unfinished = || format!("session {} stopped with work unfinished; resume it with `continue`", agent.id());
        encode(found.ok_or_else(|| Code::NotOpen.because(unfinished()))?)
    };
    Answer::Later(outcome.boxed())
}

pub(super) async fn command(server: &Server, mut params: Params) -> Result<Answer> {
    let (id, line): (SessionId, String) = (params.required("sessionId")?, params.required("line")?);
    params.finish()?;
    let commands = server.ctx.service::<dyn Commands>()?;
    let agent = open_or_make(server, id.clone()).await?;
    let _loaded = agent.pin();
    server.commanding.lock().insert(id.clone());
    let outcome = commands.run(&agent, &line).await;
    server.commanding.lock().remove(&id);
    let unknown = || Code::InvalidParams.because("`line` names no command; `session/commands` lists them");
    let text = outcome.ok_or_else(unknown)?.map_err(refused)?;
    agent.session().sync().await?;
    Answer::of(json!({"text": text}))
}
