//! One running terminal: what it shows, and when it seems to want more.

use std::process::ExitStatus;
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use troupe_messages::policy::Mode;
use troupe_messages::subprocess::{ProcessTree, Terminal};
use troupe_messages::terminals::{Opened, Pause};

use super::scrollback::Scrollback;

/// The shell's prompt, and how it ends once it is expanded.
pub(super) const PROMPT: &str = "[exit $?]$ ";
const PROMPT_END: &str = "]$ ";
/// Nothing announces that a program has begun to read, so a quiet terminal is looked at this often.
const LOOK: Duration = Duration::from_millis(40);
/// How long an unfinished line must stand to count as a question.
const QUESTION: Duration = Duration::from_millis(400);
/// The time between SIGTERM and SIGKILL.
pub(super) const GRACE: Duration = Duration::from_millis(500);

pub(super) struct Session {
    pub(super) id: String,
    pub(super) name: Option<String>,
    pub(super) mode: Mode,
    pub(super) tree: Box<dyn ProcessTree>,
    pub(super) terminal: Box<dyn Terminal>,
    /// Held for the whole of a send.
    pub(super) keyboard: tokio::sync::Mutex<Box<dyn AsyncWrite + Send + Unpin>>,
    pub(super) screen: Mutex<Scrollback>,
    /// Changes with each output, and holds the shell's status once all of it has been read.
    pub(super) exit: watch::Sender<Option<ExitStatus>>,
    /// The process group that showed the first prompt.
    pub(super) shell: OnceLock<Option<u32>>,
}

impl Session {
    pub(super) fn describe(&self) -> Opened {
        Opened::new(self.id.clone(), self.name.clone(), *self.exit.borrow())
    }

    /// Reads until the shell has ended, and ends what it left behind.
    pub(super) async fn follow(&self, mut output: Box<dyn AsyncRead + Send + Unpin>) {
        let mut reading = std::pin::pin!(async {
            let mut buffer = vec![0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer).await {
                self.screen.lock().feed(&buffer[..length]);
                self.exit.send_replace(None);
                // Endless output must not starve the other actors of this thread.
                tokio::task::yield_now().await;
            }
        });
        let ending = async {
            let status = self.tree.exit().await;
            self.tree.terminate(GRACE).await;
            status
        };
        let mut ending = std::pin::pin!(ending);
        let status = tokio::select! {
            () = &mut reading => ending.await,
            status = &mut ending => {
                let _ = timeout(GRACE, reading).await;
                status
            }
        };
        self.exit.send_replace(Some(status));
    }

    pub(super) fn shell_is_in_front(&self) -> bool {
        self.shell.get().is_none_or(|shell| *shell == self.terminal.foreground())
    }

    /// Waits for a pause. A prompt counts only once `lines` lines have ended, so that the one at
    /// which the text was typed is not taken for the answer.
    pub(super) async fn pause(&self, lines: usize, silence: Duration) -> Pause {
        let (mut changes, mut heard) = (self.exit.subscribe(), Instant::now());
        loop {
            if let Some(status) = *changes.borrow_and_update() {
                return Pause::Exit(status);
            }
            if timeout(LOOK, changes.changed()).await.is_ok() {
                heard = Instant::now();
            } else if let Some(pause) = self.prompting(lines, heard.elapsed()) {
                return pause;
            } else if heard.elapsed() >= silence {
                return Pause::Silence;
            }
        }
    }

    fn prompting(&self, lines: usize, quiet: Duration) -> Option<Pause> {
        let screen = self.screen.lock();
        if screen.ended() < lines || screen.prompt().is_empty() || self.terminal.has_unread_input() {
            return None;
        }
        if !screen.prompt().ends_with(PROMPT_END) {
            return (quiet >= QUESTION).then_some(Pause::Input);
        }
        // A line that was typed ahead runs after a prompt, without an echo.
        self.shell_is_in_front().then(|| {
            self.shell.get_or_init(|| self.terminal.foreground());
            Pause::Prompt
        })
    }
}
