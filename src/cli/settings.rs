//! Settings of the process, as opposed to those of plugins: `settings.toml` in the home, under the environment.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use config::{Config, File, FileFormat, Source};
use serde::{Deserialize, Deserializer};
use tracing::level_filters::LevelFilter;
use troupe::kernel::KernelBuilder;
use troupe_profiles::{Environment, suggest};
use troupe_text::saved;

const KEYS: [&str; 5] = ["model", "log", "arbiters", "undo_deadline_ms", "policy_deadline_ms"];
const MAX_ARBITERS: usize = 1024;
const MAX_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
pub(super) struct Settings {
    #[serde(skip)]
    pub(super) file: Option<PathBuf>,
    pub(super) model: Option<String>,
    /// The least grave diagnostics that are shown.
    #[serde(deserialize_with = "level")]
    pub(super) log: LevelFilter,
    arbiters: Option<NonZeroUsize>,
    undo_deadline_ms: Option<NonZeroU32>,
    policy_deadline_ms: Option<NonZeroU32>,
}

impl Settings {
    pub(super) fn read(environment: &Environment) -> anyhow::Result<Self> {
        let path = environment.home().join("settings.toml");
        let mut layers = Config::builder().set_default("log", "warn")?;
        let found = path.metadata().ok();
        if let Some(metadata) = &found {
            ensure!(metadata.len() <= MAX_BYTES, "{}: larger than the limit of 1 MiB", path.display());
            let unreadable = || format!("cannot read {}", path.display());
            let bytes = std::fs::read(&path).with_context(unreadable)?;
            let text = saved::text(&bytes).map_err(|why| anyhow!("{} {why}", path.display()))?;
            let file = Config::builder().add_source(File::from_str(text, FileFormat::Toml)).build();
            let file = file.with_context(unreadable)?;
            if let Some(key) = file.collect()?.into_keys().filter(|key| !KEYS.contains(&key.as_str())).min() {
                bail!("{}: unknown key `{key}`{}", path.display(), suggest(&key, KEYS));
            }
            layers = layers.add_source(file);
        }
        for key in KEYS {
            let variable = environment.variables().get(&format!("TROUPE_{}", key.to_uppercase()));
            layers = layers.set_override_option(key, variable.filter(|value| !value.is_empty()).cloned())?;
        }
        let whence = || format!("a setting in {} or its TROUPE_ variable is wrong", path.display());
        let settings: Self = layers.build()?.try_deserialize().with_context(whence)?;
        if settings.arbiters.is_some_and(|count| count.get() > MAX_ARBITERS) {
            bail!("{}: `arbiters` may be at most {MAX_ARBITERS}", whence());
        }
        Ok(Self { file: found.map(|_| path), ..settings })
    }

    pub(super) fn apply(&self, kernel: KernelBuilder) -> KernelBuilder {
        let millis = |count: NonZeroU32| Duration::from_millis(count.get().into());
        let kernel = self.arbiters.into_iter().fold(kernel, KernelBuilder::arbiters);
        let kernel = self.undo_deadline_ms.map(millis).into_iter().fold(kernel, KernelBuilder::undo_deadline);
        self.policy_deadline_ms.map(millis).into_iter().fold(kernel, KernelBuilder::policy_deadline)
    }
}

fn level<'de, D: Deserializer<'de>>(name: D) -> Result<LevelFilter, D::Error> {
    String::deserialize(name)?.parse().map_err(serde::de::Error::custom)
}
