//! The Agent Client Protocol: serving editors, and delegating to other agents.

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<troupe_kernel::Definition> {
    vec![]
}
