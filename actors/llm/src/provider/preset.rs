//! The shipped providers, which are the rows of `routes.json`.

use std::sync::LazyLock;

use reqwest::Url;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::settings::Settings;
use super::table::{self, Facts};
use crate::wire::{Vendor, Wire};

/// The provider that has a profile row of its own, as in dsh.
pub(super) const DEEPSEEK: &str = "deepseek-official";

static SHIPPED: LazyLock<Vec<Preset>> =
    LazyLock::new(|| serde_json::from_str(include_str!("routes.json")).expect("every boot reads routes.json"));
static CUSTOM: LazyLock<Preset> = LazyLock::new(Preset::default);

/// What a provider is when nothing is configured.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(super) struct Preset {
    pub(super) name: &'static str,
    pub(super) vendor: Vendor,
    pub(super) api: Wire,
    /// What `_API_KEY` and `_BASE_URL` are prefixed with.
    variables: Option<&'static str>,
    key_variable: Option<&'static str>,
    url_variable: Option<&'static str>,
    /// Whether the key goes in `Authorization` even on the Messages wire.
    pub(super) bearer: bool,
    #[serde(rename = "baseURL")]
    pub(super) base_url: Option<&'static str>,
    /// What completes a base URL that has no path.
    pub(super) path: &'static str,
    /// How the host names of a hosted service end. Such a service needs a key.
    domain: Option<&'static str>,
    /// Whether its key and wire go along to any `baseURL` in the settings, such as a gateway's.
    movable: bool,
    /// How the names of the models that this provider makes begin.
    families: Vec<&'static str>,
    /// Whether it serves other vendors' models, with their limits and at their prices.
    pub(super) resells: bool,
    /// The largest output cap that is sent by default.
    pub(super) max_tokens: Option<u64>,
    #[allow(dead_code, reason = "scripts/refresh-models reads it")]
    catalogue: IgnoredAny,
}

impl Preset {
    pub(super) fn shipped() -> impl Iterator<Item = &'static Self> {
        SHIPPED.iter()
    }

    /// The shipped provider of this name, or else the defaults of a user's own.
    pub(super) fn named(name: &str) -> &'static Self {
        Self::shipped().find(|preset| preset.name == name).unwrap_or(&CUSTOM)
    }

    /// The same, unless `settings` describe a server of the user's own that only shares a hosted service's name.
    /// That must not be sent the service's key, nor be spoken to in its wire.
    pub(super) fn configured(name: &str, settings: &Settings) -> &'static Self {
        let preset = Self::named(name);
        let Some(url) = settings.base_url.as_deref().filter(|_| preset.needs_key() && !preset.movable) else {
            return preset;
        };
        let is_the_service = Url::parse(url).is_ok_and(|url| {
            let is_complete = url.path() != "/" && settings.brings_own_key();
            Self::hosting(&url).is_some_and(|hosting| hosting.name == name) && !is_complete
        });
        if is_the_service { preset } else { &CUSTOM }
    }

    /// The hosted service that `url` belongs to.
    pub(super) fn hosting(url: &Url) -> Option<&'static Self> {
        let host = url.host_str()?;
        let is_under = |domain: &str| {
            host.strip_suffix(domain).is_some_and(|start| start.is_empty() || start.ends_with(['.', '-']))
        };
        Self::shipped().find(|preset| preset.domain.is_some_and(is_under))
    }

    /// The provider that makes the model of this name.
    pub(super) fn maker_of(model: &str) -> Option<&'static Self> {
        // A tag, as in `qwen3:8b`, marks a local copy, and OpenAI does not serve its open weights.
        if model.contains(':') || model.starts_with("gpt-oss") {
            return None;
        }
        let begins = |family: &&str| model.get(..family.len()).is_some_and(|start| start.eq_ignore_ascii_case(family));
        Self::shipped().find(|preset| preset.families.iter().any(begins))
    }

    pub(super) fn makes_models(&self) -> bool {
        !self.families.is_empty()
    }

    pub(super) fn needs_key(&self) -> bool {
        self.domain.is_some()
    }

    /// Whether it is a program that runs models on the user's own machine.
    pub(super) fn is_local(&self) -> bool {
        self.base_url.is_some() && !self.needs_key()
    }

    pub(super) fn key_variable(&self) -> Option<String> {
        self.key_variable.map(str::to_owned).or_else(|| Some(format!("{}_API_KEY", self.variables?)))
    }

    pub(super) fn url_variable(&self) -> Option<String> {
        self.url_variable.map(str::to_owned).or_else(|| Some(format!("{}_BASE_URL", self.variables?)))
    }

    /// What a model's maker lists of it, under a name such as `anthropic/claude-opus-5.5` or `anthropic.claude-opus-5`.
    pub(super) fn facts_from_maker(model: &str) -> Option<Facts> {
        let name = model.rsplit('/').next()?;
        let name = name.rsplit_once("anthropic.").map_or(name, |(_, name)| name);
        let maker = Self::maker_of(name)?.name;
        table::facts(maker, name).or_else(|| table::facts(maker, &name.replace('.', "-")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosted_service_is_known_by_its_address() {
        let hosting = |url: &str| Preset::hosting(&url.parse().unwrap()).map(|preset| preset.name);
        for preset in Preset::shipped().filter(|preset| preset.needs_key()) {
            assert!(preset.base_url.is_none_or(|url| hosting(url) == Some(preset.name)), "{}", preset.name);
        }
        assert_eq!(hosting("https://mine.openai.azure.com"), Some("azure"));
        assert_eq!(hosting("https://us-east5-aiplatform.googleapis.com/v1"), Some("vertex"));
        assert_eq!(hosting("https://notopenrouter.ai"), None);
        assert_eq!(hosting("http://localhost:8080"), None);
    }

    #[test]
    fn a_resold_model_is_found_under_its_makers_name() {
        let opus = table::facts("anthropic", "claude-opus-5-5");
        assert!(opus.is_some());
        for name in ["anthropic/claude-opus-5.5", "us.anthropic.claude-opus-5-5", "claude-opus-5-5"] {
            assert_eq!(Preset::facts_from_maker(name), opus, "{name}");
        }
    }
}
