//! The settings of compaction, and those that hold for one model.

use std::num::NonZeroU64;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_messages::llm::CallConfig;

/// `deny_unknown_fields` rules out `flatten`, so the shared keys are spelt into each struct.
macro_rules! with_settings {
    ($(#[$doc:meta])* $visibility:vis struct $name:ident { $($own:tt)* }) => {
        $(#[$doc])*
        #[derive(Clone, Deserialize, JsonSchema)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        $visibility struct $name {
            /// Compact when this share of the window is used. Default: 0.8.
            threshold_ratio: Option<f64>,
            /// Also compact when fewer tokens than this are free. Default: 0.
            headroom_tokens: Option<u64>,
            /// The share of the window that stays word for word. Default: 0.16.
            retain_ratio: Option<f64>,
            /// The same in tokens.
            retain_tokens: Option<u64>,
            /// Who writes summaries. Default: the agent's own provider.
            summarization_provider: Option<String>,
            /// Default: the agent's own model.
            summarization_model: Option<String>,
            /// The output limit of a summary request. Default: 16384.
            max_tokens: Option<NonZeroU64>,
            /// More rounds while the history is still over the threshold. Default: 1.
            compaction_retries: Option<u32>,
            /// Rounds after the provider has refused a request as too large. Default: 3.
            max_overflow_retries: Option<u32>,
            $($own)*
        }

        impl $name {
            fn apply_to(&self, policy: &mut Policy) -> Result<(), String> {
                policy.threshold = self.threshold_ratio.unwrap_or(policy.threshold);
                policy.headroom = self.headroom_tokens.unwrap_or(policy.headroom);
                policy.retain = match (self.retain_ratio, self.retain_tokens) {
                    (Some(_), Some(_)) => return Err("set retainRatio or retainTokens, not both".into()),
                    (ratio, tokens) => ratio.map(Retain::Ratio).or(tokens.map(Retain::Tokens)).unwrap_or(policy.retain),
                };
                match (&self.summarization_provider, &self.summarization_model) {
                    (Some(provider), Some(model)) => policy.summariser = Some(CallConfig::new(provider, model)),
                    (None, None) => {}
                    _ => return Err("set summarizationProvider and summarizationModel together".into()),
                }
                policy.summary_tokens = self.max_tokens.map_or(policy.summary_tokens, NonZeroU64::get);
                policy.pressure_retries = self.compaction_retries.unwrap_or(policy.pressure_retries);
                policy.overflow_retries = self.max_overflow_retries.unwrap_or(policy.overflow_retries);
                policy.check()
            }
        }
    };
}

with_settings! {
    /// Keeps conversations within their model's window, by pruning and summarising.
    pub(crate) struct CompactionBasic {
        /// Settings for single models, over the others here.
        model_policies: Option<Vec<ModelPolicy>>,
        /// Whether to compact without being asked. Default: true.
        pub(super) auto: Option<bool>,
    }
}

with_settings! {
    struct ModelPolicy {
        /// The provider that these settings are for.
        provider: String,
        /// The model that they are for.
        model: String,
    }
}

#[derive(Clone, Copy)]
enum Retain {
    Ratio(f64),
    Tokens(u64),
}

#[derive(Clone)]
pub(super) struct Policy {
    threshold: f64,
    headroom: u64,
    retain: Retain,
    pub(super) summariser: Option<CallConfig>,
    pub(super) summary_tokens: u64,
    pub(super) pressure_retries: u32,
    pub(super) overflow_retries: u32,
}

impl Policy {
    fn check(&self) -> Result<(), String> {
        if !(self.threshold > 0.0 && self.threshold <= 1.0) {
            return Err(format!("thresholdRatio must be above 0 and at most 1, not {}", self.threshold));
        }
        match self.retain {
            Retain::Ratio(ratio) if !(0.0..self.threshold).contains(&ratio) => {
                Err(format!("retainRatio must be from 0 to below thresholdRatio ({}), not {ratio}", self.threshold))
            }
            _ => Ok(()),
        }
    }

    /// The size at which a request is due for compaction. Headroom takes at most half of a small window.
    pub(super) fn threshold(&self, window: u64) -> u64 {
        ((window as f64 * self.threshold) as u64).min(window - self.headroom.min(window / 2))
    }

    /// How much of the end stays word for word.
    pub(super) fn retain(&self, window: u64) -> u64 {
        match self.retain {
            Retain::Ratio(ratio) => (window as f64 * ratio) as u64,
            Retain::Tokens(tokens) => tokens.min(self.threshold(window) / 2),
        }
    }
}

pub(super) struct Policies {
    general: Policy,
    by_model: Vec<(ModelPolicy, Policy)>,
}

impl Policies {
    pub(super) fn new(config: CompactionBasic) -> Result<Self, String> {
        let mut general = Policy {
            threshold: 0.8,
            headroom: 0,
            retain: Retain::Ratio(0.16),
            summariser: None,
            summary_tokens: 16_384,
            pressure_retries: 1,
            overflow_retries: 3,
        };
        config.apply_to(&mut general)?;
        let mut by_model: Vec<(ModelPolicy, _)> = Vec::new();
        for own in config.model_policies.unwrap_or_default() {
            let name = format!("modelPolicies, {}/{}", own.provider, own.model);
            let mut policy = general.clone();
            if by_model.iter().any(|(other, _)| (&other.provider, &other.model) == (&own.provider, &own.model)) {
                return Err(format!("{name}: it is listed twice"));
            }
            own.apply_to(&mut policy).map_err(|why| format!("{name}: {why}"))?;
            by_model.push((own, policy));
        }
        Ok(Self { general, by_model })
    }

    pub(super) fn of(&self, config: &CallConfig) -> &Policy {
        let own = self.by_model.iter().find(|(own, _)| own.provider == config.provider && own.model == config.model);
        own.map_or(&self.general, |(_, policy)| policy)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn policies(config: Value) -> Result<Policies, String> {
        Policies::new(serde_json::from_value(config).unwrap())
    }

    #[test]
    fn a_models_own_settings_lie_over_the_general_ones() {
        let own = json!({"provider": "p", "model": "small", "headroomTokens": 400, "retainTokens": 50});
        let policies = policies(json!({"thresholdRatio": 0.7, "modelPolicies": [own]})).unwrap();
        let sizes = |model| {
            let policy = policies.of(&CallConfig::new("p", model));
            (policy.threshold(1000), policy.retain(1000))
        };
        assert_eq!([sizes("small"), sizes("large")], [(600, 50), (700, 160)]);
    }

    #[test]
    fn settings_that_contradict_each_other_are_refused_by_name() {
        for (config, named) in [
            (json!({"thresholdRatio": 80}), "thresholdRatio"),
            (json!({"retainRatio": 0.9}), "retainRatio"),
            (json!({"retainRatio": 0.1, "retainTokens": 5}), "not both"),
            (json!({"modelPolicies": [{"provider": "p", "model": "m", "summarizationModel": "s"}]}), "p/m"),
        ] {
            assert!(policies(config).is_err_and(|why| why.contains(named)), "{named}");
        }
    }
}
