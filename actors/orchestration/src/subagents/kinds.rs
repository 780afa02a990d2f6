//! Telling the model of the user's kinds of subagent, and starting one.
//!
//! An agent that has kinds gets its own copy of the tool, with one more parameter. Others pay nothing.

use std::fmt::Write;
use std::sync::Arc;

use serde_json::json;
use troupe_kernel::{Ctx, Entry, Fault};
use troupe_messages::agent::{Agent, Setup};
use troupe_messages::budget::Budget;
use troupe_messages::llm::ToolSpec;
use troupe_messages::subagent::{Kind, Kinds, NewChild, Specialty};
use troupe_messages::tools::{Tool, ToolError};

/// Claude Code's name for a subagent of no kind, which models have learnt.
const ORDINARY: &str = "general-purpose";

/// The copy of a tool that a root has, for the agents below it to share.
struct Offered(Tool);

impl Entry for Offered {
    fn name(&self) -> &str {
        self.0.name()
    }
}

/// Offers kinds to each agent that sees `tool`.
pub(super) fn offer_through(ctx: &Ctx, tool: Tool) {
    let tool = Arc::new(tool);
    ctx.on_parallel(move |setup: Arc<Setup>| {
        let tool = tool.clone();
        async move { offer(&setup.agent, &tool).await }
    });
}

async fn offer(agent: &Agent, tool: &Tool) -> Result<(), Fault> {
    let ctx = agent.ctx();
    if !ctx.entries::<Tool>().named(tool.name()).is_some_and(|seen| Arc::ptr_eq(&seen.spec, &tool.spec)) {
        return Ok(());
    }
    let mut copy = tool.clone();
    if agent.parent().is_some() {
        let offered = agent.root().ctx().entries::<Offered>();
        let Some(offered) = offered.named(tool.name()) else { return Ok(()) };
        copy.spec = offered.0.spec.clone();
    } else {
        // An agent that cannot delegate by kind is better than one that does not load.
        let kinds = find(agent).await.unwrap_or_else(|fault| {
            tracing::warn!("no kind of subagent is offered: {fault}");
            Vec::new()
        });
        if kinds.is_empty() {
            return Ok(());
        }
        copy.spec = Arc::new(with_kinds(&tool.spec, &kinds));
        ctx.register(Offered(copy.clone()))?;
    }
    Ok(ctx.register(copy)?)
}

async fn find(agent: &Agent) -> Result<Vec<Kind>, Fault> {
    match agent.ctx().service::<dyn Kinds>() {
        Ok(kinds) => kinds.find(agent.root()).await,
        Err(_) => Ok(Vec::new()),
    }
}

fn with_kinds(spec: &ToolSpec, kinds: &[Kind]) -> ToolSpec {
    let mut about = format!("The kind of subagent. Choose one that fits the task, or else {ORDINARY}.");
    for kind in kinds {
        let _ = write!(about, "\n- {}: {}", kind.name, kind.description);
    }
    let mut parameters = spec.parameters.clone();
    parameters["properties"]["subagent_type"] = json!({"type": "string", "description": about});
    ToolSpec::new(&spec.name, &spec.description, parameters)
}

/// The kind that a call names, or none for an ordinary child.
pub(super) async fn choose(parent: &Agent, name: &str, provider: &str) -> Result<Option<Kind>, ToolError> {
    let mut kinds = find(parent).await?;
    let name = name.trim().to_lowercase();
    let Some(index) = kinds.iter().position(|kind| kind.name == name) else {
        let known: Vec<_> = kinds.iter().map(|kind| kind.name.as_str()).chain([ORDINARY]).collect();
        let unknown =
            || ToolError::invalid(format!("there is no subagent_type `{name}`; there are: {}", known.join(", ")));
        return if name == ORDINARY { Ok(None) } else { Err(unknown()) };
    };
    // Another program would heed neither the prompt nor the limits.
    if provider != "spawn" {
        return Err(ToolError::invalid("this tool takes no subagent_type; use `subagent`"));
    }
    let kind = kinds.swap_remove(index);
    let wanted: Vec<_> = kind.specialty.tools.iter().flat_map(|filter| &filter.allow).flatten().cloned().collect();
    if !wanted.is_empty() && !parent.ctx().entries::<Tool>().iter().any(|tool| kind.specialty.keeps(tool.name())) {
        let reason = format!("`{name}` would have no tools, as none of these is available: {}", wanted.join(", "));
        return Err(ToolError::new("NO_TOOLS", reason));
    }
    Ok(Some(kind))
}

/// Makes `child` one of this kind. Where the call sets a limit too, the lower one holds.
pub(super) fn apply(kind: Kind, child: &mut NewChild) {
    if let Some(most) = kind.max_steps {
        let budget = child.budget.get_or_insert_with(Budget::default);
        budget.max_steps = Some(budget.max_steps.map_or(most, |asked| asked.min(most)));
    }
    child.worktree |= kind.worktree;
    child.specialty = Some(kind.specialty);
}

/// What a new child of `parent` is held to. It keeps the parent's limits, or delegating would lift them.
pub(super) fn inherit(parent: &Agent, own: Option<Specialty>) -> Option<Specialty> {
    let Some(inherited) = Specialty::of(parent) else { return own };
    let mut specialty = own.unwrap_or_default();
    specialty.tools.extend(inherited.tools);
    specialty.read_only |= inherited.read_only;
    Some(specialty)
}
