//! Holding a child to the prompt and limits that it was started with.
//!
//! This is part of loading an agent, and no plugin's job, so the limits hold whichever rows are down.

use troupe_kernel::Fault;
use troupe_messages::agent::Agent;
use troupe_messages::policy::{Ceiling, Mode};
use troupe_messages::prompt::Section;
use troupe_messages::subagent::Specialty;
use troupe_messages::tools::Tool;

/// Late in the prompt, so that children of all kinds share the prefix before it.
const PROMPT_ORDER: i32 = 9000;

/// Sets the agent's scope up as its log says.
pub(crate) fn apply(agent: &Agent) -> Result<(), Fault> {
    let Some(specialty) = Specialty::of(agent) else { return Ok(()) };
    let ctx = agent.ctx();
    ctx.register(Section::new("subagent:kind", PROMPT_ORDER, &specialty.prompt))?;
    if specialty.read_only {
        ctx.register(Ceiling::new("this kind of subagent", |_| Some(Mode::ReadOnly)))?;
    }
    // In code mode the other tools are only reached through `run_code`, which adds no right of its own.
    ctx.restrict(move |tool: &Tool| tool.spec.name == "run_code" || specialty.keeps(&tool.spec.name));
    Ok(())
}
