//! Providers over HTTP: the plugins that register them, and what each is when nothing is configured.

mod accounts;
mod cache;
mod credentials;
mod discovery;
mod endpoint;
mod exchange;
mod gather;
mod model;
pub(crate) mod names;
mod network;
mod preset;
mod refusal;
mod response;
mod settings;
mod table;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::runtime::Handle;
use tokio::sync::watch;
use troupe_kernel::{Address, Ctx, Entry, Fault, Plugin};
use troupe_messages::host::Host;
use troupe_messages::llm::{Adapter, CallConfig, Chunks, Failure, ModelInfo, Request, Route};
use troupe_messages::subprocess::SecretVariable;

pub(crate) use self::accounts::KeyStore;
use self::cache::{Cache, Change, Known, Message};
use self::endpoint::Endpoint;
use self::model::Model;
use self::preset::{DEEPSEEK, Preset};
use self::settings::Settings;
use crate::attempt;
use crate::retry::ProviderPolicy;

/// The provider `deepseek-official`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(transparent)]
pub(crate) struct DeepSeek(Settings);

impl Plugin for DeepSeek {
    const NAME: &'static str = "llm-deepseek-api-key";
    const INJECT: &'static [&'static str] = &["host"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        serve(&ctx, DEEPSEEK, self.0)
    }
}

/// Every other shipped provider, such as `anthropic`, `openai`, `gemini` and `ollama`, and any of your own.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Providers {
    /// Settings by provider name. A new name adds a provider, and needs a `baseURL`.
    providers: BTreeMap<String, Settings>,
}

impl Plugin for Providers {
    const NAME: &'static str = "llm-pi-ai";
    const INJECT: &'static [&'static str] = &["host"];

    async fn start(mut self, ctx: Ctx) -> Result<(), Fault> {
        for preset in Preset::shipped().filter(|preset| preset.name != DEEPSEEK) {
            serve(&ctx, preset.name, self.providers.remove(preset.name).unwrap_or_default())?;
        }
        for (name, settings) in self.providers {
            if name.contains('/') {
                return Err(format!("the provider name `{name}` must not hold a slash").into());
            }
            serve(&ctx, &name, settings)?;
        }
        Ok(ctx.provide(Arc::new(names::ProvidersLoaded))?)
    }
}

/// No key or table is read and nothing is connected until a request comes, so unused providers cost nothing at boot.
fn serve(ctx: &Ctx, name: &str, settings: Settings) -> Result<(), Fault> {
    settings.validate().map_err(|problem| format!("provider `{name}`: {problem}"))?;
    if let Some(variable) = &settings.api_key_env {
        ctx.register(SecretVariable::new(name, variable))?;
    }
    if let Some(policy) = settings.retry_policy.clone() {
        ctx.register(ProviderPolicy { provider: name.to_owned(), policy })?;
    }
    let endpoint = Arc::new(Endpoint::new(name, settings, ctx.service::<Host>()?));
    let provider = HttpProvider { ctx: ctx.clone(), endpoint, cache: Arc::default(), known: watch::Sender::default() };
    ctx.register(Route::new(name, provider.clone()))?;
    Ok(ctx.register(provider)?)
}

/// A provider over HTTP: what is fixed about it, and the way to what changes.
#[derive(Clone)]
pub(crate) struct HttpProvider {
    ctx: Ctx,
    endpoint: Arc<Endpoint>,
    /// Started by the first request.
    cache: Arc<OnceLock<Address<Cache>>>,
    /// Only the cache writes to it.
    known: watch::Sender<Arc<Known>>,
}

impl Entry for HttpProvider {
    fn name(&self) -> &str {
        &self.endpoint.name
    }
}

impl Adapter for HttpProvider {
    fn resolve(&self, config: &mut CallConfig) -> Result<ModelInfo, Failure> {
        self.model(&config.model.clone()).resolve(config)
    }

    fn discover(&self, model: &str) -> Option<BoxFuture<'static, ()>> {
        // A failure is left to the request, which probes again.
        Some(self.probe(model)?.map(drop).boxed())
    }

    fn stream(&self, request: Request) -> Chunks {
        attempt::flatten(exchange::open(self.clone(), request))
    }
}

impl HttpProvider {
    /// Where requests would go and with which key, without sending one.
    pub(crate) async fn describe_access(&self) -> Result<String, Failure> {
        let origin = self.endpoint.url()?.origin().ascii_serialization();
        Ok(match self.endpoint.find_key().await? {
            Some(key) => format!("at {origin}, with the key from {}", key.source),
            None => format!("at {origin}, with no key"),
        })
    }

    fn known(&self) -> Arc<Known> {
        self.known.borrow().clone()
    }

    fn model<'a>(&'a self, name: &'a str) -> Model<'a> {
        let known = self.known();
        let info = known.models.get(name).copied().unwrap_or_default();
        let endpoint = &*self.endpoint;
        Model { endpoint, settings: &endpoint.settings, name, info, lacks_ollama_api: known.lacks_ollama_api }
    }

    /// Asks the server about a model, unless it has answered before.
    fn probe(&self, model: &str) -> Option<impl Future<Output = Result<(), Failure>> + use<>> {
        if self.known().models.contains_key(model) {
            return None;
        }
        let cache = self.cache().clone();
        let model = model.to_owned();
        Some(async move {
            cache.ask(|reply| Message::Discover(model, Handle::current(), reply)).await.map_err(crate::crashed)
        })
    }

    async fn apply(&self, change: Change) -> Result<(), Failure> {
        self.cache().ask(|reply| Message::Apply(change, reply)).await.map_err(crate::crashed)
    }

    fn cache(&self) -> &Address<Cache> {
        self.cache.get_or_init(|| Cache::spawn(&self.ctx, self.endpoint.clone(), self.known.clone()))
    }
}
