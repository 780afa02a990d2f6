//! The local file system, the file tools, spilled output and instruction files.

mod instructions;
mod local;
mod observation;
mod spill;
mod tools;

use std::num::NonZeroUsize;

use troupe_kernel::Definition;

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
