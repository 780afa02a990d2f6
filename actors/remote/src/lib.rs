//! Files and commands on another host, through any command with stdio.
//!
//! The `client` is a plugin that provides `fs` and `subprocess`. It starts a command such as `ssh`,
//! behind which the `server` serves that host's own providers. After a handshake the two speak HTTP/2
//! over the command's standard streams, for its multiplexing and flow control: each call has a
//! `channel` of its own, which carries the messages of the `protocol`.

mod channel;
mod client;
mod protocol;
mod server;
#[cfg(test)]
mod tests;

use troupe_kernel::Definition;

pub use self::server::serve;

/// The plugins of this family.
pub fn plugins() -> Vec<Definition> {
    vec![Definition::of::<client::RemoteHost>()]
}
