//! The Agent Client Protocol: serving editors, and delegating to other agents.

mod delegate;
mod server;

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<troupe_kernel::Definition> {
    vec![
        troupe_kernel::Definition::of::<server::AcpServer>(),
        troupe_kernel::Definition::of::<delegate::AcpAgent>(),
        troupe_kernel::Definition::of::<delegate::Codex>(),
        troupe_kernel::Definition::of::<delegate::ClaudeCode>(),
    ]
}
