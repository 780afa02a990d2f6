//! HTTP clients for one server, and how many streams go on one connection.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Duration;

use reqwest::{Client, Response, Url};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use troupe_http::{Certificates, Connector, Error};
use troupe_kernel::describe;
use troupe_messages::host::Host;
use troupe_messages::llm::{Failure, code};

/// A client opens one HTTP/2 connection, and servers commonly allow 100 streams on it.
const STREAMS_PER_CLIENT: usize = 80;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Network {
    connector: Connector,
    streams_per_client: usize,
    /// A connection is driven by the thread that opened it. With clients of its own for each arbiter,
    /// no chunk crosses a thread.
    #[expect(clippy::disallowed_types, reason = "a pool of connections, in which each thread has its own entry")]
    clients: parking_lot::Mutex<HashMap<ThreadId, Vec<Arc<Client>>>>,
    /// Streams wait here for a descriptor, so that logs and tools are always left some.
    sockets: Arc<Semaphore>,
    idle_sockets: usize,
}

/// A place for one stream, until it is dropped.
pub(super) struct Lease {
    pub(super) client: Arc<Client>,
    _socket: Option<OwnedSemaphorePermit>,
}

impl Network {
    pub(super) async fn new(url: &Url, host: &Host) -> Result<Self, Failure> {
        let connector = Connector::new(url, &host.env, &Certificates::default()).await.map_err(|error| {
            let code = if matches!(error, Error::Proxy(_)) { code::INVALID_REQUEST } else { code::TRANSPORT };
            Failure::new(code, error.to_string())
        })?;
        let descriptors = getrlimit(Resource::Nofile).current.map_or(1 << 20, |limit| limit.min(1 << 20) as usize);
        let reserve = (descriptors / 4).clamp(64, 4096);
        Ok(Self {
            connector: connector.multiplexed(),
            streams_per_client: if url.scheme() == "https" { STREAMS_PER_CLIENT } else { usize::MAX },
            clients: Default::default(),
            sockets: Arc::new(Semaphore::new(descriptors.saturating_sub(reserve).max(1))),
            idle_sockets: reserve / 8,
        })
    }

    /// It waits only for other streams, which have their own timeouts.
    pub(super) async fn lease(&self, is_multiplexed: bool) -> Result<Lease, Failure> {
        let socket = if is_multiplexed { None } else { self.sockets.clone().acquire_owned().await.ok() };
        let mut clients = self.clients.lock();
        let clients = clients.entry(thread::current().id()).or_default();
        // One reference is the pool's own, and each other is a stream.
        let client = match clients.iter().find(|client| Arc::strong_count(client) <= self.streams_per_client) {
            Some(client) => client.clone(),
            None => {
                let client = Arc::new(self.client().map_err(|error| Failure::new(code::TRANSPORT, describe(&error)))?);
                clients.push(client.clone());
                client
            }
        };
        Ok(Lease { client, _socket: socket })
    }

    fn client(&self) -> reqwest::Result<Client> {
        self.connector.client().connect_timeout(CONNECT_TIMEOUT).pool_max_idle_per_host(self.idle_sockets).build()
    }
}

/// As much of a body as arrives in time, until it has passed `limit` bytes.
pub(super) async fn read_start(response: &mut Response, limit: usize, deadline: Duration) -> Vec<u8> {
    let mut body = Vec::new();
    let read = async {
        while body.len() < limit
            && let Ok(Some(bytes)) = response.chunk().await
        {
            body.extend_from_slice(&bytes);
        }
    };
    let _ = tokio::time::timeout(deadline, read).await;
    body
}

fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

/// The outermost message is left out, since it holds the whole URL and that may hold a secret.
pub(super) fn root_cause(error: &reqwest::Error) -> String {
    causes(error).skip(1).last().map_or_else(|| "no cause was given".to_owned(), ToString::to_string)
}

pub(super) fn out_of_descriptors(error: &reqwest::Error) -> bool {
    let mut numbers = causes(error).filter_map(|cause| Errno::from_io_error(cause.downcast_ref::<io::Error>()?));
    numbers.any(|number| number == Errno::MFILE || number == Errno::NFILE)
}
