//! A short way to the disk of the [`Machine`] on which tools run.

use std::sync::Arc;

use troupe_kernel::Ctx;

pub use crate::machine::Disk;
use crate::machine::Machine;

/// [`Machine::disk`], for a plugin.
///
/// # Panics
///
/// On a bare kernel. Every runtime has a machine.
pub async fn disk(ctx: &Ctx) -> Arc<dyn Disk> {
    Machine::of(ctx).expect("every runtime has a machine").disk.clone()
}
