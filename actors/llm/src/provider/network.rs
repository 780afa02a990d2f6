//! HTTP clients for one server: proxies, TLS, and how many streams go on one connection.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::{Client, NoProxy, Proxy, Response, Url, Version};
use rustix::process::{Resource, getrlimit};
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use troupe_kernel::{Fault, describe};
use troupe_messages::host::Host;
use troupe_messages::llm::{Failure, code};

/// A client opens one HTTP/2 connection, and servers commonly allow 100 streams on it.
const STREAMS_PER_CLIENT: usize = 80;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Network {
    tls: ClientConfig,
    proxy: Option<Proxy>,
    streams_per_client: usize,
    /// A connection is driven by the thread that opened it. With clients of its own for each arbiter,
    /// no chunk crosses a thread.
    clients: Mutex<HashMap<ThreadId, Vec<Arc<Client>>>>,
    /// Streams wait here for a descriptor, so that logs and tools are always left some.
    sockets: Arc<Semaphore>,
    idle_sockets: usize,
    multiplexed: AtomicBool,
    reached: AtomicBool,
}

/// A place for one stream, until it is dropped.
pub(super) struct Lease {
    pub(super) client: Arc<Client>,
    _socket: Option<OwnedSemaphorePermit>,
}

impl Network {
    pub(super) async fn new(url: &Url, host: &Host) -> Result<Self, Failure> {
        let proxy = proxy_for(url, host)?;
        let secure = url.scheme() == "https";
        let tls = if secure || proxy.as_ref().is_some_and(|(_, secure)| *secure) {
            let loaded = tokio::task::spawn_blocking(|| tls(Roots::System)).await;
            loaded.map_err(Fault::from).and_then(|tls| Ok(tls?))
        } else {
            tls(Roots::None).map_err(Fault::from)
        };
        let tls = tls.map_err(|error| Failure::new(code::TRANSPORT, format!("cannot set up TLS: {error}")))?;
        let descriptors = getrlimit(Resource::Nofile).current.map_or(1 << 20, |limit| limit.min(1 << 20) as usize);
        let reserve = (descriptors / 4).clamp(64, 4096);
        Ok(Self {
            tls,
            proxy: proxy.map(|(proxy, _)| proxy),
            streams_per_client: if secure { STREAMS_PER_CLIENT } else { usize::MAX },
            clients: Mutex::default(),
            sockets: Arc::new(Semaphore::new(descriptors.saturating_sub(reserve).max(1))),
            idle_sockets: reserve / 8,
            multiplexed: AtomicBool::new(false),
            reached: AtomicBool::new(false),
        })
    }

    pub(super) async fn lease(&self) -> Result<Lease, Failure> {
        let socket = match self.multiplexed.load(Ordering::Relaxed) {
            true => None,
            false => self.sockets.clone().acquire_owned().await.ok(),
        };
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

    pub(super) fn answered(&self, response: &Response) {
        self.reached.store(true, Ordering::Relaxed);
        self.multiplexed.store(response.version() == Version::HTTP_2, Ordering::Relaxed);
    }

    /// Whether the server has ever answered. If not, its address is more likely wrong than down.
    pub(super) fn was_reached(&self) -> bool {
        self.reached.load(Ordering::Relaxed)
    }

    fn client(&self) -> reqwest::Result<Client> {
        let builder = Client::builder()
            .tls_backend_preconfigured(self.tls.clone())
            .user_agent(concat!("troupe/", env!("CARGO_PKG_VERSION")))
            // A redirect would carry the key to another host.
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_max_idle_per_host(self.idle_sockets)
            .no_proxy();
        self.proxy.iter().cloned().fold(builder, reqwest::ClientBuilder::proxy).build()
    }
}

/// Reading the system's certificates takes milliseconds, which plain HTTP need not spend.
enum Roots {
    System,
    None,
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
fn tls(roots: Roots) -> Result<ClientConfig, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .with_safe_default_protocol_versions()?;
    let mut config = match roots {
        Roots::System => builder.with_platform_verifier()?.with_no_client_auth(),
        Roots::None => builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}

/// The proxy that the usual variables name, and whether it is itself reached over TLS.
fn proxy_for(url: &Url, host: &Host) -> Result<Option<(Proxy, bool)>, Failure> {
    let server = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    if server == "localhost" || server.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()) {
        return Ok(None);
    }
    let either_case = |name: &str| host.var(name).or_else(|| host.var(&name.to_uppercase()));
    let names = [format!("{}_proxy", url.scheme()), "all_proxy".to_owned()];
    let Some((name, address)) = names.iter().find_map(|name| Some((name, either_case(name)?))) else { return Ok(None) };
    // The address may hold a password, so it is not repeated.
    let invalid = |_| Failure::new(code::INVALID_REQUEST, format!("{} is not a proxy URL", name.to_uppercase()));
    let proxy = Proxy::all(address).map_err(invalid)?.no_proxy(either_case("no_proxy").and_then(NoProxy::from_string));
    Ok(Some((proxy, address.starts_with("https:"))))
}
