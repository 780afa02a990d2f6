//! Starting the link's command, shaking hands, and saying what went wrong.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, FutureExt};
use h2::client::SendRequest;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::time::timeout;
use troupe_kernel::{Ctx, describe};
use troupe_messages::subprocess::{Child, Command, ProcessTree};
use troupe_screen::Tail;
use troupe_text::plain;

use super::Local;
use crate::channel::{LINK_WINDOW, WINDOW, receive, send, silence};
use crate::protocol::{GREETING, Hello, VERSION, Welcome};

/// The least time that a login gets, however soon a link that stands is given up.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a command whose pipes have closed gets to exit and say why.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// How much of a first line that is no greeting is read.
const GREETING_BYTES: u64 = 1024;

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
    pub(super) traffic: BoxFuture<'static, Disconnect>,
    pub(super) transport: Transport,
}

/// Why a link failed.
pub(super) enum Disconnect {
    /// Its pipes did, and the command may know more.
    Closed(String),
    Known(String),
}

impl From<io::Error> for Disconnect {
    fn from(error: io::Error) -> Self {
        Self::Closed(error.to_string())
    }
}

impl From<h2::Error> for Disconnect {
    fn from(error: h2::Error) -> Self {
        if error.is_io() {
            Self::Closed(error.to_string())
        } else {
            Self::Known(format!("something else wrote to the link ({error})"))
        }
    }
}

impl Dialer {
    /// The error is the cause, with a remedy unless the same command `has_worked`.
    pub(super) async fn dial(&self, has_worked: bool) -> Result<Dialed, String> {
        let local = self.ctx.await_service::<Local>().await.map_err(|error| error.to_string())?;
        let Child { stdin, stdout, stderr, tree, .. } =
            local.0.spawn(self.command.clone()).await.map_err(|error| describe(&error))?;
        let (errors, reading_errors) = Tail::of(stderr);
        self.ctx.detach(reading_errors);
        // Only the program is named: its arguments are the user's, and these words reach the model.
        let transport = Transport { name: self.command.program.display().to_string(), tree, errors };
        let mut output = stdin.ok_or("it has no standard input")?;
        let mut input = BufReader::new(stdout);
        let ping_timeout = self.hello.ping_timeout;
        let mut line = Vec::new();
        let handshake = async {
            (&mut input).take(GREETING_BYTES).read_until(b'\n', &mut line).await?;
            check_greeting(&line)?;
            send(&mut output, &self.hello).await?;
            let welcome = receive::<Result<Welcome, String>>(&mut input).await?.map_err(Disconnect::Known)?;
            let mut settings = h2::client::Builder::new();
            settings.initial_window_size(WINDOW).initial_connection_window_size(LINK_WINDOW);
            settings.max_local_error_reset_streams(None);
            Ok((welcome, settings.handshake::<_, Bytes>(tokio::io::join(input, output)).await?))
        };
        let limit = ping_timeout.max(LOGIN_TIMEOUT);
        let shaken = timeout(limit, handshake).await.unwrap_or_else(|_| {
            let printed = [transport.last_output(), plain(&String::from_utf8_lossy(&line))].concat();
            let printed = if printed.is_empty() { printed } else { format!(" It printed: {printed}") };
            Err(Disconnect::Known(format!(
                "`{}` brought no answer within {limit:?}. It must log in without a prompt, and pass its input on.{printed}",
                transport.name
            )))
        });
        let (welcome, (requests, mut connection)) = match shaken {
            Ok(shaken) => shaken,
            Err(disconnect) if has_worked || matches!(disconnect, Disconnect::Known(_)) => {
                return Err(transport.explain(disconnect).await);
            }
            Err(closed) => {
                return Err(format!(
                    "{}. The command must log in without a prompt, and find troupe {VERSION} there, built with the \
                     `cluster` feature; set `binary` if that is not on the PATH",
                    transport.explain(closed).await.trim_end_matches('.')
                ));
            }
        };
        let traffic = async move {
            tokio::select! {
                () = silence(connection.ping_pong(), ping_timeout) => Disconnect::Known(format!("it was silent for {ping_timeout:?}")),
                ended = &mut connection => ended.map_or_else(Disconnect::from, |()| Disconnect::Closed("it closed".into())),
            }
        };
        Ok(Dialed { requests, welcome, traffic: traffic.boxed(), transport })
    }
}

fn check_greeting(line: &[u8]) -> Result<(), Disconnect> {
    let line = String::from_utf8_lossy(line);
    let mistake = match line.strip_prefix(GREETING) {
        Some(version) if version.strip_suffix('\n') == Some(VERSION) => return Ok(()),
        Some(version) if version.ends_with("\r\n") => {
            "the command opens a terminal, which garbles the link. Leave out its `-t`, or give ssh `-T`".to_owned()
        }
        Some(version) => {
            format!("it has troupe {}, and this is {VERSION}. Install the same version on both", plain(version.trim()))
        }
        None if line.is_empty() => return Err(Disconnect::Closed("it closed".into())),
        None => format!(
            "the command printed {:?} before troupe could answer. If that is a login banner, have the shell's \
             start-up files there print only in interactive shells, or to standard error",
            line.split(GREETING).next().unwrap_or_default().trim_end()
        ),
    };
    Err(Disconnect::Known(mistake))
}

/// The command that carries a link. Dropping it kills it.
pub(super) struct Transport {
    name: String,
    tree: Box<dyn ProcessTree>,
    errors: Tail,
}

impl Transport {
    fn last_output(&self) -> String {
        plain(&self.errors.text().split_whitespace().collect::<Vec<_>>().join(" "))
    }

    pub(super) async fn explain(self, disconnect: Disconnect) -> String {
        let symptom = match disconnect {
            Disconnect::Known(cause) => return cause,
            Disconnect::Closed(symptom) => symptom,
        };
        let ended = match timeout(EXIT_TIMEOUT, self.tree.exit()).await {
            Ok(status) => format!("`{}` ended ({status})", self.name),
            Err(_) => format!("`{}` stopped carrying it ({symptom})", self.name),
        };
        // What it has started may hold the pipe open.
        self.tree.terminate(Duration::ZERO).await;
        let _ = timeout(EXIT_TIMEOUT, self.errors.closed()).await;
        match self.last_output() {
            words if words.is_empty() => ended,
            words => format!("{ended}: {words}"),
        }
    }
}
