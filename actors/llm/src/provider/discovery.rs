//! Asks a server about a model, once, where no table can know: a local server's window and whether it passes tools
//! on, and the limits of a model that is newer than this release.

use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{ACCEPT, HeaderValue};
use reqwest::{StatusCode, Url};
use serde_json::{Value, json};
use troupe_messages::llm::{Price, Tier};

use super::endpoint::Endpoint;
use super::network::read_start;
use super::table::{self, Efforts, Facts};
use crate::wire::{Vendor, Wire};

const DEADLINE: Duration = Duration::from_secs(3);
/// For an answer that comes only once the model is loaded, which the request would wait for anyway.
const LOADING_DEADLINE: Duration = Duration::from_secs(120);
const LARGEST_ANSWER: usize = 4 << 20;
/// Room for an agent's work, with a cache that still fits beside a model on a laptop.
pub(super) const OLLAMA_WINDOW: u64 = 32_768;

/// What a server said of a model.
#[derive(Clone, Copy, Default)]
pub(super) struct ServerInfo {
    pub(super) facts: Facts,
    /// The server gives no larger window than this, whatever is configured.
    pub(super) largest_window: Option<u64>,
    pub(super) server: Server,
    pub(super) lacks_tools: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Server {
    #[default]
    Other,
    Llama,
    Ollama,
}

/// Asks an endpoint's server about one model.
pub(super) struct Probe {
    pub(super) endpoint: Arc<Endpoint>,
    pub(super) model: String,
}

/// An answer to a request. The body is a string unless it is JSON.
#[derive(Default)]
struct Page {
    status: StatusCode,
    body: Value,
}

impl Probe {
    /// None, here and below, if the server is down or still starting.
    pub(super) async fn ask(self) -> Option<ServerInfo> {
        let Self { endpoint, model } = &self;
        if endpoint.configured_wire() == Wire::Ollama {
            return self.ask_ollama().await;
        }
        let service = endpoint.service();
        let facts = match service.vendor {
            Vendor::Anthropic if model.starts_with("claude") && table::facts(service.name, model).is_none() => {
                from_anthropic(&self.get(&format!("/v1/models/{model}")).await?.body)
            }
            Vendor::OpenRouter => from_openrouter(&self.get(&format!("/v1/model/{model}")).await?.body["data"]),
            Vendor::LmStudio => {
                let page = self.get(&format!("/api/v0/models/{model}")).await?;
                // It loads a model at its first request, and only then knows the window.
                if page.body["state"] == "not-loaded" {
                    return None;
                }
                Facts { window: count(&page.body["loaded_context_length"]), ..Facts::default() }
            }
            _ => Facts::default(),
        };
        if endpoint.is_hosted() || facts.window.is_some() {
            return Some(ServerInfo { facts, ..ServerInfo::default() });
        }
        self.ask_unknown_server().await
    }

    /// llama-server and Ollama both speak every wire, so either may be behind any route.
    async fn ask_unknown_server(&self) -> Option<ServerInfo> {
        let mut props = self.get("/props").await?;
        if props.body["role"] == "router" {
            let mut url = self.url("/props")?;
            url.query_pairs_mut().append_pair("model", &self.model);
            props = self.send(url, None, LOADING_DEADLINE).await?;
        }
        // These are the words of Go's web server, so few others get the second request.
        if props.body == "404 page not found" && self.get("/").await?.body == "Ollama is running" {
            return self.ask_ollama().await;
        }
        Some(from_llama(&props.body).unwrap_or_default())
    }

    async fn ask_ollama(&self) -> Option<ServerInfo> {
        let page = self.send(self.url("/api/show")?, Some(json!({"model": self.model})), DEADLINE).await?;
        // The model may be pulled later.
        if page.status == StatusCode::NOT_FOUND && page.body["error"].as_str().is_some_and(|it| it.contains("model")) {
            return None;
        }
        let mut found = from_ollama(&page.body);
        let is_chosen = found.facts.window.or(self.endpoint.given_window(&self.model, true)).is_some();
        if !is_chosen && !found.lacks_tools && found.largest_window > Some(OLLAMA_WINDOW) {
            found.facts.window = self.ollamas_own_window().await.filter(|window| *window > OLLAMA_WINDOW);
        }
        Some(found)
    }

    /// The window that Ollama gives unasked, which it tells only of a loaded model.
    async fn ollamas_own_window(&self) -> Option<u64> {
        if let Some(window) = self.loaded_window().await {
            return Some(window);
        }
        // Without a prompt, this only loads the model.
        self.send(self.url("/api/generate")?, Some(json!({"model": self.model})), LOADING_DEADLINE).await?;
        self.loaded_window().await
    }

    async fn loaded_window(&self) -> Option<u64> {
        let page = self.get("/api/ps").await?;
        let names = [self.model.to_owned(), format!("{}:latest", self.model)];
        let loaded = page.body["models"].as_array()?.iter().find(|it| names.iter().any(|name| it["name"] == *name))?;
        count(&loaded["context_length"])
    }

    fn url(&self, path: &str) -> Option<Url> {
        self.endpoint.url_beside_api(path).ok()
    }

    async fn get(&self, path: &str) -> Option<Page> {
        self.send(self.url(path)?, None, DEADLINE).await
    }

    /// A server that takes the connection and gives no answer has nothing to say.
    async fn send(&self, url: Url, body: Option<Value>, deadline: Duration) -> Option<Page> {
        let key = self.endpoint.find_key().await.ok()?;
        let network = self.endpoint.network().await.ok()?;
        let lease = network.lease(false).await.ok()?;
        let mut headers = self.endpoint.headers(key.as_ref());
        headers.insert(ACCEPT, HeaderValue::from_static("application/json"));
        let request = match body {
            Some(body) => lease.client.post(url).body(body.to_string()),
            None => lease.client.get(url),
        };
        let mut response = match request.headers(headers).timeout(deadline).send().await {
            Ok(response) => response,
            Err(error) if error.is_connect() && !error.is_timeout() => return None,
            Err(_) => return Some(Page::default()),
        };
        // llama-server answers 503 while it loads the model, and a proxy 502 while the server behind it starts.
        if matches!(response.status().as_u16(), 429 | 502..=504) {
            return None;
        }
        let bytes = read_start(&mut response, LARGEST_ANSWER, deadline).await;
        let body = serde_json::from_slice(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).trim().into());
        Some(Page { status: response.status(), body })
    }
}

fn count(value: &Value) -> Option<u64> {
    value.as_u64().filter(|count| *count > 0)
}

fn from_llama(props: &Value) -> Option<ServerInfo> {
    let window = count(&props["default_generation_settings"]["n_ctx"]).or(count(&props["n_ctx"]));
    let takes_tools = props["chat_template_caps"]["supports_tools"].as_bool();
    // A model may have a second template, which requests with tools use.
    let lacks_tools = takes_tools == Some(false) && props["chat_template_tool_use"].is_null();
    let facts = Facts { window, ..Facts::default() };
    let found = ServerInfo { facts, largest_window: window, server: Server::Llama, lacks_tools };
    (window.is_some() || takes_tools.is_some()).then_some(found)
}

fn from_ollama(shown: &Value) -> ServerInfo {
    let info = &shown["model_info"];
    let architecture = info["general.architecture"].as_str().unwrap_or_default();
    let trained = count(&info[format!("{architecture}.context_length")]);
    let mut parameters = shown["parameters"].as_str().unwrap_or_default().lines();
    let chosen = parameters.find_map(|line| line.strip_prefix("num_ctx ")?.trim().parse().ok());
    let in_cloud = shown["remote_host"].is_string();
    let lacks = |name: &str| shown["capabilities"].as_array().is_some_and(|all| !all.iter().any(|it| it == name));
    let facts = Facts {
        window: if in_cloud { trained } else { chosen.filter(|window| *window > 0) },
        efforts: lacks("thinking").then(Efforts::default),
        ..Facts::default()
    };
    ServerInfo { facts, largest_window: trained, server: Server::Ollama, lacks_tools: lacks("tools") }
}

fn from_anthropic(model: &Value) -> Facts {
    let capabilities = &model["capabilities"];
    let takes = |effort| match effort {
        "off" => capabilities["thinking"]["types"]["disabled"]["supported"] == true,
        _ => capabilities["effort"][effort]["supported"] == true,
    };
    let efforts = (capabilities["effort"]["supported"] == true).then(|| Efforts::such_that(takes));
    Facts { window: count(&model["max_input_tokens"]), output: count(&model["max_tokens"]), efforts, price: None }
}

fn from_openrouter(model: &Value) -> Facts {
    let pricing = &model["pricing"];
    // Rates are dollars a token, as text. A model that only picks among others has negative ones.
    let price_in = |rates: &Value| {
        let rate = |key| {
            let text = rates[key].as_str().or(pricing[key].as_str())?;
            text.parse::<f64>().ok().filter(|rate| rate.is_finite() && *rate >= 0.0).map(|rate| rate * 1e6)
        };
        let mut price = Price::new(rate("prompt")?, rate("completion")?);
        price.cache_read = rate("input_cache_read");
        price.cache_write = rate("input_cache_write");
        Some(price)
    };
    let tier = |rates: &Value| Some(Tier::of(rates["min_prompt_tokens"].as_f64()? as u64, price_in(rates)?));
    let mut price = price_in(pricing);
    if let Some(price) = &mut price {
        price.long_prompt = pricing["overrides"].as_array().into_iter().flatten().find_map(tier);
    }
    Facts { window: count(&model["context_length"]), price, ..Facts::default() }
}
