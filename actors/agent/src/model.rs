//! The model of agents that name none.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::host::Host;
use troupe_messages::llm::{CallConfig, DefaultModel};

/// The default route. `--model` overrides it.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct AgentDefaultModel {
    provider: String,
    model: String,
    /// Default: the provider's.
    reasoning_effort: Option<String>,
    /// The longest reply. Default: the provider's.
    max_tokens: Option<u64>,
}

impl Plugin for AgentDefaultModel {
    const NAME: &'static str = "agent-default-model";
    const INJECT: &'static [&'static str] = &["host"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let host = ctx.service::<Host>()?;
        let (provider, model) = match host.model.as_deref() {
            Some(name) => name.split_once('/').unwrap_or((&self.provider, name)),
            None => (&*self.provider, &*self.model),
        };
        let mut config = CallConfig::new(provider, model);
        if provider == self.provider {
            (config.reasoning_effort, config.max_tokens) = (self.reasoning_effort, self.max_tokens);
        }
        Ok(ctx.provide(Arc::new(DefaultModel::new(config)))?)
    }
}
