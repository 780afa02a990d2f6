//! The file system seam and the file tools.

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<troupe_kernel::Definition> {
    vec![]
}
