//! Self-extension: tools with which an agent writes script plugins for itself. Its log says which
//! are defined and which run, so they come back with it.

mod running;

use std::collections::BTreeSet;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use troupe_kernel::{Cell, Ctx, Fault, Plugin};
use troupe_messages::agent::Setup;
use troupe_messages::log::Record;
use troupe_messages::policy::{Approval, Verdict};
use troupe_messages::prompt::Section;
use troupe_messages::tools::{Call, Effects, Tool, ToolError};

/// A person must be able to read it before they approve it.
const MAX_SOURCE: usize = 32 << 10;

const GUIDE: &str = "You can extend yourself with a plugin: one ES module, without imports, files, network or timers, \
that exports `apply(ctx)`. There it may call:
- ctx.tools.register({name, description, parameters, execute(args, call)}), where `parameters` is a JSON Schema. \
`await call.execute(tool, args)` runs one of your other tools and gives {text, error}.
- ctx.tools.guard(call => reason), which denies a call by returning text; `call` has `name` and `arguments`.
- ctx.systemPrompt.section({name, text}).
Save it with cordis_define, then start it with cordis_run. It serves you alone, with your permissions.";

/// Lets an agent inspect the plugin tree, and define, run and stop script plugins of its own.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SelfExtension {}

/// An agent has saved a plugin's text.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Defined {
    /// Letters, digits, `-` and `_`. It replaces an earlier definition of that name.
    name: String,
    /// The module's text.
    source: String,
}

impl Record for Defined {
    const TYPE: &'static str = "extension/defined";
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Named {
    /// The plugin's name.
    name: String,
}

#[derive(Deserialize, JsonSchema)]
struct Nothing {}

impl Plugin for SelfExtension {
    const NAME: &'static str = "tool-cordis";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let about = "List the plugins that run in this harness, and your own.";
        ctx.register(Tool::new("cordis_inspect", about, inspect).effects(Effects::None).parallel())?;
        let about = "Save a plugin for yourself, without running it.";
        ctx.register(Tool::new("cordis_define", about, define).effects(Effects::Repeatable))?;
        let about = "Start a plugin that you defined, or restart it with its new text. The user must approve.";
        ctx.register(Tool::new("cordis_run", about, run))?;
        ctx.register(Tool::new("cordis_stop", "Stop a plugin of yours.", stop).effects(Effects::Repeatable))?;
        ctx.register(Section::new("tool:cordis", 190, GUIDE).for_tool("cordis_define"))?;
        ctx.on_parallel(|setup: Arc<Setup>| async move { running::restore(&setup.agent).await });
        Ok(())
    }
}

async fn inspect(_: Nothing, call: Call) -> Result<String, ToolError> {
    let describe = |cell: &Cell| {
        let status = cell.status();
        json!({ "name": cell.name(), "state": status.state, "restarts": status.restarts })
    };
    // Only the top: other agents' actors are no business of this one.
    let profile: Vec<_> = call.ctx.cell().root().children().iter().map(describe).collect();
    let own = |cell: &Cell| json!({ "name": cell.name(), "status": cell.status() });
    let running: Vec<_> = running::list(&call.agent).await?.iter().map(own).collect();
    let defined: BTreeSet<_> = call.agent.session().state().own().map(|it: Defined| it.name).collect();
    Ok(json!({ "profile": profile, "defined": defined, "running": running }).to_string())
}

async fn define(plugin: Defined, call: Call) -> Result<String, ToolError> {
    let Defined { name, source } = &plugin;
    if !(1..=64).contains(&name.len()) || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
        return Err(ToolError::new("INVALID_ARGS", "a name has 1 to 64 letters, digits, `-` and `_`"));
    }
    if source.len() > MAX_SOURCE {
        return Err(ToolError::new("INVALID_ARGS", format!("a plugin may have {} KiB of text", MAX_SOURCE >> 10)));
    }
    let done = format!("Saved `{name}`. Start it with cordis_run.");
    call.agent.session().append(plugin).await?;
    Ok(done)
}

async fn run(Named { name }: Named, call: Call) -> Result<String, ToolError> {
    let defined = call.agent.session().state().own::<Defined>().rfind(|defined| defined.name == name);
    let unknown = || ToolError::new("NOT_FOUND", format!("no plugin `{name}` is defined; use cordis_define first"));
    let source = defined.ok_or_else(unknown)?.source;
    // Asked here and not by a listener, which an earlier listener could skip.
    let verdict = call.ctx.service::<dyn Approval>()?.request(&call, &format!("run this plugin:\n{source}")).await;
    if verdict != Verdict::AllowedOnce {
        return Err(ToolError::new("APPROVAL_DENIED", "the plugin was not started, since nobody approved it"));
    }
    running::stop(&call.agent, &name).await?;
    running::start(&call.agent, name.clone(), source).await?;
    Ok(format!("`{name}` is running; what it adds applies from your next step."))
}

async fn stop(Named { name }: Named, call: Call) -> Result<String, ToolError> {
    let was_running = running::stop(&call.agent, &name).await?;
    Ok(if was_running { format!("Stopped `{name}`.") } else { format!("`{name}` was not running.") })
}
