//! The system calls that a confined command may not make.

use std::collections::BTreeMap;
use std::io;

use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

/// Which sockets a command may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sockets {
    All,
    /// Unix sockets only. Landlock decides which.
    Unix,
    /// No connection at all: nothing else would keep the command from a daemon that has a network.
    Unconnected,
}

pub(super) fn filter(sockets: Sockets) -> io::Result<BpfProgram> {
    compile(sockets).map_err(io::Error::other)
}

fn compile(sockets: Sockets) -> Result<BpfProgram, BackendError> {
    let always = Vec::new;
    // Keyrings hold secrets, and io_uring makes system calls that no filter sees.
    let mut denied = BTreeMap::from(
        [libc::SYS_keyctl, libc::SYS_add_key, libc::SYS_request_key, libc::SYS_io_uring_setup]
            .map(|call| (call, always())),
    );
    if sockets != Sockets::All {
        let unix = libc::AF_UNIX.cast_unsigned().into();
        let other_family = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Ne, unix)?;
        denied.insert(libc::SYS_socket, vec![SeccompRule::new(vec![other_family])?]);
    }
    if sockets == Sockets::Unconnected {
        denied.insert(libc::SYS_connect, always());
    }
    if cfg!(target_arch = "x86_64") {
        // The x32 interface offers the same calls under other numbers.
        const X32: i64 = 0x4000_0000;
        denied.extend(denied.clone().into_iter().map(|(call, rules)| (call | X32, rules)));
    }
    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    SeccompFilter::new(denied, SeccompAction::Allow, refuse, std::env::consts::ARCH.try_into()?)?.try_into()
}
