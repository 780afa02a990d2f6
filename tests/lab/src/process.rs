//! A child process whose output can be waited on.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::Value;

use crate::watched::Watched;

/// How a process ended, and what it printed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    /// The exit code, or the negated number of the signal that killed it.
    pub code: i32,
    /// With invalid UTF-8 replaced.
    pub stdout: String,
    /// With invalid UTF-8 replaced.
    pub stderr: String,
}

impl Output {
    /// Requires exit code 0.
    #[track_caller]
    pub fn success(self) -> Self {
        self.exits(0)
    }

    /// Requires this exit code.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "wrong exit code\n--- stdout\n{}\n--- stderr\n{}", self.stdout, self.stderr);
        self
    }

    /// Standard output as one JSON value a line.
    pub fn json_lines(&self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
        self.stdout.lines().map(parse).collect()
    }
}

/// Everything read from a pipe so far.
#[derive(Clone)]
pub(crate) struct Pipe(Arc<Watched<(Vec<u8>, bool)>>);

impl Pipe {
    pub(crate) fn collect(mut source: impl Read + Send + 'static) -> Self {
        let pipe = Self(Arc::default());
        let state = pipe.0.clone();
        std::thread::spawn(move || {
            let mut buffer = [0; 16 * 1024];
            while let Ok(count @ 1..) = source.read(&mut buffer) {
                state.update(|(bytes, _)| bytes.extend_from_slice(&buffer[..count]));
            }
            state.update(|(_, closed)| *closed = true);
        });
        pipe
    }

    pub(crate) fn text(&self) -> String {
        self.0.read(|(bytes, _)| String::from_utf8_lossy(bytes).into_owned())
    }

    /// Waits for the writer to close it, and says whether it did.
    pub(crate) fn closes(&self) -> bool {
        self.0.wait(|(_, closed)| closed.then_some(())).is_some()
    }

    fn shows(&self, text: &str) -> bool {
        let outcome = self.0.wait(|(bytes, closed)| {
            let found = String::from_utf8_lossy(bytes).contains(text);
            (found || *closed).then_some(found)
        });
        outcome == Some(true)
    }
}

/// A child that is killed and reaped when dropped.
pub(crate) struct Owned(pub(crate) Child);

impl Owned {
    #[track_caller]
    pub(crate) fn spawn(command: &mut Command) -> Self {
        match command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn() {
            Ok(child) => Self(child),
            Err(error) => panic!("cannot start {:?}: {error}", command.get_program()),
        }
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).expect("the child is not yet reaped");
    }

    pub(crate) fn wait(&mut self) -> i32 {
        let status = self.0.wait().expect("the child is ours to wait for");
        status.code().unwrap_or_else(|| -status.signal().unwrap_or_default())
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A running process. Dropping it kills it with `SIGKILL`.
pub struct Process {
    child: Owned,
    stdout: Pipe,
    stderr: Pipe,
}

impl Process {
    /// Starts `command` and collects its output.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = Owned::spawn(command);
        let stdout = Pipe::collect(child.0.stdout.take().expect("stdout is piped"));
        let stderr = Pipe::collect(child.0.stderr.take().expect("stderr is piped"));
        Self { child, stdout, stderr }
    }

    /// Runs `command` to its end with `input` on standard input.
    #[track_caller]
    pub fn feed(command: &mut Command, input: impl Into<Vec<u8>>) -> Output {
        let mut process = Self::spawn(command.stdin(Stdio::piped()));
        let (mut stdin, input) = (process.child.0.stdin.take().expect("stdin is piped"), input.into());
        // A process may exit without reading; its output says so.
        std::thread::spawn(move || stdin.write_all(&input));
        process.wait()
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.0.id()
    }

    /// Sends a signal, such as [`Signal::TERM`].
    pub fn signal(&self, signal: Signal) {
        self.child.signal(signal);
    }

    /// Waits until standard output holds `text`, and returns all of it so far.
    #[track_caller]
    pub fn wait_stdout(&self, text: &str) -> String {
        assert!(self.stdout.shows(text), "stdout never showed {text:?}{}", self.printed());
        self.stdout.text()
    }

    /// Waits until standard error holds `text`, and returns all of it so far.
    #[track_caller]
    pub fn wait_stderr(&self, text: &str) -> String {
        assert!(self.stderr.shows(text), "stderr never showed {text:?}{}", self.printed());
        self.stderr.text()
    }

    /// Waits for the process to end.
    #[track_caller]
    pub fn wait(mut self) -> Output {
        assert!(self.stdout.closes() && self.stderr.closes(), "the process did not end{}", self.printed());
        Output { code: self.child.wait(), stdout: self.stdout.text(), stderr: self.stderr.text() }
    }

    /// Kills the process with `SIGKILL` and returns what it had printed.
    #[track_caller]
    pub fn kill(self) -> Output {
        self.signal(Signal::KILL);
        self.wait()
    }

    fn printed(&self) -> String {
        format!("\n--- stdout\n{}\n--- stderr\n{}", self.stdout.text(), self.stderr.text())
    }
}
