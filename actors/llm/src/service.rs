//! The `llm` service: finds a request's route and takes it through to the adapter.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entries, Fault, Plugin};
use troupe_messages::accounts::Accounts;
use troupe_messages::credentials::Credentials;
use troupe_messages::host::Check;
use troupe_messages::llm::{Adapter, CallConfig, Chunks, DefaultModel, Failure, Llm, ModelInfo, Request, Route};
use troupe_messages::subagent::{Budget, Budgets};

use crate::provider::{Directory, Keys, Served, names};
use crate::routes::{ByRoute, route_name};
use crate::scheduler::{Limits, Schedulers};
use crate::{attempt, code, images, invariant};

/// Sends model requests to their routes.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct LlmPlugin {
    /// Limits for each route, under `provider/model`, `provider` or `*`. There are none by default.
    limits: ByRoute<Limits>,
}

impl Plugin for LlmPlugin {
    const NAME: &'static str = "llm";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.provide::<dyn Accounts>(Arc::new(Directory::new(ctx.clone())))?;
        ctx.provide::<dyn Credentials>(Arc::new(Keys(ctx.clone())))?;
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
    fn parse_model(&self, ctx: &Ctx, name: &str, current: &CallConfig) -> CallConfig {
        match names::provider_for(ctx, name.trim(), &current.provider) {
            Some(provider) => CallConfig::new(provider, name.trim()),
            None => current.switched_to(name),
        }
    }

    async fn await_parse_model(&self, ctx: &Ctx, name: &str, current: &CallConfig) -> CallConfig {
        names::await_settings(ctx, name.trim(), &current.provider).await;
        self.parse_model(ctx, name, current)
    }

    fn resolve(&self, ctx: &Ctx, config: &mut CallConfig) -> Result<ModelInfo, Failure> {
        adapter(&ctx.entries(), config)?.resolve(config)
    }

    async fn stream(&self, ctx: &Ctx, request: Request) -> Result<Chunks, Fault> {
        // Budgets are kept by a listener. Rather than pass unmetered while it is down, wait or fail.
        if ctx.service::<dyn Budgets>().is_err() && is_budgeted(&request) {
            ctx.await_service::<dyn Budgets>().await?;
        }
        let (scope, schedulers) = (ctx.clone(), self.schedulers.clone());
        let send = move |mut request: Request| {
            let (scope, schedulers) = (scope.clone(), schedulers.clone());
            async move {
                let routes = scope.await_entries().await;
                let ready = images::attach(&scope, &mut request).await.and_then(|()| invariant::check(&request));
                Ok(match ready.and_then(|()| adapter(&routes, &request.config)) {
                    Ok(adapter) => attempt::start(schedulers.of(&request.config), adapter, request),
                    Err(failure) => attempt::failed(failure),
                })
            }
        };
        ctx.waterfall(request, send).await
    }
}

fn is_budgeted(request: &Request) -> bool {
    let mut lineage = std::iter::successors(request.agent.as_ref(), |agent| agent.parent());
    lineage.any(|agent| agent.session().state().own::<Budget>().next().is_some())
}

fn adapter(routes: &Entries<Route>, config: &CallConfig) -> Result<Arc<dyn Adapter>, Failure> {
    routes.named(&config.provider).map(|route| route.adapter.clone()).ok_or_else(|| {
        let known: Vec<_> = routes.iter().map(|route| route.provider.as_str()).collect();
        let known = if known.is_empty() { "none is loaded".to_owned() } else { format!("use {}", known.join(", ")) };
        Failure::new(code::NO_ADAPTER, format!("there is no provider `{}`; {known}", config.provider))
    })
}

async fn check_default_model(ctx: Ctx) -> Result<String, String> {
    let mut config = ctx.service::<DefaultModel>().map_err(|error| error.to_string())?.config.clone();
    adapter(&ctx.entries(), &config)
        .and_then(|adapter| adapter.resolve(&mut config))
        .map_err(|failure| failure.message)?;
    let access = match ctx.entries::<Served>().named(&config.provider) {
        Some(served) => served.describe_access().await.map_err(|failure| failure.message)?,
        None => "from a plugin".to_owned(),
    };
    Ok(format!("{} {access}", route_name(&config)))
}
