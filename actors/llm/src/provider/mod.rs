//! Providers over HTTP: the plugins that register them, and what each is when nothing is configured.

mod accounts;
mod credentials;
mod discovery;
mod endpoint;
mod exchange;
mod gather;
mod keys;
mod models;
pub(crate) mod names;
mod network;
mod preset;
mod reading;
mod refusal;
mod resolve;
mod settings;

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entry, Fault, Plugin};
use troupe_messages::host::Host;
use troupe_messages::llm::{Failure, Route};
use troupe_messages::subprocess::SecretVariable;

pub(crate) use self::accounts::Directory;
use self::endpoint::Endpoint;
pub(crate) use self::keys::Keys;
use self::preset::{DEEPSEEK, Preset};
use self::settings::Settings;
use crate::retry::Policy;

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
        Ok(ctx.provide(Arc::new(names::Registered))?)
    }
}

/// No key or table is read and nothing is connected until a request comes, so unused providers cost nothing at boot.
fn serve(ctx: &Ctx, name: &str, settings: Settings) -> Result<(), Fault> {
    settings.validate().map_err(|problem| format!("provider `{name}`: {problem}"))?;
    if let Some(variable) = &settings.api_key_env {
        ctx.register(SecretVariable::new(name, variable))?;
    }
    let served = Served(Arc::new(Endpoint::new(name, settings, ctx.service::<Host>()?)));
    ctx.register(Route::new(name, served.clone()))?;
    Ok(ctx.register(served)?)
}

/// A provider over HTTP: its adapter, and what the rest of this family asks about it.
#[derive(Clone)]
pub(crate) struct Served(Arc<Endpoint>);

impl Entry for Served {
    fn name(&self) -> &str {
        &self.0.name
    }
}

impl Served {
    pub(crate) fn retry_policy(&self) -> Option<&Policy> {
        self.0.settings.retry_policy.as_ref()
    }

    /// Where requests would go and with which key, without sending one.
    pub(crate) async fn describe_access(&self) -> Result<String, Failure> {
        let origin = self.0.url()?.origin().ascii_serialization();
        Ok(match self.0.key().await? {
            Some(key) => format!("at {origin}, with the key from {}", key.source),
            None => format!("at {origin}, with no key"),
        })
    }
}
