//! Restrictions that are prepared in the harness and entered by the new process.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::PathBuf;

use landlock::ABI;
use rustix::io::Errno;
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use seccompiler::BpfProgram;
use troupe_messages::policy::Confinement;

use super::mounts::Mounts;
use super::seccomp::{self, Sockets};
use super::{Backend, ruleset};
use crate::sys::last_errno;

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
    pub(super) fn new(backend: &Backend, confinement: &Confinement) -> io::Result<Self> {
        let require = |version, linux| {
            let too_old = || io::Error::other(format!("it needs Linux {linux} or later with Landlock enabled"));
            ruleset::supports(version).then_some(()).ok_or_else(too_old)
        };
        let (mounts, ruleset) = match backend {
            Backend::Landlock => {
                // Before that, Landlock forbids every rename between directories.
                require(ABI::V2, "5.19")?;
                (Some(Mounts::new(confinement)?), Some(ruleset::build(confinement, &[])?))
            }
            Backend::LandlockOnly => {
                // Before that, only a read-only mount stops truncation.
                require(ABI::V3, "6.2")?;
                let hidden: Vec<_> = confinement.hidden.iter().map(PathBuf::as_path).collect();
                let mut confinement = confinement.clone();
                confinement.writable.retain(|tree| !confinement.guarded.contains(tree));
                (None, Some(ruleset::build(&confinement, &hidden)?))
            }
            Backend::Bubblewrap(_) | Backend::Seatbelt => (None, None),
        };
        let sockets = match confinement.network {
            true => Sockets::All,
            false if ruleset.is_some() && ruleset::supports(ABI::V9) => Sockets::Unix,
            false => Sockets::Unconnected,
        };
        Ok(Self { mounts, ruleset, filter: seccomp::filter(sockets)? })
    }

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
