//! Self-extension: tools with which an agent writes script plugins for itself. Its log says which
//! are defined and which run, so they come back with it. A running one is a row in its scope.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use troupe_kernel::{Cell, Ctx, Fault, Plugin, Row};
use troupe_messages::agent::{Agent, Setup};
use troupe_messages::ids::SessionId;
use troupe_messages::log::Record;
use troupe_messages::policy::{Approval, Verdict};
use troupe_messages::prompt::Section;
use troupe_messages::tools::{Call, Effects, Tool, ToolError};

use crate::bridge::{self, Options};
use crate::script::Script;

/// A person must be able to read it before they approve it.
const MAX_SOURCE: usize = 32 << 10;
const MAX_RUNNING: usize = 8;
/// Starts the id of each such row.
const ROW_PREFIX: &str = "plugin:";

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

/// From here on an agent's plugin runs with this approved text or, without one, is stopped.
#[derive(Serialize, Deserialize)]
struct Switched {
    name: String,
    source: Option<String>,
}

impl Record for Switched {
    const TYPE: &'static str = "extension/switched";
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Named {
    /// The plugin's name.
    name: String,
}

#[derive(Deserialize, JsonSchema)]
struct Nothing {}

#[derive(Clone)]
struct OwnPlugin {
    script: Script,
    author: SessionId,
}

impl Plugin for OwnPlugin {
    const NAME: &'static str = "own-plugin";
    const FOREIGN: bool = true;

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        bridge::connect(&ctx, self.script.run(&ctx)?, Options { config: Value::Null, author: Some(self.author) }).await
    }
}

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
        ctx.on_parallel(|setup: Arc<Setup>| async move { restore(&setup.agent).await });
        Ok(())
    }
}

async fn restore(agent: &Agent) -> Result<(), Fault> {
    let latest: BTreeMap<_, _> = agent.session().state().own().map(|it: Switched| (it.name, it.source)).collect();
    for (name, source) in latest.into_iter().filter_map(|(name, source)| Some((name, source?))) {
        // Its tool's name may have been taken since, which must not lock the session.
        if let Err(fault) = mount(agent, &name, source).await {
            tracing::warn!("the plugin `{name}` of agent {} did not start again: {fault}", agent.id());
        }
    }
    Ok(())
}

fn running(agent: &Agent) -> Vec<Cell> {
    agent.ctx().cell().children().into_iter().filter(|cell| cell.name().starts_with(ROW_PREFIX)).collect()
}

async fn mount(agent: &Agent, name: &str, source: String) -> Result<(), Fault> {
    if running(agent).len() >= MAX_RUNNING {
        return Err(format!("at most {MAX_RUNNING} plugins may run; stop one first").into());
    }
    let plugin = OwnPlugin { script: Script::new(format!("{name}.js"), source), author: agent.id().clone() };
    let row = agent.ctx().mount_all([Row::new(plugin).with_id(format!("{ROW_PREFIX}{name}"))]).await?.remove(0);
    // A row that is only stopped would keep its place, and its guard would deny every call.
    agent.ctx().detach(async move {
        row.cell().finished().await;
        row.unload().await;
    });
    Ok(())
}

/// Tells whether it was running.
async fn switch_off(agent: &Agent, name: &str) -> Result<bool, Fault> {
    agent.session().append(Switched { name: name.to_owned(), source: None }).await?;
    let is_named = |cell: &Cell| cell.name().strip_prefix(ROW_PREFIX) == Some(name);
    let Some(row) = running(agent).into_iter().find(is_named) else { return Ok(false) };
    row.stop().await;
    Ok(true)
}

async fn inspect(_: Nothing, call: Call) -> Result<String, ToolError> {
    let describe = |cell: &Cell| {
        let status = cell.status();
        json!({ "name": cell.name(), "state": status.state, "restarts": status.restarts })
    };
    // Only the top: other agents' actors are no business of this one.
    let profile: Vec<_> = call.ctx.cell().root().children().iter().map(describe).collect();
    let own = |cell: &Cell| json!({ "name": cell.name(), "status": cell.status() });
    let running: Vec<_> = running(&call.agent).iter().map(own).collect();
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
    switch_off(&call.agent, &name).await?;
    mount(&call.agent, &name, source.clone()).await?;
    call.agent.session().append(Switched { name: name.clone(), source: Some(source) }).await?;
    Ok(format!("`{name}` is running; what it adds applies from your next step."))
}

async fn stop(Named { name }: Named, call: Call) -> Result<String, ToolError> {
    let was_running = switch_off(&call.agent, &name).await?;
    Ok(if was_running { format!("Stopped `{name}`.") } else { format!("`{name}` was not running.") })
}
