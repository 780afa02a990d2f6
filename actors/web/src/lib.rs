//! The web app and its HTTP API.
//!
//! The page holds no state of its own. What it shows is folded from session logs, so it looks the
//! same after a reload, or after a restart of the server.

mod access;
mod api;
mod asks;
mod attach;
mod backend;
mod error;
mod hub;
mod page;
mod server;
mod tail;
mod view;

use troupe_kernel::Definition;

/// The plugins of this family, for a profile's catalogue.
pub fn plugins() -> Vec<Definition> {
    vec![Definition::of::<server::WebServer>()]
}
