//! `troupe web` and its HTTP API. tests/browser drives the page itself.

mod access;
mod api;
pub(crate) mod client;
