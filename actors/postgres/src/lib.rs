//! Session logs in PostgreSQL.

use troupe_kernel::Definition;

/// The plugins of this family.
pub fn plugins() -> Vec<Definition> {
    Vec::new()
}
