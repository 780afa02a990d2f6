//! The kernel's promises, through its public interface.

#![allow(clippy::disallowed_types, reason = "test rigs are not actors")]

mod actors;
mod blocking;
mod effects;
mod events;
mod outages;
mod plugins;
mod policy;
mod reloads;
mod scopes;
mod supervision;
mod support;
