//! Agents, the loop, the tool pipeline and the system prompt.
//!
//! A message enters through `live`, wakes the `driver`, which opens a turn and hands it to the
//! loop in `turn`; each call that the model makes goes through `pipeline`.

mod activity;
mod arguments;
mod closing;
mod driver;
mod inbox;
mod live;
mod load;
mod model;
mod names;
mod orphans;
mod persona;
mod pipeline;
mod presets;
mod prompt;
mod registry;
mod small_window;
mod specialty;
mod startup;
mod structured;
mod turn;

use troupe_kernel::Definition;

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<Definition> {
    vec![
        Definition::of::<registry::AgentRegistry>(),
        Definition::of::<model::AgentDefaultModel>(),
        Definition::of::<turn::AgentLoop>(),
        Definition::of::<pipeline::ToolPipeline>(),
        Definition::of::<prompt::SystemPromptConfig>(),
        Definition::of::<persona::Persona>(),
        Definition::of::<presets::RestrictTools>(),
        Definition::of::<structured::StructuredOutputTool>(),
    ]
}
