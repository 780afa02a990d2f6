//! A provider's config. The keys are dsh's, so that its patches load.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use troupe_messages::llm::{Failure, Price, code};

use crate::retry::Policy;
use crate::wire::{CacheRetention, Compat, Wire};

/// The fields of a request's body that the log accounts for, or that the reading of the reply depends on.
const OWN_FIELDS: [&str; 7] = ["model", "stream", "system", "instructions", "messages", "input", "tools"];

const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// A local server is silent while it reads the prompt, which on a CPU can take many minutes. So is Ollama while the
/// model writes a call.
const LOCAL_IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// DeepSeek may queue a request for ten minutes, sending only keep-alives.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(660);

/// How to reach one provider.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(super) struct Settings {
    /// The wire format. Default: a shipped provider's own, else `openai-completions`.
    pub(super) api: Option<Wire>,
    /// Wins over the provider's `_BASE_URL` variable.
    #[serde(rename = "baseURL")]
    pub(super) base_url: Option<String>,
    /// The name of the variable, or of the entry in the credentials file, that holds the key. Default: a shipped provider's `_API_KEY` variable.
    pub(super) api_key_env: Option<String>,
    /// More headers for each request.
    headers: BTreeMap<String, String>,
    /// More fields for each request's body. An object is merged into troupe's own, and null removes a field.
    extra_body: Map<String, Value>,
    /// `disabled` is the effort `off`, and refuses any other.
    pub(super) thinking: Option<Thinking>,
    /// The effort of a request that names none. Default: `high` on DeepSeek, else the model's own.
    #[serde(alias = "reasoning")]
    pub(super) reasoning_effort: Option<String>,
    /// The output cap of a request that names none. Default: from the built-in table.
    #[serde(alias = "defaultMaxTokens")]
    pub(super) max_tokens: Option<NonZeroU64>,
    /// The window of every model that has none under `models`. Default: `TROUPE_CONTEXT_WINDOW`, else what the server says, else the built-in table.
    pub(super) default_context_window: Option<NonZeroU64>,
    /// Facts about models, over the built-in table.
    models: Vec<Model>,
    /// The same as `models`, by id.
    model_overrides: BTreeMap<String, Model>,
    /// How long a provider that must be asked to should cache a prompt. Default: `short`.
    pub(super) cache_retention: CacheRetention,
    pub(super) compat: Compat,
    /// How long the server may send nothing at all. Default: 300,000, or an hour for a local server.
    pub(super) stream_idle_timeout_ms: Option<NonZeroU32>,
    /// How long it may send only keep-alives. Default: 660,000, or the idle timeout if that is longer.
    pub(super) stream_progress_timeout_ms: Option<NonZeroU32>,
    /// Wins over that of `llm-retry`.
    pub(super) retry_policy: Option<Policy>,
}

/// Facts about one model.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(super) struct Model {
    /// Its name at the provider. Under `modelOverrides`, the key gives it.
    id: String,
    /// In tokens. Default: `defaultContextWindow`.
    pub(super) context_window: Option<NonZeroU64>,
    /// The output cap of a request that names none.
    pub(super) max_tokens: Option<NonZeroU64>,
    pub(super) price: Option<Price>,
    /// Takes the place of the provider's.
    pub(super) compat: Option<Compat>,
    /// Applied after the provider's.
    extra_body: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Thinking {
    Enabled,
    Disabled,
}

pub(super) struct Timeouts {
    /// How long the server may send nothing at all.
    pub(super) idle: Duration,
    /// How long it may send no content.
    pub(super) progress: Duration,
}

impl Timeouts {
    pub(super) fn idle_failure(&self) -> Failure {
        Failure::new(code::TIMEOUT, format!("the provider sent nothing for {:?} (streamIdleTimeoutMs)", self.idle))
    }

    pub(super) fn progress_failure(&self) -> Failure {
        let message = format!("the provider sent no content for {:?} (streamProgressTimeoutMs)", self.progress);
        Failure::new(code::TIMEOUT, message)
    }
}

impl Settings {
    pub(super) fn model(&self, id: &str) -> Option<&Model> {
        self.model_overrides.get(id).or_else(|| self.models.iter().find(|model| model.id == id))
    }

    pub(super) fn model_names(&self) -> impl Iterator<Item = &str> {
        let listed = self.models.iter().map(|model| &model.id).filter(|id| !self.model_overrides.contains_key(*id));
        listed.chain(self.model_overrides.keys()).map(String::as_str)
    }

    pub(super) fn extra_body(&self, model: &str) -> impl Iterator<Item = &Map<String, Value>> {
        [&self.extra_body].into_iter().chain(self.model(model).map(|model| &model.extra_body))
    }

    pub(super) fn timeouts(&self, is_local: bool) -> Timeouts {
        let millis = |setting: Option<NonZeroU32>| setting.map(|ms| Duration::from_millis(ms.get().into()));
        let usual = if is_local { LOCAL_IDLE_TIMEOUT } else { IDLE_TIMEOUT };
        let idle = millis(self.stream_idle_timeout_ms).unwrap_or(usual);
        Timeouts { idle, progress: millis(self.stream_progress_timeout_ms).unwrap_or(PROGRESS_TIMEOUT.max(idle)) }
    }

    /// Any header may hold a key.
    pub(super) fn brings_own_key(&self) -> bool {
        self.api_key_env.is_some() || !self.headers.is_empty()
    }

    pub(super) fn headers(&self) -> Result<HeaderMap, String> {
        let header = |(name, value): (&String, &String)| {
            let parsed = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            parsed.ok_or_else(|| format!("the header {name:?} holds a character that headers cannot"))
        };
        self.headers.iter().map(header).collect()
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        if self.models.iter().any(|model| model.id.is_empty()) {
            return Err("each entry of `models` needs an `id`".into());
        }
        let models = || self.models.iter().chain(self.model_overrides.values());
        let mut extra_fields = models().map(|model| &model.extra_body).chain([&self.extra_body]).flat_map(Map::keys);
        if let Some(field) = extra_fields.find(|field| OWN_FIELDS.contains(&field.as_str())) {
            return Err(format!("`extraBody` must not hold `{field}`, which troupe writes itself"));
        }
        let prices = models().filter_map(|model| model.price).flat_map(|price| [price, price.for_prompt(u64::MAX)]);
        let mut rates =
            prices.flat_map(|price| [Some(price.input), Some(price.output), price.cache_read, price.cache_write]);
        if rates.any(|rate| rate.is_some_and(|rate| rate < 0.0)) {
            return Err("a price must not be negative".into());
        }
        self.headers().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::provider::preset::Preset;

    #[test]
    fn only_a_local_server_may_be_silent_for_an_hour() {
        for (name, seconds) in [("ollama", 3600), ("llama-cpp", 3600), ("lmstudio", 3600), ("groq", 300), ("own", 300)]
        {
            let Timeouts { idle, progress } = Settings::default().timeouts(Preset::named(name).is_local());
            assert_eq!((idle.as_secs(), progress.as_secs()), (seconds, seconds.max(660)), "{name}");
        }
    }
}
