//! What a run prints, and where.

mod stderr;
mod stdout;

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::sync::Arc;

use serde_json::json;
use troupe_client::Answer;
use troupe_kernel::Ctx;
use troupe_messages::host::Host;
use troupe_messages::log::Header;
use troupe_messages::session::Logged;

use self::stderr::Stderr;
use self::stdout::Stdout;
use crate::outbox::{BACKLOG_LIMIT, Outbox};

/// The two output streams of a run.
pub(super) struct Console {
    stdout: Outbox<Stdout>,
    stderr: Outbox<Stderr>,
    json: bool,
    /// Whether a person is watching stderr.
    watched: bool,
    /// Whether that terminal can move its cursor.
    pub(super) can_draw: bool,
}

impl Console {
    pub(super) fn new(host: &Host, json: bool) -> io::Result<Self> {
        let watched = io::stderr().is_terminal();
        Ok(Self {
            stdout: Outbox::new(io::stdout(), Stdout::new(json), &host.home, BACKLOG_LIMIT)?,
            stderr: Outbox::new(io::stderr(), Stderr::new(watched, !json), &host.home, BACKLOG_LIMIT)?,
            json,
            watched,
            can_draw: watched && host.var("TERM") != Some("dumb"),
        })
    }

    /// From here on, reports the events of this session.
    pub(super) fn follow(self: &Arc<Self>, ctx: &Ctx, header: &Header) {
        if self.json {
            self.print(json!({"type": "session", "sessionId": header.id, "cwd": header.cwd.to_string_lossy()}));
        }
        self.progress(format_args!("session {}", header.id));
        let console = self.clone();
        let session = header.id.clone();
        ctx.on(move |logged: &Logged| {
            if logged.session == session {
                console.stdout.send(stdout::Message::Logged(logged.events.clone()));
                console.stderr.send(stderr::Message::Logged(logged.events.clone()));
            }
        });
    }

    /// Shows `lines` below all other output, in the place of the last ones.
    pub(super) fn draw(&self, lines: Vec<String>) {
        self.stderr.send(stderr::Message::Draw(lines));
    }

    /// From here on, prints a workflow's phases, logs and failures to a file or pipe too.
    pub(super) fn narrate_workflows(&self) {
        self.stderr.send(stderr::Message::NarrateWorkflows);
    }

    /// A line for a person who is watching.
    pub(super) fn progress(&self, line: impl Display) {
        if self.watched {
            self.stderr.send(stderr::Message::Progress(line.to_string()));
        }
    }

    /// A line on stderr.
    pub(super) fn note(&self, line: impl Display) {
        self.stderr.send(stderr::Message::Note(line.to_string()));
    }

    /// A line on stdout, as it is.
    pub(super) fn print(&self, line: impl Display) {
        self.stdout.send(stdout::Message::Line(line.to_string()));
    }

    /// Reports a failure outside any turn.
    pub(super) fn refuse(&self, message: &str) {
        if self.json {
            self.print(json!({"type": "error", "message": message}));
        }
        self.note(message);
    }

    /// Prints the answer, or the reply that was still streaming, and nothing of the session after it.
    pub(super) async fn answer(&self, answer: Answer) {
        self.stderr.send(stderr::Message::Finish);
        // On a shared terminal, the progress must come first.
        if self.watched {
            let _ = self.stderr.flush().await;
        }
        self.stdout.send(stdout::Message::Answer(answer));
        if self.watched {
            let _ = self.stdout.flush().await;
        }
    }

    /// Waits until stdout can no longer be written, and says why.
    pub(super) async fn failed(&self) -> String {
        self.stdout.failed().await
    }

    /// Waits until all is written, and says whether stdout took it.
    pub(super) async fn flush(&self) -> bool {
        let written = self.stdout.flush().await;
        if let Err(reason) = &written {
            self.note(reason);
        }
        let _ = self.stderr.flush().await;
        written.is_ok()
    }
}
