//! Pseudo-terminals.

use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::{process, pty, termios};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use troupe_messages::subprocess::{Child, ProcessTree, Signal, Terminal, TerminalSize};

const FLAGS: OFlags = OFlags::RDWR.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

/// Our end of a new terminal, and the program's.
pub(super) fn open(size: TerminalSize) -> io::Result<(OwnedFd, OwnedFd)> {
    let ours = rustix::fs::open(c"/dev/ptmx", FLAGS, Mode::empty())?;
    pty::grantpt(&ours)?;
    pty::unlockpt(&ours)?;
    let theirs = rustix::fs::open(pty::ptsname(&ours, [])?, FLAGS, Mode::empty())?;
    let size = termios::Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    termios::tcsetwinsize(&theirs, size)?;
    Ok((ours, theirs))
}

/// The program that runs on the other end of `ours`.
pub(super) fn child(ours: OwnedFd, tree: Box<dyn ProcessTree>) -> io::Result<Child> {
    rustix::io::ioctl_fionbio(&ours, true)?;
    let theirs = pty::ptsname(&ours, [])?;
    #[allow(unsafe_code)]
    // SAFETY: an `OwnedFd` keeps its descriptor open for as long as it lives.
    let ours = unsafe { AsyncFd::register(ours) }?;
    let end = End { ours: Arc::new(ours), theirs };
    let mut child = Child::new(Some(Box::new(end.clone())), Box::new(end.clone()), Box::new(tokio::io::empty()), tree);
    child.terminal = Some(Box::new(end));
    Ok(child)
}

#[derive(Clone)]
struct End {
    ours: Arc<AsyncFd<OwnedFd>>,
    theirs: CString,
}

impl Terminal for End {
    fn foreground(&self) -> Option<u32> {
        Some(termios::tcgetpgrp(&*self.ours).ok()?.as_raw_nonzero().get().cast_unsigned())
    }

    fn has_unread_input(&self) -> bool {
        rustix::fs::open(&self.theirs, FLAGS, Mode::empty()).and_then(rustix::io::ioctl_fionread).unwrap_or(0) > 0
    }

    fn signal(&self, signal: Signal) -> io::Result<()> {
        let signal = match signal {
            Signal::Interrupt => process::Signal::INT,
            Signal::Terminate => process::Signal::TERM,
            Signal::Kill => process::Signal::KILL,
            Signal::Stop => process::Signal::TSTP,
            Signal::HangUp => process::Signal::HUP,
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok(process::kill_process_group(termios::tcgetpgrp(&*self.ours)?, signal)?)
    }
}

impl AsyncRead for End {
    fn poll_read(self: Pin<&mut Self>, task: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            let read = |ours: &AsyncFd<OwnedFd>| match rustix::io::read(ours, buffer.initialize_unfilled()) {
                // How a terminal says that its other end has closed.
                Err(Errno::IO) => Ok(0),
                read => Ok(read?),
            };
            if let Ok(length) = ready!(self.ours.poll_read_ready(task))?.try_io(read) {
                return Poll::Ready(length.map(|length| buffer.advance(length)));
            }
        }
    }
}

impl AsyncWrite for End {
    fn poll_write(self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            let mut ready = ready!(self.ours.poll_write_ready(task))?;
            // A closed terminal stays ready, and may be full for ever.
            if ready.ready().is_write_closed() {
                return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
            }
            if let Ok(written) = ready.try_io(|ours| Ok(rustix::io::write(ours, bytes)?)) {
                return Poll::Ready(written);
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
