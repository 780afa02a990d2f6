//! The ways to get an agent: create, fork, resume and continue.

use std::path::PathBuf;
use std::time::Duration;

use troupe_client::{BudgetChange, Model, OpenOptions, Settings};
use troupe_messages::agent::Resume;
use troupe_messages::budget::Budget;
use troupe_messages::ids::SessionId;

use crate::{AgentRef, Error, Result, Troupe};

/// An agent's settings. What is left unset comes from the stored session, or else from the profile.
#[must_use]
pub struct AgentBuilder {
    troupe: Troupe,
    id: Option<SessionId>,
    workspace: Option<PathBuf>,
    model: Option<String>,
    preset: Option<String>,
    budget: Budget,
}

impl Troupe {
    /// Describes an agent, to be created, forked or resumed.
    pub fn agent(&self) -> AgentBuilder {
        let budget = Budget::default();
        AgentBuilder { troupe: self.clone(), id: None, workspace: None, model: None, preset: None, budget }
    }
}

impl AgentBuilder {
    /// The id of a new or forked session. Default: a random one.
    pub fn id(self, id: impl Into<SessionId>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// The root of a new or forked agent's sandbox.
    pub fn workspace(self, directory: impl Into<PathBuf>) -> Self {
        Self { workspace: Some(directory.into()), ..self }
    }

    /// The preset of a new agent, such as `minimal`.
    pub fn preset(self, name: impl Into<String>) -> Self {
        Self { preset: Some(name.into()), ..self }
    }

    /// Its model from now on, as `provider/model`.
    pub fn model(self, name: impl Into<String>) -> Self {
        Self { model: Some(name.into()), ..self }
    }

    /// The most tokens that it and its subagents may use in all.
    pub fn max_tokens(mut self, tokens: u64) -> Self {
        self.budget.max_tokens = Some(tokens);
        self
    }

    /// The most US dollars that they may spend in all.
    pub fn max_cost(mut self, dollars: f64) -> Self {
        self.budget.max_cost = Some(dollars);
        self
    }

    /// The most model requests that they may make in all.
    pub fn max_steps(mut self, steps: u64) -> Self {
        self.budget.max_steps = Some(steps);
        self
    }

    /// The longest that they may work in all.
    pub fn max_time(mut self, limit: Duration) -> Self {
        self.budget.max_time_ms = Some(limit.as_millis().try_into().unwrap_or(u64::MAX));
        self
    }

    /// Makes an agent with an empty log. It is idle until it is prompted.
    pub async fn create(self) -> Result<AgentRef> {
        let options = OpenOptions::create(self.new_id());
        self.open(options).await
    }

    /// Makes an agent that starts with the closed turns of another session.
    pub async fn fork(self, from: impl Into<SessionId>) -> Result<AgentRef> {
        let options = OpenOptions::fork(self.new_id(), from.into(), None);
        self.open(options).await
    }

    /// Like [`AgentBuilder::fork`], up to and including one turn.
    pub async fn fork_at(self, from: impl Into<SessionId>, turn: u32) -> Result<AgentRef> {
        let options = OpenOptions::fork(self.new_id(), from.into(), Some(turn));
        self.open(options).await
    }

    /// Loads a stored session, and closes a turn that was cut short. Nothing runs until it is prompted.
    pub async fn resume(self, id: impl Into<SessionId>) -> Result<AgentRef> {
        self.load(id.into(), Resume::Repair).await
    }

    /// Loads a stored session with its whole tree, and goes on with the work that a crash, an error or a
    /// budget cut short. [`AgentRef::reply`] waits for the answer.
    pub async fn continue_from(self, id: impl Into<SessionId>) -> Result<AgentRef> {
        self.load(id.into(), Resume::Continue).await
    }

    fn new_id(&self) -> SessionId {
        self.id.clone().unwrap_or_else(SessionId::random)
    }

    async fn load(self, id: SessionId, how: Resume) -> Result<AgentRef> {
        if self.id.is_some() || self.workspace.is_some() || self.preset.is_some() {
            return Err(Error::refused("a stored session keeps its id, workspace and preset; fork it to change them"));
        }
        self.open(OpenOptions::resume(id, how)).await
    }

    async fn open(self, mut options: OpenOptions) -> Result<AgentRef> {
        let Self { troupe, workspace, model, preset, budget, .. } = self;
        let budget = (budget != Budget::default()).then_some(BudgetChange::Merge(budget));
        let settings = Settings { model: model.map(Model::Name), preset, budget, output_schema: None };
        let opening = troupe.run("open", |client| async move {
            if let Some(path) = workspace {
                let found = client.directory(&client.default_workspace()?, &path).await;
                let unusable = |why| Error::refused(format!("cannot use the workspace: {why}"));
                options = options.workspace(found.map_err(unusable)?);
            }
            Ok(client.open(options.settings(settings)).await?)
        });
        let id = opening.await?.id().clone();
        Ok(AgentRef::new(troupe, id))
    }
}
