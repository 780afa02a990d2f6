//! What holds for one model of a provider: the settings first, then what its server said, then the table.

use troupe_messages::llm::{CallConfig, EFFORTS, Failure, ModelInfo, code};

use super::discovery::{OLLAMA_WINDOW, Server, ServerInfo};
use super::endpoint::Endpoint;
use super::preset::Preset;
use super::settings::{Settings, Thinking, Timeouts};
use super::table::{self, Facts};
use crate::wire::{CacheRetention, Dialect, Vendor, Wire};

const DEEPSEEK_EFFORTS: &[&str] = &["off", "low", "high", "max"];
/// DeepSeek answers to any name with one of its own models, and these are their limits.
const DEEPSEEK_LIMITS: Facts = Facts { window: Some(1_000_000), output: Some(256_000), efforts: None, price: None };
const DEFAULT_CAP: u64 = 32_000;
/// To keep a prompt for an hour costs twice the input rate.
const LONG_CACHE_PREMIUM: f64 = 2.0;

/// A model as it is known at one moment.
pub(super) struct Model<'a> {
    pub(super) endpoint: &'a Endpoint,
    pub(super) settings: &'a Settings,
    pub(super) name: &'a str,
    pub(super) info: ServerInfo,
    pub(super) lacks_ollama_api: bool,
}

impl Model<'_> {
    pub(super) fn resolve(&self, config: &mut CallConfig) -> Result<ModelInfo, Failure> {
        let refusal = |message| Failure::new(code::INVALID_REQUEST, message);
        self.check_name().map_err(refusal)?;
        if config.max_tokens == Some(0) {
            return Err(refusal("maxTokens must be at least 1".into()));
        }
        let facts = self.facts();
        let wanted = self.wanted_effort(config.reasoning_effort.as_deref()).map_err(refusal)?;
        // An effort outlives a change of model, so one that this model lacks must not fail every request.
        let effort = wanted.and_then(|wanted| facts.efforts.map_or(Some(wanted), |taken| taken.nearest(wanted)));
        config.reasoning_effort = effort.map(str::to_owned);
        config.max_tokens = config.max_tokens.or_else(|| self.default_cap(facts));

        let mut info = ModelInfo::default();
        info.context_window = facts.window;
        info.price = facts.price;
        info.reports_cost = self.endpoint.service().vendor == Vendor::OpenRouter;
        Ok(info)
    }

    fn check_name(&self) -> Result<(), String> {
        let model = self.name;
        if model.trim().is_empty() {
            return Err(format!("name a model, as in {}/<model>", self.endpoint.name));
        }
        // DeepSeek answers to any name with a model of its own, which would hide a mistake.
        if self.endpoint.service().vendor != Vendor::DeepSeek || model.starts_with("deepseek-") {
            return Ok(());
        }
        if Preset::shipped().any(|other| other.name == model) {
            return Err(format!("name a model, as in {model}/<model>"));
        }
        if self.endpoint.is_hosted() && self.settings.model(model).is_none() {
            return Err(format!(
                "DeepSeek has no model `{model}`; write provider/model, as `troupe models` lists them"
            ));
        }
        Ok(())
    }

    fn wanted_effort(&self, asked: Option<&str>) -> Result<Option<&'static str>, String> {
        let (efforts, default) = match (self.settings.thinking, self.endpoint.preset.vendor) {
            (Some(Thinking::Disabled), _) => (&["off"][..], Some("off")),
            (_, Vendor::DeepSeek) => (DEEPSEEK_EFFORTS, Some("high")),
            _ => (&EFFORTS[..], None),
        };
        let Some(wanted) = asked.or(self.settings.reasoning_effort.as_deref()).or(default) else {
            return Ok(None);
        };
        let provider = &self.endpoint.name;
        match efforts.iter().find(|effort| **effort == wanted) {
            Some(effort) => Ok(Some(effort)),
            None => Err(format!("{provider} has no reasoning effort `{wanted}`; use {}", efforts.join(", "))),
        }
    }

    fn default_cap(&self, facts: Facts) -> Option<u64> {
        let configured = self.settings.model(self.name).and_then(|model| model.max_tokens);
        if let Some(cap) = configured.or(self.settings.max_tokens) {
            return Some(cap.get());
        }
        let service = self.endpoint.service();
        let cap = match facts.output {
            // It holds back credit for the whole cap, and passes over providers that have a lower one.
            _ if service.vendor == Vendor::OpenRouter && self.wire() == Wire::Chat => return None,
            Some(output) => output.min(service.max_tokens.unwrap_or(DEFAULT_CAP)),
            // Messages requires a cap, and without one a local model may write until its window is full.
            None if self.wire() == Wire::Messages || self.info.server != Server::Other => DEFAULT_CAP,
            None => return None,
        };
        Some(facts.window.map_or(cap, |window| cap.min(window.div_ceil(2))))
    }

    pub(super) fn facts(&self) -> Facts {
        let configured = self.settings.model(self.name);
        let is_ollama = self.wire() == Wire::Ollama;
        let window = self.endpoint.given_window(self.name, is_ollama);
        let given = Facts { window, price: configured.and_then(|model| model.price), ..Facts::default() };
        // Ollama makes whatever window it is asked for.
        let asked_for = Facts { window: is_ollama.then_some(OLLAMA_WINDOW), ..Facts::default() };

        let mut facts = given.or(self.info.facts).or(asked_for).or(self.listed());
        facts.window = facts.window.into_iter().chain(self.info.largest_window).min();
        facts
    }

    fn listed(&self) -> Facts {
        let service = self.endpoint.service();
        let mut facts = match (table::facts(service.name, self.name), service.vendor) {
            (Some(facts), _) => facts,
            (None, Vendor::DeepSeek) => DEEPSEEK_LIMITS,
            (None, _) => {
                let makers = Preset::facts_from_maker(self.name).unwrap_or_default();
                // Another server has its own limits and prices, but the efforts are the model's.
                if service.resells { makers } else { Facts { efforts: makers.efforts, ..Facts::default() } }
            }
        };
        let cached_long = self.settings.cache_retention == CacheRetention::Long && self.name.contains("claude");
        if let Some(price) = facts.price.as_mut().filter(|_| cached_long) {
            price.cache_write = Some(price.input * LONG_CACHE_PREMIUM);
            if let Some(tier) = &mut price.long_prompt {
                tier.cache_write = Some(tier.input * LONG_CACHE_PREMIUM);
            }
        }
        facts
    }

    /// Ollama is spoken to in its own wire on any route, since on the others it cuts a long prompt without a word.
    pub(super) fn wire(&self) -> Wire {
        match (self.endpoint.configured_wire(), self.lacks_ollama_api) {
            (Wire::Ollama, true) => Wire::Chat,
            (_, false) if self.info.server == Server::Ollama => Wire::Ollama,
            (wire, _) => wire,
        }
    }

    pub(super) fn timeouts(&self) -> Timeouts {
        self.settings.timeouts(self.endpoint.preset.is_local() || self.info.server != Server::Other)
    }

    pub(super) fn dialect(&self) -> Dialect {
        let wire = self.wire();
        let vendor = self.endpoint.service().vendor;
        let separates_reasoning = matches!(vendor, Vendor::DeepSeek | Vendor::Anthropic | Vendor::OpenAi);
        Dialect {
            wire,
            vendor: if wire == Wire::Ollama { Vendor::Ollama } else { vendor },
            cache: self.settings.cache_retention,
            compat: self.settings.model(self.name).and_then(|model| model.compat).unwrap_or(self.settings.compat),
            window: if wire == Wire::Ollama { self.facts().window } else { None },
            reads_tags: !(separates_reasoning && self.endpoint.is_hosted()),
        }
    }
}
