//! What holds for one model of a provider: the settings first, then what its server said, then the table.

use std::num::NonZeroU64;
use std::sync::atomic::Ordering;

use troupe_messages::llm::{CallConfig, EFFORTS, Failure, ModelInfo, code};

use super::discovery::{Found, Server};
use super::endpoint::Endpoint;
use super::models::Facts;
use super::preset::Preset;
use super::settings::Thinking;
use crate::wire::{CacheRetention, Dialect, Vendor, Wire};

const DEEPSEEK_EFFORTS: &[&str] = &["off", "low", "high", "max"];
/// DeepSeek answers to any name with one of its own models, and these are their limits.
const DEEPSEEK_LIMITS: Facts = Facts { window: Some(1_000_000), output: Some(256_000), efforts: None, price: None };
/// Room for an agent's work, with a cache that still fits beside a model on a laptop.
pub(super) const OLLAMA_WINDOW: u64 = 32_768;
const DEFAULT_CAP: u64 = 32_000;
/// To keep a prompt for an hour costs twice the input rate.
const LONG_CACHE_PREMIUM: f64 = 2.0;

impl Endpoint {
    pub(super) fn resolve(&self, config: &mut CallConfig) -> Result<ModelInfo, Failure> {
        let refusal = |message| Failure::new(code::INVALID_REQUEST, message);
        self.check_name(&config.model).map_err(refusal)?;
        if config.max_tokens == Some(0) {
            return Err(refusal("maxTokens must be at least 1".into()));
        }
        let facts = self.facts(&config.model);
        let wanted = self.wanted_effort(config.reasoning_effort.as_deref()).map_err(refusal)?;
        // An effort outlives a change of model, so one that this model lacks must not fail every request.
        let effort = wanted.and_then(|wanted| facts.efforts.map_or(Some(wanted), |taken| taken.nearest(wanted)));
        config.reasoning_effort = effort.map(str::to_owned);
        config.max_tokens = config.max_tokens.or_else(|| self.default_cap(&config.model, facts));

        let mut info = ModelInfo::default();
        info.context_window = facts.window;
        info.price = facts.price;
        info.reports_cost = self.service().vendor == Vendor::OpenRouter;
        Ok(info)
    }

    fn check_name(&self, model: &str) -> Result<(), String> {
        if model.trim().is_empty() {
            return Err(format!("name a model, as in {}/<model>", self.name));
        }
        // DeepSeek answers to any name with a model of its own, which would hide a mistake.
        if self.service().vendor != Vendor::DeepSeek || model.starts_with("deepseek-") {
            return Ok(());
        }
        if Preset::shipped().any(|other| other.name == model) {
            return Err(format!("name a model, as in {model}/<model>"));
        }
        if self.is_hosted() && self.settings.model(model).is_none() {
            return Err(format!(
                "DeepSeek has no model `{model}`; write provider/model, as `troupe models` lists them"
            ));
        }
        Ok(())
    }

    fn wanted_effort(&self, asked: Option<&str>) -> Result<Option<&'static str>, String> {
        let (efforts, default) = match (self.settings.thinking, self.preset.vendor) {
            (Some(Thinking::Disabled), _) => (&["off"][..], Some("off")),
            (_, Vendor::DeepSeek) => (DEEPSEEK_EFFORTS, Some("high")),
            _ => (&EFFORTS[..], None),
        };
        let Some(wanted) = asked.or(self.settings.reasoning_effort.as_deref()).or(default) else { return Ok(None) };
        match efforts.iter().find(|effort| **effort == wanted) {
            Some(effort) => Ok(Some(effort)),
            None => Err(format!("{} has no reasoning effort `{wanted}`; use {}", self.name, efforts.join(", "))),
        }
    }

    fn default_cap(&self, model: &str, facts: Facts) -> Option<u64> {
        let configured = self.settings.model(model).and_then(|model| model.max_tokens);
        if let Some(cap) = configured.or(self.settings.max_tokens) {
            return Some(cap.get());
        }
        let service = self.service();
        let cap = match facts.output {
            // It holds back credit for the whole cap, and passes over providers that have a lower one.
            _ if service.vendor == Vendor::OpenRouter && self.wire(model) == Wire::Chat => return None,
            Some(output) => output.min(service.max_tokens.unwrap_or(DEFAULT_CAP)),
            // Messages requires a cap, and without one a local model may write until its window is full.
            None if self.wire(model) == Wire::Messages || self.found(model).server != Server::Other => DEFAULT_CAP,
            None => return None,
        };
        Some(facts.window.map_or(cap, |window| cap.min(window.div_ceil(2))))
    }

    pub(super) fn found(&self, model: &str) -> Found {
        self.answers.get(model).unwrap_or_default()
    }

    pub(super) fn facts(&self, model: &str) -> Facts {
        let (found, configured) = (self.found(model), self.settings.model(model));
        let is_ollama = self.wire(model) == Wire::Ollama;
        let window = self.given_window(model, is_ollama);
        let given = Facts { window, price: configured.and_then(|model| model.price), ..Facts::default() };
        // Ollama makes whatever window it is asked for.
        let asked_for = Facts { window: is_ollama.then_some(OLLAMA_WINDOW), ..Facts::default() };

        let mut facts = given.or(found.facts).or(asked_for).or(self.listed(model));
        facts.window = facts.window.into_iter().chain(found.largest_window).min();
        facts
    }

    /// The window that the settings or the environment name.
    pub(super) fn given_window(&self, model: &str, is_ollama: bool) -> Option<u64> {
        let variable = self.host.setting("CONTEXT_WINDOW").or_else(|| {
            self.host.var("OLLAMA_CONTEXT_LENGTH").filter(|_| is_ollama || self.preset.vendor == Vendor::Ollama)
        });
        let configured = self.settings.model(model).and_then(|model| model.context_window);
        let window = configured.or(self.settings.default_context_window);
        window.or_else(|| variable?.trim().parse().ok()).map(NonZeroU64::get)
    }

    fn listed(&self, model: &str) -> Facts {
        let service = self.service();
        let mut facts = match (service.table().get(model), service.vendor) {
            (Some(facts), _) => facts,
            (None, Vendor::DeepSeek) => DEEPSEEK_LIMITS,
            (None, _) => {
                let makers = Preset::facts_from_maker(model).unwrap_or_default();
                // Another server has its own limits and prices, but the efforts are the model's.
                if service.resells { makers } else { Facts { efforts: makers.efforts, ..Facts::default() } }
            }
        };
        let cached_long = self.settings.cache_retention == CacheRetention::Long && model.contains("claude");
        if let Some(price) = facts.price.as_mut().filter(|_| cached_long) {
            price.cache_write = Some(price.input * LONG_CACHE_PREMIUM);
            price.long_prompt.iter_mut().for_each(|tier| tier.cache_write = Some(tier.input * LONG_CACHE_PREMIUM));
        }
        facts
    }

    /// The models that are configured, then those that are built in.
    pub(super) fn models(&self) -> Vec<String> {
        let built_in = self.service().table().names().filter(|name| self.settings.model(name).is_none());
        self.settings.model_names().map(String::from).chain(built_in.map(String::from)).collect()
    }

    /// Ollama is spoken to in its own wire on any route, since on the others it cuts a long prompt without a word.
    fn wire(&self, model: &str) -> Wire {
        match (self.configured_wire(), self.lacks_ollama_api.load(Ordering::Relaxed)) {
            (Wire::Ollama, true) => Wire::Chat,
            (_, false) if self.found(model).server == Server::Ollama => Wire::Ollama,
            (wire, _) => wire,
        }
    }

    pub(super) fn dialect(&self, model: &str) -> Dialect {
        let (wire, vendor) = (self.wire(model), self.service().vendor);
        let parts_reasoning = matches!(vendor, Vendor::DeepSeek | Vendor::Anthropic | Vendor::OpenAi);
        Dialect {
            wire,
            vendor: if wire == Wire::Ollama { Vendor::Ollama } else { vendor },
            cache: self.settings.cache_retention,
            compat: self.settings.model(model).and_then(|model| model.compat).unwrap_or(self.settings.compat),
            window: if wire == Wire::Ollama { self.facts(model).window } else { None },
            reads_tags: !(parts_reasoning && self.is_hosted()),
        }
    }
}
