//! Starting the link's command, shaking hands, and saying what went wrong.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, FutureExt, Shared};
use h2::client::SendRequest;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::time::timeout;
use troupe_kernel::{Ctx, describe};
use troupe_messages::subprocess::{Child, Command, ProcessTree};
use troupe_text::plain;

use super::Local;
use crate::channel::{LINK_WINDOW, WINDOW, receive, send, silence};
use crate::protocol::{GREETING, Hello, VERSION, Welcome};

/// The least time that a login gets, however soon a link that stands is given up.
const LOGIN: Duration = Duration::from_secs(30);
/// How long a command whose pipes have closed gets to exit and say why.
const EXIT: Duration = Duration::from_secs(2);
/// How much of what the command prints is quoted.
const QUOTED_BYTES: usize = 1024;

pub(super) struct Dialer {
    pub(super) ctx: Ctx,
    pub(super) command: Command,
    pub(super) hello: Hello,
}

/// A link that has just been made.
pub(super) struct Dialed {
    pub(super) requests: SendRequest<Bytes>,
    pub(super) welcome: Welcome,
    /// Carries the traffic until the link is lost. Dropping it fails every channel.
    pub(super) traffic: BoxFuture<'static, Setback>,
    pub(super) carrier: Carrier,
}

/// Why a link failed.
pub(super) enum Setback {
    /// Its pipes did, and the command may know more.
    Closed(String),
    Known(String),
}

impl From<io::Error> for Setback {
    fn from(error: io::Error) -> Self {
        Self::Closed(error.to_string())
    }
}

impl From<h2::Error> for Setback {
    fn from(error: h2::Error) -> Self {
        match error.is_io() {
            true => Self::Closed(error.to_string()),
            false => Self::Known(format!("something else wrote to the link ({error})")),
        }
    }
}

impl Dialer {
    /// The error is the cause, with a remedy unless the same command `has_worked`.
    pub(super) async fn dial(&self, has_worked: bool) -> Result<Dialed, String> {
        let local = self.ctx.await_service::<Local>().await.map_err(|error| error.to_string())?;
        let Child { stdin, stdout, stderr, tree, .. } =
            local.0.spawn(self.command.clone()).await.map_err(|error| describe(&error))?;
        // Only the program is named: its arguments are the user's, and these words reach the model.
        let carrier = Carrier::new(self.command.program.display().to_string(), tree, stderr);
        let (mut output, mut input) = (stdin.ok_or("it has no standard input")?, BufReader::new(stdout));
        let (patience, mut line) = (self.hello.patience, Vec::new());
        let handshake = async {
            (&mut input).take(QUOTED_BYTES as u64).read_until(b'\n', &mut line).await?;
            check_greeting(&line)?;
            send(&mut output, &self.hello).await?;
            let welcome = receive::<Result<Welcome, String>>(&mut input).await?.map_err(Setback::Known)?;
            let mut settings = h2::client::Builder::new();
            settings.initial_window_size(WINDOW).initial_connection_window_size(LINK_WINDOW);
            settings.max_local_error_reset_streams(None);
            Ok((welcome, settings.handshake::<_, Bytes>(tokio::io::join(input, output)).await?))
        };
        let limit = patience.max(LOGIN);
        let shaken = carrier.during(timeout(limit, handshake)).await.unwrap_or_else(|_| {
            let printed = [carrier.last_words(), plain(&String::from_utf8_lossy(&line))].concat();
            let printed = if printed.is_empty() { printed } else { format!(" It printed: {printed}") };
            Err(Setback::Known(format!(
                "`{}` brought no answer within {limit:?}. It must log in without a prompt, and pass its input on.{printed}",
                carrier.name
            )))
        });
        let (welcome, (requests, mut connection)) = match shaken {
            Ok(shaken) => shaken,
            Err(setback) if has_worked || matches!(setback, Setback::Known(_)) => {
                return Err(carrier.explain(setback).await);
            }
            Err(closed) => {
                return Err(format!(
                    "{}. The command must log in without a prompt, and find troupe {VERSION} there, built with the \
                     `cluster` feature; set `binary` if that is not on the PATH",
                    carrier.explain(closed).await.trim_end_matches('.')
                ));
            }
        };
        let traffic = async move {
            tokio::select! {
                () = silence(connection.ping_pong(), patience) => Setback::Known(format!("it was silent for {patience:?}")),
                ended = &mut connection => ended.map_or_else(Setback::from, |()| Setback::Closed("it closed".into())),
            }
        };
        Ok(Dialed { requests, welcome, traffic: traffic.boxed(), carrier })
    }
}

fn check_greeting(line: &[u8]) -> Result<(), Setback> {
    let line = String::from_utf8_lossy(line);
    let mistake = match line.strip_prefix(GREETING) {
        Some(version) if version.strip_suffix('\n') == Some(VERSION) => return Ok(()),
        Some(version) if version.ends_with("\r\n") => {
            "the command opens a terminal, which garbles the link. Leave out its `-t`, or give ssh `-T`".to_owned()
        }
        Some(version) => {
            format!("it has troupe {}, and this is {VERSION}. Install the same version on both", plain(version.trim()))
        }
        None if line.is_empty() => return Err(Setback::Closed("it closed".into())),
        None => format!(
            "the command printed {:?} before troupe could answer. If that is a login banner, have the shell's \
             start-up files there print only in interactive shells, or to standard error",
            line.split(GREETING).next().unwrap_or_default().trim_end()
        ),
    };
    Err(Setback::Known(mistake))
}

/// The command that carries a link. Dropping it kills it.
pub(super) struct Carrier {
    name: String,
    tree: Box<dyn ProcessTree>,
    /// The end of its standard error, which `listening` keeps.
    said: Arc<Mutex<Vec<u8>>>,
    listening: Shared<BoxFuture<'static, ()>>,
}

impl Carrier {
    fn new(name: String, tree: Box<dyn ProcessTree>, mut stderr: Box<dyn AsyncRead + Send + Unpin>) -> Self {
        let said = Arc::new(Mutex::new(Vec::new()));
        let kept = said.clone();
        let listening = async move {
            let mut buffer = vec![0; QUOTED_BYTES];
            while let Ok(length @ 1..) = stderr.read(&mut buffer).await {
                let mut kept = kept.lock();
                kept.extend_from_slice(&buffer[..length]);
                let excess = kept.len().saturating_sub(QUOTED_BYTES);
                kept.drain(..excess);
            }
        };
        Self { name, tree, said, listening: listening.boxed().shared() }
    }

    /// Awaits `work`, and meanwhile keeps the command's standard error from filling.
    pub(super) async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::select! {
            outcome = work => outcome,
            never = self.listening.clone().then(|()| std::future::pending()) => never,
        }
    }

    fn last_words(&self) -> String {
        plain(&String::from_utf8_lossy(&self.said.lock()).split_whitespace().collect::<Vec<_>>().join(" "))
    }

    pub(super) async fn explain(self, setback: Setback) -> String {
        let symptom = match setback {
            Setback::Known(cause) => return cause,
            Setback::Closed(symptom) => symptom,
        };
        let ended = match self.during(timeout(EXIT, self.tree.exit())).await {
            Ok(status) => format!("`{}` ended ({status})", self.name),
            Err(_) => format!("`{}` stopped carrying it ({symptom})", self.name),
        };
        // What it has started may hold the pipe open.
        self.tree.terminate(Duration::ZERO).await;
        let _ = timeout(EXIT, self.listening.clone()).await;
        match self.last_words() {
            words if words.is_empty() => ended,
            words => format!("{ended}: {words}"),
        }
    }
}
