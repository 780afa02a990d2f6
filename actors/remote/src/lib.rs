//! Files and commands on another host, through any command with stdio.

use troupe_kernel::Definition;

/// The plugins of this family.
pub fn plugins() -> Vec<Definition> {
    Vec::new()
}
