//! The web app and its HTTP API.

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<troupe_kernel::Definition> {
    vec![]
}
