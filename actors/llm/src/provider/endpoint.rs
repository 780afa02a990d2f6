//! One provider, as its preset, its settings and the environment make it. Nothing here changes once it is known.

use std::num::NonZeroU64;
use std::sync::Arc;

use reqwest::Url;
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use tokio::sync::OnceCell;
use troupe_kernel::BlockingPool;
use troupe_messages::host::Host;
use troupe_messages::llm::{Failure, code};

use super::credentials::{self, Key};
use super::network::Network;
use super::preset::Preset;
use super::settings::Settings;
use super::table;
use crate::wire::{Vendor, Wire};

pub(super) struct Endpoint {
    pub(super) name: String,
    pub(super) settings: Settings,
    pub(super) preset: &'static Preset,
    host: Arc<Host>,
    /// The base URL, unless it is missing or wrong.
    url: Option<Url>,
    /// The known service that is there.
    hosting: Option<&'static Preset>,
    network: OnceCell<Network>,
    /// Reads the credentials file on a few threads, however many requests start at once.
    pool: BlockingPool,
}

impl Endpoint {
    pub(super) fn new(name: &str, settings: Settings, host: Arc<Host>) -> Self {
        let preset = Preset::configured(name, &settings);
        let from_variable = || host.var(&preset.url_variable()?);
        let url = settings.base_url.as_deref().or_else(from_variable).or(preset.base_url);
        let mut url = url.and_then(|url| Url::parse(url).ok()).filter(|url| matches!(url.scheme(), "http" | "https"));
        if let Some(url) = url.as_mut().filter(|url| url.path() == "/") {
            url.set_path(preset.path);
        }
        let hosting = url.as_ref().and_then(Preset::hosting);
        let name = name.to_owned();
        Self { name, settings, preset, host, url, hosting, network: OnceCell::new(), pool: BlockingPool::default() }
    }

    pub(super) fn configured_wire(&self) -> Wire {
        self.settings.api.unwrap_or(self.preset.api)
    }

    /// Whether the base URL is that of a known hosted service.
    pub(super) fn is_hosted(&self) -> bool {
        self.hosting.is_some()
    }

    /// Whose rules and models apply: those of the service at the base URL, whatever the provider is called.
    pub(super) fn service(&self) -> &'static Preset {
        self.hosting.unwrap_or(self.preset)
    }

    /// The models that are configured, then those that are built in.
    pub(super) fn models(&self) -> Vec<String> {
        let built_in = table::names(self.service().name).filter(|name| self.settings.model(name).is_none());
        self.settings.model_names().map(String::from).chain(built_in.map(String::from)).collect()
    }

    /// The window that the settings or the environment name.
    pub(super) fn given_window(&self, model: &str, is_ollama: bool) -> Option<u64> {
        let variable = self.host.setting("CONTEXT_WINDOW").or_else(|| {
            self.host.var("OLLAMA_CONTEXT_LENGTH").filter(|_| is_ollama || self.preset.vendor == Vendor::Ollama)
        });
        let configured = self.settings.model(model).and_then(|model| model.context_window);
        let window = configured.or(self.settings.default_context_window);
        window.or_else(|| variable?.trim().parse().ok()).map(NonZeroU64::get)
    }

    /// The setting that decides where requests go.
    pub(super) fn url_setting(&self) -> String {
        let variable = self.preset.url_variable().filter(|_| self.settings.base_url.is_none());
        variable.unwrap_or_else(|| format!("the baseURL of {}", self.name))
    }

    /// The base URL.
    pub(super) fn url(&self) -> Result<&Url, Failure> {
        self.url.as_ref().ok_or_else(|| {
            let message = format!("set {} to the server's URL, starting with http:// or https://", self.url_setting());
            Failure::new(code::INVALID_REQUEST, message)
        })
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

    /// It is looked up for each request, so one that has just been stored or removed counts at once.
    pub(super) async fn find_key(&self) -> Result<Option<Key>, Failure> {
        let Some(name) = self.key_name() else { return Ok(None) };
        let key = credentials::find(&self.host, &name, &self.pool).await?;
        if key.is_none() && (self.preset.needs_key() || self.settings.api_key_env.is_some()) {
            return Err(credentials::missing(&self.host, &self.name, &name));
        }
        Ok(key)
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
