//! Session logs in PostgreSQL. `docs/postgres.md` describes the tables, and who may write a session.

mod address;
mod claim;
mod columns;
mod database;
mod failure;
mod migrations;
mod notes;
mod plugin;
mod presence;
mod read;
mod store;
mod writer;

use troupe_kernel::Definition;

/// The plugins of this family.
pub fn plugins() -> Vec<Definition> {
    vec![Definition::of::<plugin::PostgresPlugin>()]
}
