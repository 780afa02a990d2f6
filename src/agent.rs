//! Talking to one agent.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use troupe_messages::agent::{Agent, Agents, Delivery, OutputSchema, StructuredOutput};
use troupe_messages::content::Message;
use troupe_messages::ids::{MessageId, Seq, SessionId};
use troupe_messages::log::Event;
use troupe_messages::records::{Cause, Ending};
use troupe_messages::session::{Session, Sessions, State};
use troupe_messages::tools::schema_of;

use crate::{Error, Events, Result, Troupe};

/// An agent. The handle costs nothing to keep: an idle agent unloads, and wakes when it is next used.
#[derive(Debug, Clone)]
pub struct AgentRef {
    pub(crate) troupe: Troupe,
    id: SessionId,
    /// Makes `ask`s through clones of this handle take turns, so that each gets its own answer.
    asking: Arc<tokio::sync::Mutex<()>>,
}

/// Where a log stood before a prompt.
#[derive(Clone, Copy)]
struct Mark {
    seq: Seq,
    turn: u32,
}

impl AgentRef {
    pub(crate) fn new(troupe: Troupe, id: SessionId) -> Self {
        Self { troupe, id, asking: Arc::default() }
    }

    /// Its session's id.
    pub fn id(&self) -> &SessionId {
        &self.id
    }

    /// Prompts it, waits until it and its subagents are quiet, and gives its last words.
    /// A turn that does not complete is an [`Error::Unfinished`].
    pub async fn ask(&self, prompt: impl Into<Message>) -> Result<String> {
        let _turn = self.asking.lock().await;
        self.exchange(prompt.into(), None, last_words).await?
    }

    /// Like [`AgentRef::ask`], but the agent must answer with a `T`.
    pub async fn ask_for<T: DeserializeOwned + JsonSchema>(&self, prompt: impl Into<Message>) -> Result<T> {
        let value = self.ask_with_schema(prompt, schema_of::<T>()).await?;
        serde_path_to_error::deserialize(value).map_err(|error| Error::NoResult(error.to_string()))
    }

    /// Like [`AgentRef::ask_for`], with a JSON Schema that is only known at run time.
    pub async fn ask_with_schema(&self, prompt: impl Into<Message>, schema: Value) -> Result<Value> {
        let _turn = self.asking.lock().await;
        let given = |state: &State, mark: Option<Mark>| {
            let text = last_words(state, mark)?;
            let given = state.events::<StructuredOutput>().last();
            let given = given.filter(|event| mark.is_none_or(|mark| event.seq >= mark.seq));
            let output = given.and_then(Event::parse::<StructuredOutput>);
            output.map(|output| output.value).ok_or_else(|| Error::NoResult(format!("it said {text:?}")))
        };
        self.exchange(prompt.into(), Some(schema), given).await?
    }

    /// Queues a message as a turn of its own, and returns once it is on disk.
    /// A message whose id the agent has seen before is dropped, so a resend is harmless.
    pub async fn prompt(&self, message: impl Into<Message>) -> Result<MessageId> {
        self.send(Delivery::Followup, message.into()).await
    }

    /// Like [`AgentRef::prompt`], but a running turn takes the message at its next step.
    pub async fn steer(&self, message: impl Into<Message>) -> Result<MessageId> {
        self.send(Delivery::Steer, message.into()).await
    }

    /// Like [`AgentRef::steer`], but an idle agent stays idle.
    pub async fn inject(&self, message: impl Into<Message>) -> Result<MessageId> {
        self.send(Delivery::Inject, message.into()).await
    }

    /// Waits until it and its subagents are quiet, and gives its last words, as [`AgentRef::ask`] does.
    pub async fn reply(&self) -> Result<String> {
        self.settled(|state| last_words(state, None)).await?
    }

    /// Waits until neither it nor any subagent is running or has work under way.
    pub async fn quiet(&self) -> Result<()> {
        if let Some(agent) = self.loaded().await? {
            agent.quiet().await;
        }
        Ok(())
    }

    /// Ends the running turn and drops the queued input, in subagents too, and waits until they have stopped.
    pub async fn cancel(&self) -> Result<()> {
        if let Some(agent) = self.loaded().await? {
            agent.cancel(Cause::user());
            agent.quiet().await;
        }
        Ok(())
    }

    /// Unloads it and its subagents, and lets go of their logs. A running turn stays open, to be continued.
    pub async fn close(&self) -> Result<()> {
        if let Some(agent) = self.loaded().await? {
            agent.close().await;
        }
        Ok(())
    }

    /// Its own log events from now on.
    pub fn events(&self) -> Events {
        self.troupe.hub().subscribe(self.troupe.ctx(), Some(self.id.clone()))
    }

    /// Its stored events, starting at `from`.
    pub async fn log(&self, from: Seq) -> Result<Vec<Event>> {
        if let Some(agent) = self.loaded().await? {
            agent.session().sync().await?;
        }
        Ok(self.troupe.service::<dyn Sessions>().await?.read(&self.id, from).await?)
    }

    /// The agent as plugins see it, loaded if need be: its scope, its children and the state of its session.
    pub async fn load(&self) -> Result<Agent> {
        Ok(self.troupe.service::<dyn Agents>().await?.wake(&self.id).await?)
    }

    async fn loaded(&self) -> Result<Option<Agent>> {
        Ok(self.troupe.service::<dyn Agents>().await?.get(&self.id))
    }

    async fn send(&self, delivery: Delivery, message: Message) -> Result<MessageId> {
        Ok(self.troupe.service::<dyn Agents>().await?.send(&self.id, delivery, message).await?)
    }

    async fn exchange<T>(
        &self,
        prompt: Message,
        schema: Option<Value>,
        read: impl FnOnce(&State, Option<Mark>) -> T,
    ) -> Result<T> {
        let agent = self.load().await?;
        let _loaded = agent.pin();
        let session = agent.session();
        // Also without a schema: a typed ask that was dropped half-way has left its own behind.
        require(&session, schema).await?;
        let mark = {
            let state = session.state();
            // A resend starts no turn, so the answer that is there stands.
            (!state.seen.contains(&prompt.id)).then(|| Mark { seq: state.next_seq, turn: state.at.turn })
        };
        self.prompt(prompt).await?;
        let answer = self.settled(|state| read(state, mark)).await;
        // This fails only if the agent has been closed, which must not hide how its turn went.
        let _ = require(&session, None).await;
        answer
    }

    pub(crate) async fn settled<T>(&self, read: impl FnOnce(&State) -> T) -> Result<T> {
        match self.loaded().await? {
            Some(agent) => {
                agent.quiet().await;
                Ok(read(&agent.session().state()))
            }
            None => Ok(read(&self.troupe.service::<dyn Sessions>().await?.inspect(&self.id, None).await?)),
        }
    }
}

/// Makes `schema` the one that the agent's answers must fit, unless it is already.
async fn require(session: &Session, schema: Option<Value>) -> Result<()> {
    let present = session.state().own::<OutputSchema>().next_back().and_then(|record| record.schema);
    if present != schema {
        session.append(OutputSchema::new(schema)).await?;
    }
    Ok(())
}

/// The newest text since `mark`, or without one since the last prompt, if the last turn completed.
fn last_words(state: &State, mark: Option<Mark>) -> Result<String> {
    let prompt = || state.history.iter().rfind(|node| node.message.source.kind == "user").map(|node| node.seq);
    let since = mark.map(|mark| mark.seq).or_else(prompt).unwrap_or_default();
    let text = state.last_words(since).unwrap_or_default();
    let ending = match &state.ending {
        _ if state.has_work() => Ending::Interrupted,
        // A cancel took the prompt out of the inbox before its turn began.
        _ if mark.is_some_and(|mark| mark.turn == state.at.turn) => Ending::Aborted { reason: Cause::user() },
        None | Some(Ending::Completed) => return Ok(text),
        Some(ending) => ending.clone(),
    };
    Err(Error::Unfinished { ending, text })
}
