//! The ways to get an agent: create, fork, resume and continue.

use std::path::PathBuf;
use std::time::Duration;

use troupe_messages::agent::{Agent, AgentError, Agents, NewAgent, Options, Resume};
use troupe_messages::ids::SessionId;
use troupe_messages::llm::{CallConfig, DefaultModel, Llm};
use troupe_messages::log::Draft;
use troupe_messages::remote;
use troupe_messages::session::{Sessions, State};
use troupe_messages::subagent::{Budget, Budgets};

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

impl AgentBuilder {
    pub(crate) fn new(troupe: Troupe) -> Self {
        Self { troupe, id: None, workspace: None, model: None, preset: None, budget: Budget::default() }
    }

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
        self.make(None).await
    }

    /// Makes an agent that starts with the closed turns of another session.
    pub async fn fork(self, from: impl Into<SessionId>) -> Result<AgentRef> {
        self.make(Some((from.into(), None))).await
    }

    /// Like [`AgentBuilder::fork`], up to and including one turn.
    pub async fn fork_at(self, from: impl Into<SessionId>, turn: u32) -> Result<AgentRef> {
        self.make(Some((from.into(), Some(turn)))).await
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

    async fn make(self, fork: Option<(SessionId, Option<u32>)>) -> Result<AgentRef> {
        let host = remote::host(self.troupe.ctx())?;
        let workspace = match (&self.workspace, &fork) {
            (Some(given), _) => {
                let path = host.cwd.join(given);
                remote::disk(self.troupe.ctx())
                    .await
                    .canonicalize(&path)
                    .await
                    .map_err(Error::io(format!("use the workspace {}", path.display())))?
            }
            (None, Some((from, _))) => self.troupe.service::<dyn Sessions>().await?.header(from).await?.cwd,
            (None, None) => host.cwd.clone(),
        };
        let mut new = NewAgent::new(self.id.clone().unwrap_or_else(SessionId::random), workspace);
        let source = self.stored(fork.as_ref().map(|(from, _)| from)).await?;
        new.options.preset.clone_from(&self.preset);
        new.options.model = self.choose_model(&source).await?;
        new.records.extend(self.budget(Budget::default(), &source).await?);
        new.fork = fork;
        let agent = self.troupe.service::<dyn Agents>().await?.create(new).await?;
        Ok(self.finish(&agent))
    }

    async fn load(self, id: SessionId, how: Resume) -> Result<AgentRef> {
        if self.id.is_some() || self.workspace.is_some() || self.preset.is_some() {
            return Err(refused("a stored session keeps its id, workspace and preset; fork it to change them"));
        }
        let stored = self.stored(Some(&id)).await?;
        let mut records = Vec::from_iter(self.budget(stored.own().next_back().unwrap_or_default(), &stored).await?);
        if let Some(model) = self.choose_model(&stored).await? {
            let mut options: Options = stored.latest().unwrap_or_default();
            options.model = Some(model);
            records.push(options.into());
        }
        let agent = self.troupe.service::<dyn Agents>().await?.resume(&id, how, records).await?;
        Ok(self.finish(&agent))
    }

    fn finish(self, agent: &Agent) -> AgentRef {
        AgentRef::new(self.troupe, agent.id().clone())
    }

    /// What a session holds, if any setting here builds on that.
    async fn stored(&self, id: Option<&SessionId>) -> Result<State> {
        match id.filter(|_| self.model.is_some() || self.budget != Budget::default()) {
            Some(id) => Ok(self.troupe.service::<dyn Sessions>().await?.inspect(id, None).await?),
            None => Ok(State::default()),
        }
    }

    async fn present_model(&self, stored: &State) -> Result<CallConfig> {
        match stored.latest::<Options>().and_then(|options| options.model) {
            Some(model) => Ok(model),
            None => Ok(self.troupe.service::<DefaultModel>().await?.config.clone()),
        }
    }

    async fn choose_model(&self, stored: &State) -> Result<Option<CallConfig>> {
        let Some(name) = &self.model else { return Ok(None) };
        let llm = self.troupe.service::<dyn Llm>().await?;
        let config = llm.parse_model(self.troupe.ctx(), name, &self.present_model(stored).await?);
        llm.resolve(self.troupe.ctx(), &mut config.clone()).map_err(|failure| refused(failure.message))?;
        Ok(Some(config))
    }

    /// The limits that were set here, over those `before`. A limit that nothing would enforce is refused.
    async fn budget(&self, before: Budget, stored: &State) -> Result<Option<Draft>> {
        if self.budget == Budget::default() {
            return Ok(None);
        }
        let budgets = self.troupe.ctx().service::<dyn Budgets>().map_err(|_| {
            refused("no plugin enforces budgets; enable the row `budget` and the cargo feature `orchestration`")
        })?;
        if self.budget.max_cost.is_some_and(|dollars| !dollars.is_finite() || dollars < 0.0) {
            return Err(refused("a limit on cost must be a number of dollars, zero or more"));
        }
        let budget = self.budget.or(&before);
        let model = self.choose_model(stored).await?.unwrap_or(self.present_model(stored).await?);
        budgets.check(self.troupe.ctx(), &budget, &model).map_err(|failure| refused(failure.message))?;
        Ok(Some(budget.into()))
    }
}

fn refused(reason: impl Into<String>) -> Error {
    AgentError::Refused(reason.into()).into()
}
