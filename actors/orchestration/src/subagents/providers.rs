//! The two shipped ways to make a child.

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::agent::{Agent, AgentError, Agents, NewAgent};
use troupe_messages::subagent::{Launcher, Provider};

/// Children that start with an empty conversation.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Spawn {
    /// The name that tools ask for. Default: `spawn`.
    provider_name: Option<String>,
}

/// Children that start with their parent's closed turns.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Fork {
    /// The name that tools ask for. Default: `fork`.
    provider_name: Option<String>,
}

impl Plugin for Spawn {
    const NAME: &'static str = "subagent-spawn-in-process";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.register(Provider::new(self.provider_name.as_deref().unwrap_or("spawn"), self.clone()))?)
    }
}

impl Plugin for Fork {
    const NAME: &'static str = "subagent-fork-in-process";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.register(Provider::new(self.provider_name.as_deref().unwrap_or("fork"), self.clone()))?)
    }
}

#[async_trait]
impl Launcher for Spawn {
    async fn launch(&self, agents: &dyn Agents, child: NewAgent, _: u32) -> Result<Agent, AgentError> {
        agents.create(child).await
    }
}

#[async_trait]
impl Launcher for Fork {
    async fn launch(&self, agents: &dyn Agents, mut child: NewAgent, turns: u32) -> Result<Agent, AgentError> {
        child.fork = child.parent.as_ref().filter(|_| turns > 0).map(|parent| (parent.id().clone(), Some(turns)));
        agents.create(child).await
    }
}
