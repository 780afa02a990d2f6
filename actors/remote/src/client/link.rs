//! The link: one connection at a time, made anew for the first call after it was lost.
//!
//! No call is ever sent twice. One that was under way when its connection was lost fails, and says so.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::timeout;
use troupe_kernel::{Actor, ActorCtx, Address, Ctx, Reply};
use troupe_messages::machine::UNREACHABLE;
use troupe_messages::subprocess::ProcessError;
use troupe_messages::tools::ToolError;

use super::dial::{Dialed, Dialer};
use crate::channel::{self, Channel, Reader, Writer, encode, receive, receive_bytes, send_bytes};
use crate::protocol::{Failure, Request, Welcome};

/// How long a call whose channel has failed waits to hear why.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the server gets to tidy up.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a call has no answer.
#[derive(Debug, Clone, thiserror::Error)]
pub(super) enum LinkError {
    #[error("{}. Nothing was done", self.cause())]
    Unreachable(String),
    #[error(
        "{}. What was under way may have taken effect, in whole or in part, and is not repeated. The programs there \
         are killed. The next call connects again", self.cause()
    )]
    Lost(String),
    #[error("{}", self.cause())]
    Unsendable(String),
}

impl LinkError {
    /// Without what it means for a call.
    pub(super) fn cause(&self) -> String {
        match self {
            Self::Unreachable(why) => format!("cannot use the remote host: {}", why.trim_end_matches('.')),
            Self::Lost(why) => format!("the link to the remote host was lost: {}", why.trim_end_matches('.')),
            Self::Unsendable(why) => format!("a message cannot cross the link to the remote host: {why}"),
        }
    }
}

impl From<LinkError> for io::Error {
    fn from(failure: LinkError) -> Self {
        Self::new(
            if matches!(failure, LinkError::Unsendable(_)) { io::ErrorKind::InvalidData } else { UNREACHABLE },
            failure,
        )
    }
}

impl From<LinkError> for ProcessError {
    fn from(failure: LinkError) -> Self {
        Self::Unreachable(failure.to_string())
    }
}

pub(super) fn tool_error(failure: LinkError) -> ToolError {
    ToolError::new("REMOTE_UNAVAILABLE", failure.to_string())
}

#[derive(Clone)]
pub(super) struct Link(Address<Connector>);

impl Link {
    /// Makes the first connection, and starts the actor that keeps it and makes the later ones.
    pub(super) async fn connect(ctx: &Ctx, dialer: Dialer) -> Result<(Self, Welcome), LinkError> {
        let dialed = dialer.dial(false).await.map_err(LinkError::Unreachable)?;
        let welcome = dialed.welcome.clone();
        let expected = welcome.clone();
        let dialer = Arc::new(dialer);
        let mut first = Some(dialed);
        let address = ctx.spawn_actor("link", move |ctx| {
            let mut connector =
                Connector { ctx, dialer: dialer.clone(), expected: expected.clone(), state: State::Down };
            if let Some(dialed) = first.take() {
                connector.keep(dialed);
            }
            async { Ok(connector) }
        });
        Ok((Self(address), welcome))
    }

    pub(super) async fn connection(&self) -> Result<Arc<Connection>, LinkError> {
        let connected = self.0.ask(Message::Connect).await;
        connected.unwrap_or_else(|gone| Err(gone.to_string())).map_err(LinkError::Unreachable)
    }

    /// Makes a call that has one answer.
    pub(super) async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, LinkError> {
        Ok(self.connection().await?.ask(request).await?.0)
    }

    /// Lets the server tidy up, if it is still there.
    pub(super) async fn close(self) {
        if let Ok(Some(connection)) = self.0.ask_within(CLOSE_TIMEOUT, Message::Current).await {
            let _ = timeout(CLOSE_TIMEOUT, connection.ask::<Result<(), Failure>>(Request::Close)).await;
        }
    }
}

type Caller = Reply<Result<Arc<Connection>, String>>;

enum Message {
    Connect(Caller),
    /// The connection, without making one.
    Current(Reply<Option<Arc<Connection>>>),
    Dialed(Box<Result<Dialed, String>>),
    Lost,
}

enum State {
    Down,
    /// All who wait share the one attempt.
    Dialing(Vec<Caller>),
    Up(Arc<Connection>),
}

/// Owns the connection and the command that carries it. A crash drops both, which fails every open call.
struct Connector {
    ctx: ActorCtx<Self>,
    dialer: Arc<Dialer>,
    /// What the server said at boot. The limits of agents were worked out from it.
    expected: Welcome,
    state: State,
}

impl Actor for Connector {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match (message, &mut self.state) {
            (Message::Connect(caller), State::Up(connection)) => _ = caller.send(Ok(connection.clone())),
            (Message::Connect(caller), State::Dialing(callers)) => callers.push(caller),
            (Message::Connect(caller), State::Down) => {
                self.state = State::Dialing(vec![caller]);
                let dialer = self.dialer.clone();
                self.ctx.pipe(async move { Message::Dialed(Box::new(dialer.dial(true).await)) });
            }
            (Message::Current(reply), State::Up(connection)) => _ = reply.send(Some(connection.clone())),
            (Message::Current(reply), _) => _ = reply.send(None),
            (Message::Dialed(dialed), _) => {
                let State::Dialing(callers) = std::mem::replace(&mut self.state, State::Down) else { return };
                let outcome = match *dialed {
                    Ok(dialed) if dialed.welcome == self.expected => Ok(self.keep(dialed)),
                    Ok(_) => Err("its home or workspace has moved; start troupe again".to_owned()),
                    Err(cause) => Err(cause),
                };
                for caller in callers {
                    let _ = caller.send(outcome.clone());
                }
            }
            (Message::Lost, _) => self.state = State::Down,
        }
    }
}

impl Connector {
    /// Carries the traffic of a new connection for as long as that lasts.
    fn keep(&mut self, Dialed { requests, traffic, transport, .. }: Dialed) -> Arc<Connection> {
        let (loss, lost) = watch::channel(None);
        let connection = Arc::new(Connection { requests, lost });
        self.state = State::Up(connection.clone());
        let ctx = Ctx::clone(&self.ctx);
        self.ctx.pipe(async move {
            let disconnect = traffic.await;
            // Finding the cause takes time, and meanwhile a new call may connect again.
            ctx.detach(async move {
                let cause = transport.explain(disconnect).await;
                tracing::warn!("{}", LinkError::Lost(cause.clone()).cause());
                loss.send_replace(Some(cause));
            });
            Message::Lost
        });
        connection
    }
}

pub(super) struct Connection {
    requests: SendRequest<Bytes>,
    lost: watch::Receiver<Option<String>>,
}

impl Connection {
    /// Opens a channel with a request.
    pub(super) async fn open(&self, request: Request) -> Result<Channel, LinkError> {
        let request = encode(&request).map_err(|error| LinkError::Unsendable(error.to_string()))?;
        let opening = async {
            let head = http::Request::post("http://troupe/").body(()).map_err(io::Error::other)?;
            let mut requests = self.requests.clone().ready().await.map_err(io::Error::other)?;
            let (response, outgoing) = requests.send_request(head, false).map_err(io::Error::other)?;
            let mut writer = Writer(outgoing);
            send_bytes(&mut writer, &request).await?;
            Ok(Channel { writer, reader: channel::reader(response.await.map_err(io::Error::other)?.into_body()) })
        };
        self.explained(opening).await
    }

    /// The first answer to a request, and the channel for whatever follows.
    pub(super) async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<(T, Channel), LinkError> {
        let mut channel = self.open(request).await?;
        Ok((self.answer(&mut channel.reader).await?, channel))
    }

    pub(super) async fn answer<T: DeserializeOwned>(&self, reader: &mut Reader) -> Result<T, LinkError> {
        self.explained(receive::<Result<T, String>>(reader)).await?.map_err(LinkError::Unsendable)
    }

    pub(super) async fn bytes(&self, reader: &mut Reader) -> Result<Vec<u8>, LinkError> {
        self.explained(receive_bytes(reader)).await
    }

    async fn explained<T>(&self, work: impl Future<Output = io::Result<T>>) -> Result<T, LinkError> {
        let error = match work.await {
            Ok(done) => return Ok(done),
            Err(error) => error,
        };
        Err(self.failure(error).await)
    }

    /// What lies behind the failure of a channel.
    pub(super) async fn failure(&self, error: io::Error) -> LinkError {
        let mut lost = self.lost.clone();
        let cause = timeout(DIAGNOSIS_TIMEOUT, lost.wait_for(Option::is_some)).await;
        LinkError::Lost(cause.ok().and_then(|cause| cause.ok()?.clone()).unwrap_or_else(|| error.to_string()))
    }
}
