//! Reading the client's frames, handing them to the server in order, and ending well.

use std::io::{self, BufReader};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use troupe_client::Client;
use troupe_kernel::Address;
use troupe_messages::agent::Agents;
use troupe_messages::ids::SessionId;

use super::feed::{Feed, encode};
use super::server::{Message, Request, Server};
use super::wire::{self, Frame};

/// Requests in flight. Past this the server stops reading, which slows the client to its pace.
const IN_FLIGHT: usize = 1024;
/// A large request counts once more for each this many bytes.
const REQUEST_BYTES: usize = 64 << 10;
/// How long a shutdown waits for the requests before it.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(10);

type Frames = mpsc::UnboundedReceiver<io::Result<(Frame, OwnedSemaphorePermit)>>;

pub(super) struct Connection {
    server: Address<Server>,
    feed: Arc<Feed>,
    frames: Frames,
    /// Each request that is queued or running holds a receiver. One that only waits for work to end does not.
    running: watch::Sender<()>,
}

impl Connection {
    pub(super) fn open(server: Address<Server>, feed: Arc<Feed>, line_limit: u64) -> io::Result<Self> {
        Ok(Self { server, feed, frames: read_input(line_limit)?, running: watch::Sender::default() })
    }

    /// Serves until the input ends or asks for a shutdown, and gives the id of that request.
    pub(super) async fn serve(&mut self) -> io::Result<Option<Value>> {
        while let Some((frame, permit)) = self.frames.recv().await.transpose()? {
            match frame {
                Frame::Invalid { id, error } => self.feed.responder(Some(id)).respond(Err(error)),
                Frame::Response { id, result } => {
                    self.server.tell(Message::Answer(id.as_str().unwrap_or_default().into(), result));
                }
                Frame::Request { id, method, .. } if method == "shutdown" => {
                    let _ = tokio::time::timeout(SHUTDOWN_GRACE, self.running.closed()).await;
                    return Ok(id);
                }
                Frame::Request { id, method, params } => {
                    // It changes what later requests mean.
                    let runs_alone = method == "initialize";
                    if runs_alone {
                        self.running.closed().await;
                    }
                    let responder = self.feed.responder(id);
                    let in_flight = (permit, self.running.subscribe());
                    self.server.tell(Message::Request(Box::new(Request { method, params, responder, in_flight })));
                    if runs_alone {
                        self.running.closed().await;
                    }
                }
            }
        }
        // A script that pipes its requests in still wants every answer, though it can give none.
        self.server.tell(Message::InputEnded);
        self.feed.all_answered().await;
        Ok(None)
    }

    /// Closes every session, so that another process can take it as soon as `shutdown` is answered.
    /// Gives those that were at work.
    pub(super) async fn close(&self, client: &Client, shutdown: Option<Value>) -> Vec<SessionId> {
        let loaded = client.ctx().service::<dyn Agents>().map(|agents| agents.loaded()).unwrap_or_default();
        let mut unfinished: Vec<_> =
            loaded.iter().filter(|agent| agent.is_running()).map(|agent| agent.root().id().clone()).collect();
        unfinished.sort();
        unfinished.dedup();
        join_all(loaded.iter().filter(|agent| agent.parent().is_none()).map(|agent| agent.close())).await;
        client.ctx().drain().await;
        let _ = tokio::time::timeout(crate::FLUSH_GRACE, self.feed.all_answered()).await;
        self.feed.responder(shutdown).respond(encode(json!({})));
        unfinished
    }
}

/// Parses standard input on a thread of its own, so that a large line stalls no actor.
fn read_input(line_limit: u64) -> io::Result<Frames> {
    let (sender, frames) = mpsc::unbounded_channel();
    let permits = Arc::new(Semaphore::new(IN_FLIGHT));
    let runtime = tokio::runtime::Handle::current();
    std::thread::Builder::new().name("troupe-input".into()).spawn(move || {
        let mut input = BufReader::with_capacity(REQUEST_BYTES, io::stdin());
        while let Some(read) = wire::read(&mut input, line_limit).transpose() {
            let (frame, size) = match read {
                Ok(read) => read,
                Err(error) => return drop(sender.send(Err(error))),
            };
            let weight = (1 + size / REQUEST_BYTES).min(IN_FLIGHT) as u32;
            let Ok(permit) = runtime.block_on(permits.clone().acquire_many_owned(weight)) else { return };
            if sender.send(Ok((frame, permit))).is_err() {
                return;
            }
        }
    })?;
    Ok(frames)
}
