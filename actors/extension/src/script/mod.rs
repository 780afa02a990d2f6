//! A plugin that is a JavaScript module. It runs on a thread of its own, and sees no file or socket.

mod engine;

use std::num::{NonZeroU16, NonZeroU32};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tokio::io::AsyncReadExt;
use troupe_kernel::{Ctx, Fault, Plugin};

pub(crate) use self::engine::Script;
use crate::bridge::{self, Options};

pub(crate) const MAX_SOURCE: usize = 4 << 20;

/// Runs a JavaScript module as a plugin. All agents share it.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct ScriptPlugin {
    /// The module, which exports `apply(ctx, config)`.
    pub(crate) file: PathBuf,
    /// Where a relative `file` starts. Default: the folder of the patch.
    #[serde(default)]
    pub(crate) cwd: PathBuf,
    /// Handed to `apply`.
    #[serde(default)]
    pub(crate) config: Value,
    /// How long it may compute without waiting, in milliseconds of CPU time. Default: 1000.
    pub(crate) cpu_ms: Option<NonZeroU32>,
    /// How much memory it may hold, in MiB. Default: 64.
    pub(crate) memory_mb: Option<NonZeroU16>,
    /// The text that first started. A restart runs it again, whatever has become of the file.
    #[serde(skip)]
    pub(crate) started_with: Arc<OnceLock<String>>,
}

impl Plugin for ScriptPlugin {
    const NAME: &'static str = "script-plugin";
    const FOREIGN: bool = true;

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let source = match self.started_with.get() {
            Some(source) => source.clone(),
            None => self.read().await?,
        };
        let mut script = Script::new(self.file.to_string_lossy().into_owned(), source.clone());
        script.cpu = self.cpu_ms.map_or(script.cpu, |millis| Duration::from_millis(millis.get().into()));
        script.memory_mb = self.memory_mb.map_or(script.memory_mb, NonZeroU16::get);
        bridge::connect(&ctx, script.run(&ctx)?, Options { config: self.config, author: None }).await?;
        let _ = self.started_with.set(source);
        Ok(())
    }
}

impl ScriptPlugin {
    async fn read(&self) -> Result<String, Fault> {
        let path = self.cwd.join(&self.file);
        let mut source = String::new();
        let read =
            async { tokio::fs::File::open(&path).await?.take(MAX_SOURCE as u64 + 1).read_to_string(&mut source).await };
        match read.await {
            Ok(length) if length <= MAX_SOURCE => Ok(source),
            Ok(_) => Err(format!("{} is larger than the limit of {} MiB", path.display(), MAX_SOURCE >> 20).into()),
            Err(error) => Err(format!("cannot read {}: {error}", path.display()).into()),
        }
    }
}
