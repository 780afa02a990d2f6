//! Process and script plugins, self-extension and code mode.

mod bridge;
mod code_mode;
mod hmr;
mod process;
mod project;
mod rate_limit;
mod script;
mod self_extension;

use troupe_kernel::Definition;

#[doc(hidden)]
pub use bridge::{EventSpec, bridged_events};

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<Definition> {
    vec![
        Definition::of::<process::ProcessPlugin>(),
        Definition::of::<script::ScriptPlugin>(),
        Definition::of::<project::ProjectPlugins>(),
        Definition::of::<self_extension::SelfExtension>(),
        Definition::of::<hmr::HotReload>(),
        Definition::of::<code_mode::CodeRuntime>(),
        Definition::of::<code_mode::ToolPresentation>(),
    ]
}
