//! The `llm` service: finds a request's route and takes it through to the adapter.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::host::Check;
use troupe_messages::llm::{Adapter, CallConfig, Chunks, DefaultModel, Failure, Llm, ModelInfo, Request, Route};

use crate::provider::Served;
use crate::scheduler::{Limits, Schedulers};
use crate::{attempt, code, invariant, route_name};

/// Sends model requests to their routes.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct LlmPlugin {
    /// Limits for each route, under `provider/model`, `provider` or `*`. There are none by default.
    limits: BTreeMap<String, Limits>,
}

impl Plugin for LlmPlugin {
    const NAME: &'static str = "llm";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let doctor = ctx.clone();
        ctx.register(Check::new("model", move || check_default_model(doctor.clone())))?;
        ctx.provide::<dyn Llm>(Arc::new(Router { schedulers: Arc::new(Schedulers::new(ctx.clone(), self.limits)) }))?;
        Ok(())
    }
}

struct Router {
    schedulers: Arc<Schedulers>,
}

#[async_trait]
impl Llm for Router {
    fn parse_model(&self, _: &Ctx, name: &str, current: &CallConfig) -> CallConfig {
        parse_model(name, current)
    }

    fn resolve(&self, ctx: &Ctx, config: &mut CallConfig) -> Result<ModelInfo, Failure> {
        adapter(ctx, config)?.resolve(config)
    }

    async fn stream(&self, ctx: &Ctx, request: Request) -> Result<Chunks, Fault> {
        let (scope, schedulers) = (ctx.clone(), self.schedulers.clone());
        let send = move |request: Request| {
            let chunks = match invariant::check(&request).and_then(|()| adapter(&scope, &request.config)) {
                Ok(adapter) => attempt::start(schedulers.of(&request.config), adapter, request),
                Err(failure) => attempt::failed(failure),
            };
            std::future::ready(Ok(chunks))
        };
        ctx.waterfall(request, send).await
    }
}

/// Whatever precedes the first slash is the provider, so a misspelt one is refused by name instead
/// of being sent to another as part of a model's name. Settings carry over only where they still apply.
pub(crate) fn parse_model(name: &str, current: &CallConfig) -> CallConfig {
    let name = name.trim();
    let (provider, model) = name.split_once('/').unwrap_or((&current.provider, name));
    let mut config = CallConfig::new(provider, model);
    if provider == current.provider {
        config.reasoning_effort.clone_from(&current.reasoning_effort);
        config.max_tokens = current.max_tokens.filter(|_| model == current.model);
    }
    config
}

fn adapter(ctx: &Ctx, config: &CallConfig) -> Result<Arc<dyn Adapter>, Failure> {
    let routes = ctx.entries::<Route>();
    routes.named(&config.provider).map(|route| route.adapter.clone()).ok_or_else(|| {
        let known: Vec<_> = routes.iter().map(|route| route.provider.as_str()).collect();
        let known = if known.is_empty() { "none is loaded".to_owned() } else { format!("use {}", known.join(", ")) };
        Failure::new(code::NO_ADAPTER, format!("there is no provider `{}`; {known}", config.provider))
    })
}

async fn check_default_model(ctx: Ctx) -> Result<String, String> {
    let mut config = ctx.service::<DefaultModel>().map_err(|error| error.to_string())?.config.clone();
    adapter(&ctx, &config).and_then(|adapter| adapter.resolve(&mut config)).map_err(|failure| failure.message)?;
    let access = match ctx.entries::<Served>().named(&config.provider) {
        Some(served) => served.describe_access().await.map_err(|failure| failure.message)?,
        None => "from a plugin".to_owned(),
    };
    Ok(format!("{} {access}", route_name(&config)))
}
