//! Restrictions that are prepared in the harness and entered by the new process.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use seccompiler::BpfProgram;

use super::mounts::Mounts;
use crate::process::last_errno;

/// What root keeps: enough to work on a project that another user owns, and nothing that reaches
/// mounts, devices or other processes.
const KEPT_CAPABILITIES: CapabilitySet =
    CapabilitySet::CHOWN.union(CapabilitySet::DAC_OVERRIDE).union(CapabilitySet::FOWNER).union(CapabilitySet::FSETID);

pub(crate) struct Jail {
    pub(super) mounts: Option<Mounts>,
    /// A Landlock ruleset. Without one, the program is a wrapper that confines files itself.
    pub(super) ruleset: Option<OwnedFd>,
    pub(super) filter: BpfProgram,
}

impl Jail {
    /// The descriptor that [`Jail::enter`] needs.
    pub(crate) fn descriptor(&self) -> Option<RawFd> {
        self.ruleset.as_ref().map(AsRawFd::as_raw_fd)
    }

    /// Confines the calling process for good. It neither allocates nor locks.
    pub(crate) fn enter(&self) -> Result<(), Errno> {
        if let Some(mounts) = &self.mounts {
            mounts.enter()?;
        }
        thread::set_no_new_privs(true)?;
        if let Some(ruleset) = self.descriptor() {
            let kept = thread::capabilities(None)?.permitted & KEPT_CAPABILITIES;
            let inheritable = CapabilitySet::empty();
            thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable })?;
            // SAFETY: the call takes no pointer. The crate's own wrapper consumes the ruleset, and
            // so would free memory.
            if unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset, 0) } != 0 {
                return Err(last_errno());
            }
        }
        seccompiler::apply_filter(&self.filter).map_err(|_| last_errno())
    }
}
