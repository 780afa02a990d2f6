//! One provider, as its preset, its settings and the environment make it.

use std::num::{NonZeroU32, NonZeroU64};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use reqwest::Url;
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use tokio::sync::OnceCell;
use troupe_messages::host::Host;
use troupe_messages::llm::{Adapter, CallConfig, Chunks, Failure, ModelInfo, Request, code};

use super::credentials::{self, Key};
use super::network::Network;
use super::settings::{Settings, Thinking};
use super::{OTHERS, Preset, Served, exchange, models};
use crate::attempt::failed;
use crate::wire::{Dialect, Vendor, Wire};

const EFFORTS: &[&str] = &["off", "minimal", "low", "medium", "high", "xhigh", "max"];
const DEEPSEEK_EFFORTS: &[&str] = &["off", "low", "high", "max"];
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// DeepSeek may queue a request for ten minutes, sending only keep-alives.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(660);

pub(super) struct Endpoint {
    pub(super) name: String,
    pub(super) settings: Settings,
    pub(super) warned_of_truncation: AtomicBool,
    preset: Preset,
    host: Arc<Host>,
    url: OnceLock<Result<Url, Failure>>,
    network: OnceCell<Network>,
    /// What the last search found.
    key: Mutex<Option<Option<Arc<Key>>>>,
}

impl Adapter for Served {
    fn resolve(&self, config: &mut CallConfig) -> Result<ModelInfo, Failure> {
        self.0.resolve(config)
    }

    fn stream(&self, request: Request) -> Chunks {
        let (endpoint, dialect) = (self.0.clone(), self.0.dialect(&request.config.model));
        let prompt = dialect.prompt(&request);
        let open = exchange::open(endpoint, dialect, request.config, prompt);
        // Boxed apart, so that an open stream does not carry the space that connecting took.
        open.map(|opened| opened.unwrap_or_else(failed)).boxed().flatten_stream().boxed()
    }
}

impl Endpoint {
    pub(super) fn new(name: &str, preset: Preset, settings: Settings, host: Arc<Host>) -> Self {
        let (warned_of_truncation, url, network, key) = Default::default();
        Self { name: name.to_owned(), settings, warned_of_truncation, preset, host, url, network, key }
    }

    fn resolve(&self, config: &mut CallConfig) -> Result<ModelInfo, Failure> {
        let refuse = |message: String| Err(Failure::new(code::INVALID_REQUEST, message));
        if config.model.trim().is_empty() {
            return refuse(format!("name a model, as in {}/<model>", self.name));
        }
        // DeepSeek answers to any name, which would hide that `--model anthropic` lacks its second half.
        if self.preset.vendor == Vendor::DeepSeek && OTHERS.iter().any(|other| other.name == config.model) {
            return refuse(format!("name a model, as in {}/<model>", config.model));
        }
        if config.max_tokens == Some(0) {
            return refuse("maxTokens must be at least 1".into());
        }
        let (efforts, default) = match (self.settings.thinking, self.preset.vendor) {
            (Some(Thinking::Disabled), _) => (&["off"][..], Some("off")),
            (_, Vendor::DeepSeek) => (DEEPSEEK_EFFORTS, Some("high")),
            _ => (EFFORTS, None),
        };
        if config.reasoning_effort.is_none() {
            config.reasoning_effort = self.settings.reasoning_effort.as_deref().or(default).map(str::to_owned);
        }
        if let Some(effort) = config.reasoning_effort.as_deref().filter(|effort| !efforts.contains(effort)) {
            return refuse(format!("{} has no reasoning effort `{effort}`; use {}", self.name, efforts.join(", ")));
        }

        let known = models::look_up(self.preset.vendor, &config.model, self.settings.cache_retention);
        let configured = self.settings.model(&config.model);
        let mut info = ModelInfo::default();
        info.context_window = self.context_window(&config.model);
        info.price = configured.and_then(|model| model.price).or(known.price);
        let cap = configured.and_then(|model| model.max_tokens).or(self.settings.max_tokens).map(NonZeroU64::get);
        // Our own default gives way to a window that was made smaller.
        let default_cap = known.cap.map(|cap| cap.min(info.context_window.map_or(cap, |window| window.div_ceil(2))));
        config.max_tokens = config.max_tokens.or(cap).or(default_cap);
        Ok(info)
    }

    pub(super) fn context_window(&self, model: &str) -> Option<u64> {
        let variable = self.host.setting("CONTEXT_WINDOW");
        let variable = variable
            .or_else(|| self.host.var("OLLAMA_CONTEXT_LENGTH").filter(|_| self.preset.vendor == Vendor::Ollama));
        let configured = self.settings.model(model).and_then(|model| model.context_window);
        let configured = configured.or(self.settings.default_context_window).or_else(|| variable?.trim().parse().ok());
        configured
            .map(NonZeroU64::get)
            .or_else(|| models::look_up(self.preset.vendor, model, self.settings.cache_retention).window)
    }

    /// The models that are configured, then those that are built in.
    pub(super) fn models(&self) -> Vec<String> {
        let built_in = models::names(self.preset.vendor).filter(|name| self.settings.model(name).is_none());
        self.settings.model_names().map(String::from).chain(built_in.map(String::from)).collect()
    }

    fn wire(&self) -> Wire {
        self.settings.api.unwrap_or(self.preset.wire)
    }

    fn dialect(&self, model: &str) -> Dialect {
        let compat = self.settings.model(model).and_then(|model| model.compat).unwrap_or(self.settings.compat);
        Dialect { wire: self.wire(), vendor: self.preset.vendor, cache: self.settings.cache_retention, compat }
    }

    /// How long the server may be silent, and how long it may make no progress.
    pub(super) fn timeouts(&self) -> (Duration, Duration) {
        let millis = |setting: Option<NonZeroU32>| setting.map(|ms| Duration::from_millis(ms.get().into()));
        let idle = millis(self.settings.stream_idle_timeout_ms).unwrap_or(IDLE_TIMEOUT);
        (idle, millis(self.settings.stream_progress_timeout_ms).unwrap_or(PROGRESS_TIMEOUT.max(idle)))
    }

    /// The setting that decides where requests go.
    pub(super) fn url_setting(&self) -> String {
        match self.preset.variables.filter(|_| self.settings.base_url.is_none()) {
            Some(prefix) => format!("{prefix}_BASE_URL"),
            None => format!("the baseURL of {}", self.name),
        }
    }

    pub(super) fn url(&self) -> Result<&Url, Failure> {
        self.url.get_or_init(|| self.build_url()).as_ref().map_err(Failure::clone)
    }

    fn build_url(&self) -> Result<Url, Failure> {
        let setting = self.url_setting();
        let base = self.settings.base_url.as_deref().or_else(|| self.host.var(&setting)).or(self.preset.base_url);
        let url = base.and_then(|base| Url::parse(base).ok()).filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or_else(|| {
            let message = format!("set {setting} to the server's URL, starting with http:// or https://");
            Failure::new(code::INVALID_REQUEST, message)
        })?;
        let base = url.path().trim_end_matches('/');
        let path = match self.wire() {
            Wire::Messages => format!("{}/v1/messages", base.strip_suffix("/v1").unwrap_or(base)),
            // Ollama's address is usually given without the `/v1` that this wire is under.
            Wire::Chat if base.is_empty() && self.preset.vendor == Vendor::Ollama => "/v1/chat/completions".to_owned(),
            Wire::Chat => format!("{base}/chat/completions"),
            Wire::Responses => format!("{base}/responses"),
        };
        url.set_path(&path);
        Ok(url)
    }

    pub(super) async fn network(&self) -> Result<&Network, Failure> {
        self.network.get_or_try_init(async || Box::pin(Network::new(self.url()?, &self.host)).await).await
    }

    pub(super) fn key_name(&self) -> Option<String> {
        self.settings.api_key_env.clone().or_else(|| Some(format!("{}_API_KEY", self.preset.variables?)))
    }

    pub(super) async fn key(&self) -> Result<Option<Arc<Key>>, Failure> {
        if let Some(found) = self.key.lock().clone() {
            return Ok(found);
        }
        let Some(name) = self.key_name() else { return Ok(None) };
        let key = credentials::find(&self.host, &name).await?;
        if key.is_none() && (self.preset.needs_key || self.settings.api_key_env.is_some()) {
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
        let (name, scheme) = if self.wire() == Wire::Messages {
            headers.insert("anthropic-version", HeaderValue::from_static("2023-06-01"));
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
