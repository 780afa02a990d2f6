//! Files and commands on another host, through any command with stdio.
//!
//! The `near` end is a plugin that provides `fs` and `subprocess`. It starts a command such as `ssh`,
//! behind which the `far` end serves that host's own providers. After a handshake the two speak HTTP/2
//! over the command's standard streams, for its multiplexing and flow control: each call has a
//! `channel` of its own, which carries the messages of the `protocol`.

mod channel;
mod far;
mod near;
mod protocol;
#[cfg(test)]
mod tests;

use troupe_kernel::Definition;

pub use self::far::serve;

/// The plugins of this family.
pub fn plugins() -> Vec<Definition> {
    vec![Definition::of::<near::RemoteHost>()]
}
