//! The model of agents that name none.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::host::Host;
use troupe_messages::llm::{CallConfig, DefaultModel, Llm};

/// The default route. `--model` overrides it.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct AgentDefaultModel {
    /// Such as `anthropic`.
    provider: String,
    /// One of that provider's.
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
        let mut config = CallConfig::new(&self.provider, self.model);
        config.reasoning_effort = self.reasoning_effort;
        if let Some(name) = &ctx.service::<Host>()?.model {
            config = if name.contains('/') {
                config.switched_to(name)
            } else {
                ctx.await_service::<dyn Llm>().await?.await_parse_model(&ctx, name, &config).await
            };
        }
        // This limit is the user's own, so it holds for the provider's other models too.
        config.max_tokens = self.max_tokens.filter(|_| config.provider == self.provider);
        Ok(ctx.provide(Arc::new(DefaultModel::new(config)))?)
    }
}
