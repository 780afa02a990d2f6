//! One command, from its start until its last process is gone.

use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, MaybeDone, join, maybe_done};
use parking_lot::Mutex;
use tokio::time::timeout;
use troupe_messages::agent::Agent;
use troupe_messages::policy::Confinement;
use troupe_messages::subprocess::{Child, ProcessTree};

use super::capture::{Capture, Captured};
use super::{Shell, denial, push_line};

/// How long output is awaited after the shell has exited while something that it started lives on.
const SHORT_DRAIN: Duration = Duration::from_millis(500);
/// How long the pipes get to close once no process is left.
const FINAL_DRAIN: Duration = Duration::from_secs(10);

/// What a command has printed and the model has not yet seen.
#[derive(Clone)]
pub(super) struct Transcript {
    stdout: Arc<Mutex<Captured>>,
    stderr: Arc<Mutex<Captured>>,
    limits: Arc<(Confinement, PathBuf)>,
}

impl Transcript {
    /// Takes it, and says whether it tells of a denial. Only a command that `failed` is taken to
    /// have printed its complaints to stdout.
    pub(super) fn take(&self, failed: bool) -> (String, Option<String>) {
        let (mut text, errors) = (self.stdout.lock().take(), self.stderr.lock().take());
        if !errors.is_empty() {
            push_line(&mut text, &format!("[stderr]\n{errors}"));
        }
        let denial = denial::notice(if failed { &text } else { &errors }, &self.limits.0, &self.limits.1);
        (text, denial)
    }

    pub(super) fn confinement(&self) -> &Confinement {
        &self.limits.0
    }

    pub(super) fn widen(&self, bytes: usize) {
        self.stdout.lock().window.widen(bytes);
        self.stderr.lock().window.widen(bytes);
    }
}

/// Dropping it kills the command.
pub(super) struct Running {
    pub(super) transcript: Transcript,
    tree: Box<dyn ProcessTree>,
    output: MaybeDone<BoxFuture<'static, ()>>,
    grace: Duration,
}

impl Running {
    pub(super) fn new(child: Child, shell: &Shell, agent: &Agent, confinement: Confinement, cwd: PathBuf) -> Self {
        let capture = |label| Capture::new(agent, label, shell.max_output_bytes.get(), shell.max_spill_bytes);
        let (stdout, stderr) = (capture("bash-stdout"), capture("bash-stderr"));
        let limits = Arc::new((confinement, cwd));
        let transcript = Transcript { stdout: stdout.captured.clone(), stderr: stderr.captured.clone(), limits };
        let output = maybe_done(join(stdout.drain(child.stdout), stderr.drain(child.stderr)).map(drop).boxed());
        Self { transcript, tree: child.tree, output, grace: Duration::from_millis(shell.grace_ms) }
    }

    /// Waits for the shell itself.
    pub(super) async fn exit(&mut self) -> ExitStatus {
        collecting(&mut self.output, self.tree.exit()).await
    }

    /// After the exit: whether the rest follows at once. If so, all the output is in.
    pub(super) async fn ends_soon(&mut self) -> bool {
        let gone = collecting(&mut self.output, timeout(SHORT_DRAIN, self.tree.gone())).await.is_ok();
        if gone {
            self.end().await;
        }
        gone
    }

    /// Waits for the last process and the last output.
    pub(super) async fn end(&mut self) -> ExitStatus {
        collecting(&mut self.output, self.tree.gone()).await;
        let _ = timeout(FINAL_DRAIN, &mut self.output).await;
        self.tree.exit().await
    }

    /// Why it was lost sight of, if it was.
    pub(super) fn lost(&self) -> Option<String> {
        self.tree.lost()
    }

    /// Ends every process.
    pub(super) async fn stop(&mut self) -> ExitStatus {
        collecting(&mut self.output, self.tree.terminate(self.grace)).await;
        timeout(FINAL_DRAIN, self.end()).await.unwrap_or(ExitStatus::from_raw(libc::SIGKILL))
    }
}

/// Awaits `until`, and meanwhile keeps the pipes from filling.
async fn collecting<T>(output: &mut MaybeDone<BoxFuture<'static, ()>>, until: impl Future<Output = T>) -> T {
    tokio::select! {
        outcome = until => outcome,
        never = output.then(|()| std::future::pending()) => never,
    }
}

/// `exit code: 3`, or `signal: SIGTERM`.
pub(super) fn describe(status: ExitStatus) -> String {
    let Some(signal) = status.signal() else { return format!("exit code: {}", status.code().unwrap_or(-1)) };
    // The standard library names signals only in this form: `signal: 15 (SIGTERM)`.
    let shown = status.to_string();
    format!("signal: {}", shown.split(['(', ')']).find(|part| part.starts_with("SIG")).unwrap_or(&signal.to_string()))
}
