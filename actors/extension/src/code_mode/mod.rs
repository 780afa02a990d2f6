//! Code mode: the model gets one tool, `run_code`, whose JavaScript calls the others.

mod declarations;
mod engine;
mod run;

use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Next, Plugin, Service};
use troupe_messages::prompt::Assembly;
use troupe_messages::tools::{CodeMode, Presentation, Tool};

use self::declarations::Declarations;

const RUN_CODE: &str = "run_code";
const DEFAULT_OVERLAP: usize = 10;

/// The limits of `run_code` scripts. The row does nothing until code mode is turned on.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct CodeRuntime {
    /// How long a script may compute, waits for tools not counted. Default: 120,000.
    timeout_ms: Option<NonZeroU64>,
    /// The most that a call's own `timeoutMs` can be. Default: 600,000.
    max_timeout_ms: Option<NonZeroU64>,
    /// How much a script may print. Default: 64 MiB.
    max_output_bytes: Option<NonZeroUsize>,
    /// A script's memory. Default: 512.
    max_old_generation_size_mb: Option<NonZeroUsize>,
    /// How many of a script's calls may wait their turn. Default: 10,000.
    max_pending_calls: Option<NonZeroUsize>,
}

#[derive(Clone, Copy)]
struct Limits {
    computing: Duration,
    longest_deadline: Duration,
    memory_bytes: usize,
    output_bytes: usize,
    pending_calls: usize,
    overlap: usize,
}

impl Plugin for CodeRuntime {
    const NAME: &'static str = "ptc-runtime-node";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide::<dyn CodeMode>(Arc::new(self))?)
    }
}

impl CodeMode for CodeRuntime {
    fn enable(&self, ctx: &Ctx, overlap: Option<NonZeroUsize>) -> Result<(), Fault> {
        let limits = Limits {
            computing: Duration::from_millis(self.timeout_ms.map_or(120_000, NonZeroU64::get)),
            longest_deadline: Duration::from_millis(self.max_timeout_ms.map_or(600_000, NonZeroU64::get)),
            memory_bytes: self.max_old_generation_size_mb.map_or(512, NonZeroUsize::get).saturating_mul(1 << 20),
            output_bytes: self.max_output_bytes.map_or(64 << 20, NonZeroUsize::get),
            pending_calls: self.max_pending_calls.map_or(10_000, NonZeroUsize::get),
            overlap: overlap.map_or(DEFAULT_OVERLAP, NonZeroUsize::get),
        };
        let body = move |arguments, call| run::run_code(arguments, call, limits);
        ctx.register(Tool::new(RUN_CODE, declarations::USAGE, body))?;

        let declarations = Arc::new(Declarations::default());
        // Outermost, so that other listeners see, and may change, the tools themselves.
        ctx.first().around(move |assembly: Assembly, next: Next<Assembly>| {
            let declarations = declarations.clone();
            async move {
                let mut assembly = next.run(assembly).await?;
                assembly.tools = declarations.fold(&assembly.tools);
                Ok(assembly)
            }
        });
        Ok(())
    }
}

/// Chooses how the agents of a preset are offered their tools.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ToolPresentation {
    mode: Presentation,
}

impl Plugin for ToolPresentation {
    const NAME: &'static str = "agent-tool-presentation";
    const INJECT: &'static [&'static str] = &[<dyn CodeMode>::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        if self.mode == Presentation::Ptc {
            return ctx.service::<dyn CodeMode>()?.enable(&ctx, None);
        }
        ctx.restrict(|tool: &Tool| tool.spec.name != RUN_CODE);
        Ok(())
    }
}
