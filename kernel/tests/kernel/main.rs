//! The kernel's promises, through its public interface.

mod effects;
mod errands;
mod events;
mod outages;
mod plugins;
mod policy;
mod reloads;
mod scopes;
mod supervision;
mod support;
