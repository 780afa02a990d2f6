//! A short way to the disk of the [`Machine`] on which tools run.

use std::sync::Arc;

use troupe_kernel::{Ctx, Error};

use crate::host::Host;
pub use crate::machine::Disk;
use crate::machine::Machine;

#[doc(hidden)]
pub struct Remote;

impl Remote {
    /// The other machine, if tools run on one.
    pub fn current(ctx: &Ctx) -> Option<Arc<Machine>> {
        Machine::of(ctx).ok().filter(|machine| !machine.is_local)
    }
}

#[doc(hidden)]
pub fn host(ctx: &Ctx) -> Result<Arc<Host>, Error> {
    Ok(Machine::of(ctx)?.host.clone())
}

/// [`Machine::disk`], for a plugin.
///
/// # Panics
///
/// On a bare kernel. Every runtime has a machine.
pub async fn disk(ctx: &Ctx) -> Arc<dyn Disk> {
    Machine::of(ctx).expect("every runtime has a machine").disk.clone()
}
