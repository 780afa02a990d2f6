//! Providers over HTTP: the plugins that register them, and what each is when nothing is configured.

mod accounts;
mod credentials;
mod endpoint;
mod exchange;
mod gather;
mod keys;
mod models;
mod network;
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
use self::settings::Settings;
use crate::retry::Policy;
use crate::wire::{Vendor, Wire};

/// A provider's defaults.
#[derive(Clone, Copy)]
struct Preset {
    name: &'static str,
    vendor: Vendor,
    wire: Wire,
    /// What `_API_KEY` and `_BASE_URL` are prefixed with.
    variables: Option<&'static str>,
    base_url: Option<&'static str>,
    needs_key: bool,
}

const fn hosted(name: &'static str, vendor: Vendor, wire: Wire, variables: &'static str, url: &'static str) -> Preset {
    Preset { name, vendor, wire, variables: Some(variables), base_url: Some(url), needs_key: true }
}

const DEEPSEEK: Preset =
    hosted("deepseek-official", Vendor::DeepSeek, Wire::Messages, "DEEPSEEK", "https://api.deepseek.com/anthropic");
const CUSTOM: Preset =
    Preset { name: "", vendor: Vendor::Other, wire: Wire::Chat, variables: None, base_url: None, needs_key: false };
const OTHERS: [Preset; 5] = [
    hosted("anthropic", Vendor::Anthropic, Wire::Messages, "ANTHROPIC", "https://api.anthropic.com"),
    hosted("openai", Vendor::OpenAi, Wire::Responses, "OPENAI", "https://api.openai.com/v1"),
    hosted("openrouter", Vendor::OpenRouter, Wire::Chat, "OPENROUTER", "https://openrouter.ai/api/v1"),
    Preset { needs_key: false, ..hosted("ollama", Vendor::Ollama, Wire::Chat, "OLLAMA", "http://localhost:11434/v1") },
    Preset { name: "openai-compatible", variables: Some("OPENAI"), ..CUSTOM },
];

/// The provider `deepseek-official`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(transparent)]
pub(crate) struct DeepSeek(Settings);

impl Plugin for DeepSeek {
    const NAME: &'static str = "llm-deepseek-api-key";
    const INJECT: &'static [&'static str] = &["host"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        serve(&ctx, DEEPSEEK.name, DEEPSEEK, self.0)
    }
}

/// The providers `anthropic`, `openai`, `openai-compatible`, `ollama` and `openrouter`, and any of your own.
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
        for preset in OTHERS {
            serve(&ctx, preset.name, preset, self.providers.remove(preset.name).unwrap_or_default())?;
        }
        for (name, settings) in self.providers {
            if name.contains('/') {
                return Err(format!("the provider name `{name}` must not hold a slash").into());
            }
            serve(&ctx, &name, CUSTOM, settings)?;
        }
        Ok(())
    }
}

/// Nothing is read, parsed or connected until a request comes, so unused providers cost nothing at boot.
fn serve(ctx: &Ctx, name: &str, preset: Preset, settings: Settings) -> Result<(), Fault> {
    settings.validate().map_err(|problem| format!("provider `{name}`: {problem}"))?;
    if let Some(variable) = &settings.api_key_env {
        ctx.register(SecretVariable::new(name, variable))?;
    }
    let served = Served(Arc::new(Endpoint::new(name, preset, settings, ctx.service::<Host>()?)));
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
