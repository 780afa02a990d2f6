//! The kernel's promises, through its public interface.

mod effects;
mod events;
mod plugins;
mod policy;
mod scopes;
mod supervision;
mod support;
