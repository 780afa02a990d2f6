//! Traces of turns, requests and tools, exported by OTLP.

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<troupe_kernel::Definition> {
    vec![]
}
