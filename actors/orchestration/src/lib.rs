//! Subagents, budgets and goals.

mod local;
mod subagents;
mod text;

use troupe_kernel::Definition;

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<Definition> {
    vec![
        Definition::of::<subagents::Delegation>(),
        Definition::of::<subagents::Spawn>(),
        Definition::of::<subagents::Fork>(),
        Definition::of::<subagents::SubagentTool>(),
        Definition::of::<subagents::ControlTools>(),
        Definition::of::<subagents::ListTool>(),
    ]
}
