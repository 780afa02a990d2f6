//! The changes to the process's terminal, each undone when it is dropped.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;

use rustix::process::{Signal, kill_current_process_group};
use rustix::stdio::dup2_stderr;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

/// Ends bracketed paste and any held frame, and shows the cursor.
const RESET: &[u8] = b"\x1b[?2004l\x1b[?2026l\x1b[?25h";

/// Raw mode for the whole conversation. The editor alone would leave it between two lines, where
/// keys would be echoed and Ctrl-C would end the process.
pub(crate) struct RawMode(Termios);

impl RawMode {
    pub(crate) fn enter() -> io::Result<Self> {
        let mode = Self(tcgetattr(io::stdin())?);
        mode.apply()?;
        Ok(mode)
    }

    fn apply(&self) -> io::Result<()> {
        let mut raw = self.0.clone();
        raw.make_raw();
        Ok(tcsetattr(io::stdin(), OptionalActions::Now, &raw)?)
    }

    fn restore(&self) {
        let _ = io::stdout().write_all(RESET).and_then(|()| io::stdout().flush());
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }

    /// Does what Ctrl-Z does outside raw mode, and returns when the shell brings the process back.
    pub(crate) fn suspend(&self) -> io::Result<()> {
        self.restore();
        kill_current_process_group(Signal::TSTP)?;
        // Another thread may take the signal, and stop this one only a moment later.
        std::thread::sleep(std::time::Duration::from_millis(50));
        self.apply()
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        self.restore();
    }
}

/// Where standard error was redirected to. The editor draws on standard error, so that leads to the terminal meanwhile.
pub(crate) struct Redirection(pub(crate) File);

impl Redirection {
    pub(crate) fn lift() -> io::Result<Option<Self>> {
        if io::stderr().is_terminal() {
            return Ok(None);
        }
        let original = io::stderr().as_fd().try_clone_to_owned()?;
        dup2_stderr(io::stdout())?;
        Ok(Some(Self(original.into())))
    }
}

impl Drop for Redirection {
    fn drop(&mut self) {
        let _ = dup2_stderr(&self.0);
    }
}

pub(crate) struct Size {
    pub(crate) columns: usize,
    pub(crate) rows: usize,
}

/// The terminal's size, or the classic one if it reports none.
pub(crate) fn size() -> Size {
    match tcgetwinsize(io::stdout()) {
        Ok(size) if size.ws_col > 0 => Size { columns: size.ws_col.into(), rows: size.ws_row.into() },
        _ => Size { columns: 80, rows: 24 },
    }
}
