//! What a keeper tells the harness. It travels beside the command's output, never in it, so that
//! a command cannot be mistaken for a failed launch, nor the reverse.

use std::os::fd::BorrowedFd;

use rustix::io::Errno;

/// The part of a launch that failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Process,
    Sandbox,
    Directory,
    Program,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Report {
    Failed(Stage, Errno),
    Started,
    /// The command's first process ended with this wait status.
    Exited(i32),
    /// Likewise, and it was the last.
    Ended(i32),
}

impl Report {
    pub(super) const BYTES: usize = 5;

    /// Sends the report. If the harness is gone, the keeper learns that from its next read.
    pub(super) fn send(self, lifeline: BorrowedFd<'_>) {
        let (tag, value) = match self {
            Self::Started => (b'+', 0),
            Self::Exited(status) => (b'-', status),
            Self::Ended(status) => (b'.', status),
            Self::Failed(Stage::Process, errno) => (b'p', errno.raw_os_error()),
            Self::Failed(Stage::Sandbox, errno) => (b's', errno.raw_os_error()),
            Self::Failed(Stage::Directory, errno) => (b'd', errno.raw_os_error()),
            Self::Failed(Stage::Program, errno) => (b'x', errno.raw_os_error()),
        };
        let [a, b, c, d] = value.to_ne_bytes();
        let _ = rustix::io::write(lifeline, &[tag, a, b, c, d]);
    }

    pub(super) fn decode([tag, value @ ..]: [u8; Self::BYTES]) -> Self {
        let value = i32::from_ne_bytes(value);
        let stage = match tag {
            b'+' => return Self::Started,
            b'-' => return Self::Exited(value),
            b'.' => return Self::Ended(value),
            b's' => Stage::Sandbox,
            b'd' => Stage::Directory,
            b'x' => Stage::Program,
            _ => Stage::Process,
        };
        Self::Failed(stage, Errno::from_raw_os_error(value))
    }
}
