//! Process and script plugins, self-extension and code mode.

mod bridge;
mod code_mode;
mod hmr;
mod log;
mod own;
mod process;
mod project;
mod script;

use troupe_kernel::Definition;

#[doc(hidden)]
pub use bridge::{BridgedEvent, bridged_events};

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<Definition> {
    vec![
        Definition::of::<process::ProcessPlugin>(),
        Definition::of::<script::ScriptPlugin>(),
        Definition::of::<project::ProjectPlugins>(),
        Definition::of::<own::SelfExtension>(),
        Definition::of::<hmr::HotReload>(),
        Definition::of::<code_mode::CodeRuntime>(),
        Definition::of::<code_mode::ToolPresentation>(),
    ]
}
