//! The settings that a client can give a session.

use serde::Deserialize;
use serde_json::Value;
use troupe_messages::agent::{Agent, NewAgent, OutputSchema};
use troupe_messages::host::Loader;
use troupe_messages::llm::{CallConfig, Llm};
use troupe_messages::log::Draft;
use troupe_messages::session::Durability;
use troupe_messages::subagent::Budget;

use super::error::{Result, invalid};
use super::server::{Server, off_arbiter};
use super::wire::Params;
use crate::work::check_schema;

#[derive(Default, PartialEq)]
pub(super) struct Settings {
    pub(super) model: Option<CallConfig>,
    pub(super) preset: Option<String>,
    pub(super) budget: Option<Budget>,
    /// The inner `None` takes the schema away.
    output_schema: Option<Option<Value>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`provider/model`, or an object with `provider` and `model`")]
enum Model {
    Name(String),
    Config(CallConfig),
}

impl Settings {
    pub(super) async fn take(server: &Server, params: &mut Params) -> Result<Self> {
        let model = match params.optional("model")? {
            Some(Model::Name(name)) => {
                let llm = server.ctx.await_service::<dyn Llm>().await?;
                Some(llm.parse_model(&server.ctx, &name, &server.defaults()?.model))
            }
            Some(Model::Config(config)) => Some(config),
            None => None,
        };
        if let Some(model) = &model {
            server.check_model(model).await?;
        }
        let (preset, budget) = (take_preset(server, params).await?, params.optional("budget")?);
        server.check_budget(budget.as_ref(), model.as_ref())?;
        let output_schema = match params.nullable("outputSchema")? {
            Some(Some(schema)) => Some(Some(check_schema(schema).await.map_err(invalid)?)),
            absent_or_null => absent_or_null,
        };
        Ok(Self { model, preset, budget, output_schema })
    }

    /// The settings that are events of their own.
    pub(super) fn records(&mut self) -> Vec<Draft> {
        let schema = self.output_schema.take().map(|schema| OutputSchema::new(schema).into());
        self.budget.take().map(Draft::from).into_iter().chain(schema).collect()
    }

    /// Gives them to an agent that is yet to be made.
    pub(super) fn fill(mut self, mut new: NewAgent) -> NewAgent {
        new.records = self.records();
        (new.options.model, new.options.preset) = (self.model, self.preset);
        new
    }

    /// Gives them to an agent that exists, and returns once they are on disk. A new preset reloads the agent.
    pub(super) async fn apply(mut self, server: &Server, mut agent: Agent) -> Result<Agent> {
        server.check_budget(self.budget.as_ref(), self.model.as_ref().or(agent.options().model.as_ref()))?;
        if let Some(preset) = self.preset.take().filter(|preset| agent.options().preset.as_ref() != Some(preset)) {
            agent = server.agents().await?.switch_preset(agent.id(), &preset).await?;
        }
        let _loaded = agent.pin();
        let (mut records, mut options) = (self.records(), agent.options());
        if self.model.is_some() && self.model != options.model {
            options.model = self.model;
            records.push(options.into());
        }
        agent.session().append_all(Durability::Synced, records).await?;
        Ok(agent)
    }
}

/// The `preset` parameter, if it names one that loads.
pub(super) async fn take_preset(server: &Server, params: &mut Params) -> Result<Option<String>> {
    let Some(name) = params.optional::<String>("preset")? else { return Ok(None) };
    let loader = server.ctx.service::<dyn Loader>()?;
    off_arbiter(move || loader.preset(&name).map(|_| Some(name)).map_err(invalid)).await
}
