//! Subagents, budgets and goals.

mod budget;
mod goal;
mod log;
mod ralph;
mod subagents;
mod text;
mod tree;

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
        Definition::of::<budget::Enforcer>(),
        Definition::of::<goal::Goals>(),
        Definition::of::<goal::RoundDriver>(),
        Definition::of::<goal::GoalTools>(),
        Definition::of::<goal::GoalCommand>(),
        Definition::of::<ralph::Ralph>(),
    ]
}
