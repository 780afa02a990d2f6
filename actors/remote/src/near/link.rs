//! The link: one connection at a time, made anew for the first call after it was lost.
//!
//! No call is ever sent twice. One that was under way when its connection was lost fails, and says so.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tokio::time::timeout;
use troupe_kernel::Ctx;
use troupe_messages::remote::UNREACHABLE;
use troupe_messages::subprocess::ProcessError;
use troupe_messages::tools::ToolError;

use super::dial::{Dialed, Dialer};
use crate::channel::{self, Channel, Reader, Writer, encode, receive, receive_bytes, send_bytes};
use crate::protocol::{Failure, Request, Welcome};

/// How long a call whose channel has failed waits to hear why.
const DIAGNOSIS: Duration = Duration::from_secs(10);
/// How long the far end gets to tidy up.
const FAREWELL: Duration = Duration::from_secs(5);

/// Why a call has no answer.
#[derive(Debug, Clone, thiserror::Error)]
pub(super) enum Trouble {
    #[error("{}. Nothing was done", self.cause())]
    Unreachable(String),
    #[error(
        "{}. What was under way may have taken effect, in whole or in part, and is not repeated. The programs there \
         are killed. The next call connects again", self.cause()
    )]
    Lost(String),
    #[error("{}", self.cause())]
    Unfit(String),
}

impl Trouble {
    /// Without what it means for a call.
    pub(super) fn cause(&self) -> String {
        match self {
            Self::Unreachable(why) => format!("cannot use the remote host: {}", why.trim_end_matches('.')),
            Self::Lost(why) => format!("the link to the remote host was lost: {}", why.trim_end_matches('.')),
            Self::Unfit(why) => format!("a message cannot cross the link to the remote host: {why}"),
        }
    }
}

impl From<Trouble> for io::Error {
    fn from(trouble: Trouble) -> Self {
        Self::new(if matches!(trouble, Trouble::Unfit(_)) { io::ErrorKind::InvalidData } else { UNREACHABLE }, trouble)
    }
}

impl From<Trouble> for ProcessError {
    fn from(trouble: Trouble) -> Self {
        Self::Unreachable(trouble.to_string())
    }
}

pub(super) fn tool_error(trouble: Trouble) -> ToolError {
    ToolError::new("REMOTE_UNAVAILABLE", trouble.to_string())
}

/// Somebody who wants the connection.
struct Caller {
    reply: oneshot::Sender<Result<Arc<Connection>, String>>,
    /// Whether it is worth making one for them.
    dials: bool,
}

#[derive(Clone)]
pub(super) struct Link(mpsc::UnboundedSender<Caller>);

impl Link {
    pub(super) fn start(ctx: &Ctx, dialer: Dialer) -> Self {
        let (callers, queue) = mpsc::unbounded_channel();
        let keeper = Arc::new(Mutex::new(Keeper { dialer, callers: queue, first: None }));
        ctx.task("link", move |_| {
            let keeper = keeper.clone();
            async move {
                keep(&mut *keeper.lock().await).await;
                Ok(())
            }
        });
        Self(callers)
    }

    pub(super) async fn connection(&self) -> Result<Arc<Connection>, Trouble> {
        self.get(true).await
    }

    async fn get(&self, dials: bool) -> Result<Arc<Connection>, Trouble> {
        let (reply, connection) = oneshot::channel();
        let _ = self.0.send(Caller { reply, dials });
        connection.await.unwrap_or_else(|_| Err("the link has been closed".into())).map_err(Trouble::Unreachable)
    }

    /// Makes a call that has one answer.
    pub(super) async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<T, Trouble> {
        Ok(self.connection().await?.ask(request).await?.0)
    }

    /// Lets the far end tidy up, if it is still there.
    pub(super) async fn close(self) {
        let farewell = async { self.get(false).await?.ask::<Result<(), Failure>>(Request::Close).await };
        let _ = timeout(FAREWELL, farewell).await;
    }
}

/// What the link's actor keeps through a restart.
struct Keeper {
    dialer: Dialer,
    callers: mpsc::UnboundedReceiver<Caller>,
    /// What the far end said at boot.
    first: Option<Welcome>,
}

/// Makes connections as they are wanted, and hands them out for as long as they last.
async fn keep(Keeper { dialer, callers, first }: &mut Keeper) {
    while let Some(caller) = callers.recv().await {
        if !caller.dials {
            continue;
        }
        let dialed = dialer.dial(first.is_some()).await.and_then(|dialed| {
            // The limits of agents were worked out from the first.
            let same = *first.get_or_insert_with(|| dialed.welcome.clone()) == dialed.welcome;
            same.then_some(dialed).ok_or_else(|| "its home or workspace has moved; start troupe again".to_owned())
        });
        let Dialed { requests, welcome, traffic, carrier } = match dialed {
            Ok(dialed) => dialed,
            Err(cause) => {
                // Those who have waited for this attempt do not wait for one each.
                for caller in std::iter::once(caller).chain(std::iter::from_fn(|| callers.try_recv().ok())) {
                    let _ = caller.reply.send(Err(cause.clone()));
                }
                continue;
            }
        };
        let (loss, lost) = watch::channel(None);
        let connection = Arc::new(Connection { requests, lost, welcome });
        let handing_out = async {
            let mut next = Some(caller);
            while let Some(caller) = next {
                let _ = caller.reply.send(Ok(connection.clone()));
                next = callers.recv().await;
            }
        };
        let setback = tokio::select! {
            biased;
            setback = carrier.during(traffic) => setback,
            () = handing_out => return,
        };
        let cause = carrier.explain(setback).await;
        tracing::warn!("{}", Trouble::Lost(cause.clone()).cause());
        loss.send_replace(Some(cause));
    }
}

pub(super) struct Connection {
    requests: SendRequest<Bytes>,
    lost: watch::Receiver<Option<String>>,
    pub(super) welcome: Welcome,
}

impl Connection {
    /// Opens a channel with a request.
    pub(super) async fn open(&self, request: Request) -> Result<Channel, Trouble> {
        let request = encode(&request).map_err(|error| Trouble::Unfit(error.to_string()))?;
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
    pub(super) async fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<(T, Channel), Trouble> {
        let mut channel = self.open(request).await?;
        Ok((self.answer(&mut channel.reader).await?, channel))
    }

    pub(super) async fn answer<T: DeserializeOwned>(&self, reader: &mut Reader) -> Result<T, Trouble> {
        self.explained(receive::<Result<T, String>>(reader)).await?.map_err(Trouble::Unfit)
    }

    pub(super) async fn bytes(&self, reader: &mut Reader) -> Result<Vec<u8>, Trouble> {
        self.explained(receive_bytes(reader)).await
    }

    async fn explained<T>(&self, work: impl Future<Output = io::Result<T>>) -> Result<T, Trouble> {
        let error = match work.await {
            Ok(done) => return Ok(done),
            Err(error) => error,
        };
        Err(self.trouble(error).await)
    }

    /// What lies behind the failure of a channel.
    pub(super) async fn trouble(&self, error: io::Error) -> Trouble {
        let mut lost = self.lost.clone();
        let cause = timeout(DIAGNOSIS, lost.wait_for(Option::is_some)).await;
        Trouble::Lost(cause.ok().and_then(|cause| cause.ok()?.clone()).unwrap_or_else(|| error.to_string()))
    }
}
