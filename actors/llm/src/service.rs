//! The `llm` service: finds a request's route and takes it through to the adapter.

use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entries, Fault, Plugin};
use troupe_messages::accounts::Accounts;
use troupe_messages::budget::{Budget, Budgets};
use troupe_messages::credentials::Credentials;
use troupe_messages::host::Check;
use troupe_messages::llm::{Adapter, CallConfig, Chunks, DefaultModel, Failure, Llm, ModelInfo, Request, Route};

use crate::provider::{HttpProvider, KeyStore, names};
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
        ctx.provide::<dyn Accounts>(Arc::new(KeyStore(ctx.clone())))?;
        ctx.provide::<dyn Credentials>(Arc::new(KeyStore(ctx.clone())))?;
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

    async fn await_resolve(&self, ctx: &Ctx, config: &mut CallConfig) -> Result<ModelInfo, Failure> {
        let mut routes = ctx.entries::<Route>();
        if routes.named(&config.provider).is_none() {
            routes = ctx.await_entries().await;
        }
        let adapter = adapter(&routes, config)?;
        if let Some(discovery) = adapter.discover(&config.model) {
            discovery.await;
        }
        adapter.resolve(config)
    }

    async fn stream(&self, ctx: &Ctx, request: Request) -> Result<Chunks, Fault> {
        // The kernel waits for a listener that is down, but a row that is disabled has none to wait for.
        if ctx.service::<dyn Budgets>().is_err() && is_budgeted(&request) {
            ctx.await_service::<dyn Budgets>().await?;
        }
        let scope = ctx.clone();
        let schedulers = self.schedulers.clone();
        let send = move |request| {
            send(scope.clone(), schedulers.clone(), request).map(|sent| Ok(sent.unwrap_or_else(attempt::failed)))
        };
        ctx.waterfall(request, send).await
    }
}

async fn send(ctx: Ctx, schedulers: Arc<Schedulers>, mut request: Request) -> Result<Chunks, Failure> {
    images::attach(&ctx, &mut request).await?;
    invariant::check(&request)?;
    let adapter = adapter(&ctx.await_entries().await, &request.config)?;
    Ok(attempt::start(schedulers.of(&request.config), adapter, request))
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
    let access = match ctx.entries::<HttpProvider>().named(&config.provider) {
        Some(provider) => provider.describe_access().await.map_err(|failure| failure.message)?,
        None => "from a plugin".to_owned(),
    };
    Ok(format!("{} {access}", route_name(&config)))
}
