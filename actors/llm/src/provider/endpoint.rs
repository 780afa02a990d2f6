//! One provider, as its preset, its settings and the environment make it.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use reqwest::Url;
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use tokio::sync::OnceCell;
use troupe_messages::host::Host;
use troupe_messages::llm::{Adapter, CallConfig, Chunks, Failure, ModelInfo, Request, code};

use super::credentials::{self, Key};
use super::discovery::{self, Answers, Server};
use super::network::Network;
use super::preset::Preset;
use super::settings::Settings;
use super::{Served, exchange};
use crate::attempt::failed;
use crate::wire::Wire;

pub(super) struct Endpoint {
    pub(super) name: String,
    pub(super) settings: Settings,
    pub(super) preset: &'static Preset,
    pub(super) host: Arc<Host>,
    pub(super) answers: Answers,
    /// A proxy in front of Ollama passes on only its OpenAI paths.
    pub(super) lacks_ollama_api: AtomicBool,
    base: OnceLock<Result<Base, Failure>>,
    network: OnceCell<Network>,
    /// What the last search found.
    key: Mutex<Option<Option<Arc<Key>>>>,
}

/// Where requests go.
struct Base {
    url: Url,
    /// The known service that is there.
    hosting: Option<&'static Preset>,
}

impl Adapter for Served {
    fn resolve(&self, config: &mut CallConfig) -> Result<ModelInfo, Failure> {
        self.0.resolve(config)
    }

    fn discover(&self, model: &str) -> Option<BoxFuture<'static, ()>> {
        discovery::discover(&self.0, model)
    }

    fn stream(&self, request: Request) -> Chunks {
        let open = exchange::open(self.0.clone(), request);
        // Boxed apart, so that an open stream does not carry the space that connecting took.
        open.map(|opened| opened.unwrap_or_else(failed)).boxed().flatten_stream().boxed()
    }
}

impl Endpoint {
    pub(super) fn new(name: &str, settings: Settings, host: Arc<Host>) -> Self {
        let (answers, lacks_ollama_api, base, network, key) = Default::default();
        let (name, preset) = (name.to_owned(), Preset::configured(name, &settings));
        Self { name, settings, preset, host, answers, lacks_ollama_api, base, network, key }
    }

    pub(super) fn configured_wire(&self) -> Wire {
        self.settings.api.unwrap_or(self.preset.api)
    }

    /// Whether the base URL is that of a known hosted service.
    pub(super) fn is_hosted(&self) -> bool {
        self.base().is_ok_and(|base| base.hosting.is_some())
    }

    /// Whose rules and models apply: those of the service at the base URL, whatever the provider is called.
    pub(super) fn service(&self) -> &'static Preset {
        self.base().ok().and_then(|base| base.hosting).unwrap_or(self.preset)
    }

    /// How long the server may be silent, and how long it may make no progress.
    pub(super) fn timeouts(&self, model: &str) -> (Duration, Duration) {
        self.settings.timeouts(self.preset.is_local() || self.found(model).server != Server::Other)
    }

    /// The setting that decides where requests go.
    pub(super) fn url_setting(&self) -> String {
        let variable = self.preset.url_variable().filter(|_| self.settings.base_url.is_none());
        variable.unwrap_or_else(|| format!("the baseURL of {}", self.name))
    }

    /// The base URL.
    pub(super) fn url(&self) -> Result<&Url, Failure> {
        self.base().map(|base| &base.url).map_err(Failure::clone)
    }

    fn base(&self) -> Result<&Base, &Failure> {
        self.base.get_or_init(|| self.read_base()).as_ref()
    }

    fn read_base(&self) -> Result<Base, Failure> {
        let setting = self.url_setting();
        let base = self.settings.base_url.as_deref().or_else(|| self.host.var(&setting)).or(self.preset.base_url);
        let url = base.and_then(|base| Url::parse(base).ok()).filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or_else(|| {
            let message = format!("set {setting} to the server's URL, starting with http:// or https://");
            Failure::new(code::INVALID_REQUEST, message)
        })?;
        if url.path() == "/" {
            url.set_path(self.preset.path);
        }
        Ok(Base { hosting: Preset::hosting(&url), url })
    }

    /// Where a request on `wire` goes.
    pub(super) fn url_for(&self, wire: Wire) -> Result<Url, Failure> {
        let path = match wire {
            Wire::Messages => return self.url_beside_api("/v1/messages"),
            Wire::Ollama => return self.url_beside_api("/api/chat"),
            Wire::Chat => "/chat/completions",
            Wire::Responses => "/responses",
        };
        let mut url = self.url()?.clone();
        url.set_path(&[url.path().trim_end_matches('/'), path].concat());
        Ok(url)
    }

    /// The URL of `path`, which starts where `/v1` does. A base URL may be given with that or without.
    pub(super) fn url_beside_api(&self, path: &str) -> Result<Url, Failure> {
        let mut url = self.url()?.clone();
        let base = url.path().trim_end_matches('/');
        let ollama_root = base.strip_suffix("/api").filter(|_| self.configured_wire() == Wire::Ollama);
        url.set_path(&[base.strip_suffix("/v1").or(ollama_root).unwrap_or(base), path].concat());
        Ok(url)
    }

    pub(super) async fn network(&self) -> Result<&Network, Failure> {
        self.network.get_or_try_init(async || Box::pin(Network::new(self.url()?, &self.host)).await).await
    }

    pub(super) fn key_name(&self) -> Option<String> {
        self.settings.api_key_env.clone().or_else(|| self.preset.key_variable())
    }

    pub(super) async fn key(&self) -> Result<Option<Arc<Key>>, Failure> {
        if let Some(found) = self.key.lock().clone() {
            return Ok(found);
        }
        let Some(name) = self.key_name() else { return Ok(None) };
        let key = credentials::find(&self.host, &name).await?;
        if key.is_none() && (self.preset.needs_key() || self.settings.api_key_env.is_some()) {
            return Err(credentials::missing(&self.host, &self.name, &name));
        }
        Ok(self.key.lock().insert(key.map(Arc::new)).clone())
    }

    /// Makes the next request look again, so that a mended credentials file needs no restart.
    pub(super) fn forget_key(&self) {
        *self.key.lock() = None;
    }

    pub(super) fn headers(&self, key: Option<&Key>) -> HeaderMap {
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(ACCEPT, HeaderValue::from_static("text/event-stream"));
        let is_messages = self.configured_wire() == Wire::Messages;
        if is_messages {
            headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
        }
        let (name, scheme) = if is_messages && !self.preset.bearer {
            (HeaderName::from_static("x-api-key"), "")
        } else {
            (AUTHORIZATION, "Bearer ")
        };
        // Keys were checked when they were read, and the extra headers at boot.
        if let Some(Ok(mut value)) = key.map(|key| HeaderValue::try_from(format!("{scheme}{}", key.secret))) {
            value.set_sensitive(true);
            headers.insert(name, value);
        }
        headers.extend(self.settings.headers().unwrap_or_default());
        headers
    }
}
