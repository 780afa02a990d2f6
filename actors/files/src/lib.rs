//! The local file system, the file tools, spilled output and instruction files.

mod instructions;
mod local;
mod lookalike;
mod observation;
mod spill;
mod tools;

use std::num::NonZeroUsize;

use troupe_kernel::Definition;
use troupe_messages::agent::Agent;
use troupe_messages::llm::BYTES_PER_TOKEN;
use troupe_messages::records::RequestContext;

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<Definition> {
    vec![
        Definition::of::<local::FsSandbox>(),
        Definition::of::<local::FsLocal>(),
        Definition::of::<observation::ObservationPolicy>(),
        Definition::of::<tools::ToolFs>(),
        Definition::of::<tools::ToolFsSearch>(),
        Definition::of::<tools::StrReplaceEditor>(),
        Definition::of::<spill::SpillLocal>(),
        Definition::of::<spill::SpillPolicy>(),
        Definition::of::<instructions::AgentInstructions>(),
    ]
}

/// A default for a setting that cannot be zero.
fn count(number: usize) -> NonZeroUsize {
    NonZeroUsize::new(number).unwrap_or(NonZeroUsize::MIN)
}

/// The most bytes that one result may have: a quarter of the model's window, so that a few fit beside the task.
fn room_for_a_result(agent: &Agent) -> usize {
    let window = agent.session().state().latest::<RequestContext>().and_then(|model| model.context_window);
    let tokens = window.and_then(|window| usize::try_from(window / 4).ok());
    tokens.map_or(usize::MAX, |tokens| tokens.saturating_mul(BYTES_PER_TOKEN))
}
