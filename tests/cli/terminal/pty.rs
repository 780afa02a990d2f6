//! The binary in a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::{Receiver, channel};
use std::time::Instant;

use rustix::fs::{Mode, OFlags};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};
use troupe_lab::{PATIENCE, eventually};

const WHERE_IS_THE_CURSOR: &[u8] = b"\x1b[6n";

pub(crate) struct Pty {
    child: Child,
    keyboard: File,
    device: File,
    output: Receiver<Vec<u8>>,
    written: Vec<u8>,
    /// How much of the text earlier waits have passed.
    passed: usize,
}

impl Pty {
    /// Starts `command`, and waits for its prompt.
    pub(crate) fn open(command: &mut Command) -> Self {
        let mut pty = Self::spawn(command);
        eventually("the prompt", || {
            pty.written.extend(pty.output.try_iter().flatten());
            pty.text().contains('›')
        });
        pty
    }

    pub(crate) fn spawn(command: &mut Command) -> Self {
        let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        fcntl_setfd(&master, FdFlags::CLOEXEC)
            .and_then(|()| grantpt(&master))
            .and_then(|()| unlockpt(&master))
            .unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let device = File::from(rustix::fs::open(ptsname(&master, Vec::new()).unwrap(), flags, Mode::empty()).unwrap());
        tcsetwinsize(&device, Winsize { ws_row: 50, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let [stdin, stdout, stderr] = [(); 3].map(|()| device.try_clone().unwrap());
        let child = command.stdin(stdin).stdout(stdout).stderr(stderr).process_group(0).spawn().unwrap();
        let (keyboard, (sender, output)) = (File::from(master), channel());
        let mut display = keyboard.try_clone().unwrap();
        std::thread::spawn(move || {
            let (mut buffer, mut matched) = ([0; 8192], 0);
            while let Ok(length @ 1..) = display.read(&mut buffer) {
                for byte in &buffer[..length] {
                    matched =
                        if *byte == WHERE_IS_THE_CURSOR[matched] { matched + 1 } else { usize::from(*byte == 0x1b) };
                    if matched == WHERE_IS_THE_CURSOR.len() {
                        let _ = display.write_all(b"\x1b[50;1R");
                        matched = 0;
                    }
                }
                let _ = sender.send(buffer[..length].to_vec());
            }
        });
        Self { child, keyboard, device, output, written: Vec::new(), passed: 0 }
    }

    pub(crate) fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Pastes `line`, and presses Enter.
    pub(crate) fn enter(&mut self, line: &str) {
        self.press(&format!("\x1b[200~{line}\x1b[201~\r"));
    }

    /// All that was written, as it was.
    pub(crate) fn raw(&self) -> String {
        String::from_utf8_lossy(&self.written).into_owned()
    }

    /// The same without control sequences.
    pub(crate) fn text(&self) -> String {
        let raw = self.raw();
        let mut pieces = raw.split('\x1b');
        let first = pieces.next().unwrap_or_default().to_owned();
        pieces.fold(first, |text, piece| {
            let end = piece.strip_prefix('[').map_or(Some(1), |rest| Some(rest.find(|c: char| c >= '@')? + 2));
            text + end.and_then(|end| piece.get(end..)).unwrap_or_default()
        })
    }

    /// Waits for `wanted` to be written after what the last wait found.
    #[track_caller]
    pub(crate) fn expect(&mut self, wanted: &str) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let text = self.text();
            if let Some(start) = text[self.passed..].find(wanted) {
                self.passed += start + wanted.len();
                return;
            }
            let more =
                deadline.checked_duration_since(Instant::now()).and_then(|left| self.output.recv_timeout(left).ok());
            self.written
                .extend(more.unwrap_or_else(|| panic!("{wanted:?} never came after:\n{}", &text[self.passed..])));
        }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for the exit, and checks that the terminal is as it was found.
    #[track_caller]
    pub(crate) fn exits(&mut self, code: i32) {
        eventually("the exit", || self.child.try_wait().unwrap().is_some());
        assert_eq!(self.child.wait().unwrap().code(), Some(code));
        let cooked = LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
        assert!(tcgetattr(&self.device).unwrap().local_modes.contains(cooked), "the terminal was left raw");
    }
}

impl Drop for Pty {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
