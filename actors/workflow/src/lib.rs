//! Scripted workflows of agents.

/// The plugins of this family.
pub fn plugins() -> Vec<troupe_kernel::Definition> {
    Vec::new()
}
