//! Agents and workflows on a fleet of workers, placed by Temporal.

use troupe_kernel::Definition;

/// The plugins of this family.
pub fn plugins() -> Vec<Definition> {
    Vec::new()
}
