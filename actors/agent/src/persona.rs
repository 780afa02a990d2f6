//! A preset's persona, which shadows the profile's.

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Next, Plugin};
use troupe_messages::prompt::{Assembly, Section};

/// Who the agents of a preset are told that they are.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Persona {
    /// Opens the system prompt.
    prefix: String,
    /// Closes it.
    #[serde(default)]
    suffix: String,
    /// The prefix is the whole system prompt.
    #[serde(default)]
    complete: bool,
    /// Default: true.
    include_runtime_context: Option<bool>,
}

impl Plugin for Persona {
    const NAME: &'static str = "persona";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let [mut prefix, suffix] = sections(self.prefix, self.suffix);
        prefix.complete = self.complete;
        ctx.register(prefix)?;
        ctx.register(suffix)?;
        if self.include_runtime_context == Some(false) {
            ctx.around(|mut assembly: Assembly, next: Next<Assembly>| async move {
                assembly.context.clear();
                next.run(assembly).await
            });
        }
        Ok(())
    }
}

/// The profile and presets use the same names, so that one replaces the other.
pub(crate) fn sections(prefix: String, suffix: String) -> [Section; 2] {
    [Section::new("persona:prefix", 0, prefix), Section::new("persona:suffix", 10_000, suffix)]
}
