//! The search providers.

use std::num::NonZeroU32;
use std::sync::Arc;

use async_trait::async_trait;
use reqwest::header::{CONTENT_TYPE, HeaderValue};
use reqwest::{Client, RequestBuilder, Url};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::credentials::Credentials;
use troupe_messages::host::Host;
use troupe_messages::subprocess::SecretVariable;
use troupe_messages::tools::ToolError;
use troupe_messages::web::{Hit, Provider, Search};

use super::http::{self, Http, failed, unreachable};
use crate::clip;

const LARGEST_ANSWER: usize = 8 << 20;

/// What sets one search API apart.
trait Api: Plugin {
    const PROVIDER: &'static str;

    /// Where requests go.
    fn url(&self, host: &Host) -> Option<String>;

    /// The key from the config, and the variable to use without one.
    fn key(&self) -> Option<(Option<&str>, &str)>;

    fn request(&self, client: Client, url: Url, query: &str, wanted: usize) -> RequestBuilder;

    /// Nothing, if the answer is not that of a search.
    fn hits(answer: &Value) -> Option<Vec<Hit>>;

    /// What to do about a status.
    fn advice(status: u16) -> &'static str {
        if matches!(status, 401 | 403) { " (check the key)" } else { "" }
    }
}

struct Engine<A> {
    api: A,
    http: Http,
    ctx: Ctx,
}

fn serve<A: Api>(api: A, ctx: &Ctx) -> Result<(), Fault> {
    if let Some((_, variable)) = api.key() {
        ctx.register(SecretVariable::new(A::NAME, variable))?;
    }
    let engine = Arc::new(Engine { api, http: Http::new(ctx)?, ctx: ctx.clone() });
    Ok(ctx.register(Provider::<dyn Search>::new(A::PROVIDER, engine))?)
}

impl<A: Api> Engine<A> {
    async fn key(&self) -> Result<Option<String>, ToolError> {
        let Some((literal, variable)) = self.api.key() else { return Ok(None) };
        if let Some(key) = literal.map(str::trim).filter(|key| !key.is_empty()) {
            return Ok(Some(key.to_owned()));
        }
        let found = self.ctx.await_service::<dyn Credentials>().await?.key(A::NAME, variable).await;
        found.map(Some).map_err(|failure| ToolError::new("WEB_PROVIDER_CREDENTIAL_MISSING", failure.message))
    }
}

#[async_trait]
impl<A: Api> Search for Engine<A> {
    async fn search(&self, query: &str, wanted: usize) -> Result<Vec<Hit>, ToolError> {
        let url = self.api.url(&self.http.host).and_then(|url| Url::parse(&url).ok());
        let url = url.ok_or_else(|| failed(format!("set baseURL of the row {} to the server's URL", A::NAME)))?;
        let key = self.key().await?;
        let client = self.http.client(&url).await?.build().map_err(unreachable)?;
        let mut request = self.api.request(client, url, query, wanted);
        if let Some(key) = &key {
            let mut value = HeaderValue::try_from(key)?;
            value.set_sensitive(true);
            request = request.header("x-api-key", value);
        }
        let response = request.send().await.map_err(unreachable)?;
        let status = response.status();
        let (body, _) = http::body(response, LARGEST_ANSWER).await?;
        let answer = serde_json::from_slice(&body).ok().filter(|_| status.is_success());
        answer.as_ref().and_then(A::hits).ok_or_else(|| {
            let said = String::from_utf8_lossy(&body);
            // Some servers quote the key that they refuse.
            let mut said = key.map_or_else(|| said.to_string(), |key| said.replace(&key, "[key]"));
            clip(&mut said, 400);
            failed(format!(
                "{} gave no search results. HTTP {status}{}: {said}",
                A::PROVIDER,
                A::advice(status.as_u16())
            ))
        })
    }
}

fn post(client: &Client, url: Url, body: &Value) -> RequestBuilder {
    client.post(url).header(CONTENT_TYPE, "application/json").body(body.to_string())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn hit(result: &Value, snippet: &Value, date: &str) -> Option<Hit> {
    let line = |value: &Value| {
        let mut line = value.as_str()?.split_whitespace().collect::<Vec<_>>().join(" ");
        clip(&mut line, 2000);
        Some(line).filter(|line| !line.is_empty())
    };
    Some(Hit::new(line(&result["url"])?, line(&result["title"]), line(snippet), line(&result[date])))
}

/// The search provider `deepseek-official`. Each search is a model request with DeepSeek's own search tool.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct DeepSeek {
    /// Wins over `apiKeyEnv`.
    api_key: Option<String>,
    /// Default: `DEEPSEEK_API_KEY`.
    api_key_env: Option<String>,
    /// Default: `DEEPSEEK_SEARCH_BASE_URL`, then `DEEPSEEK_BASE_URL`, then DeepSeek's own.
    #[serde(rename = "baseURL")]
    base_url: Option<String>,
    /// Default: `deepseek-v4-flash`.
    model: Option<String>,
    /// Default: `2023-06-01`.
    api_version: Option<String>,
    /// Default: 4096.
    max_tokens: Option<NonZeroU32>,
    /// How often the model may search for one query. Default: 5.
    max_uses: Option<NonZeroU32>,
}

impl Plugin for DeepSeek {
    const NAME: &'static str = "web-search-deepseek";
    const INJECT: &'static [&'static str] = &[Host::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        serve(self, &ctx)
    }
}

impl Api for DeepSeek {
    const PROVIDER: &'static str = "deepseek-official";

    fn url(&self, host: &Host) -> Option<String> {
        // A key that is meant for a gateway must not go to DeepSeek.
        let set = self.base_url.as_deref().or(host.var("DEEPSEEK_SEARCH_BASE_URL")).or(host.var("DEEPSEEK_BASE_URL"));
        let base = set.unwrap_or("https://api.deepseek.com/anthropic").trim_end_matches('/');
        Some(format!("{}/v1/messages", base.trim_end_matches("/v1")))
    }

    fn key(&self) -> Option<(Option<&str>, &str)> {
        Some((self.api_key.as_deref(), self.api_key_env.as_deref().unwrap_or("DEEPSEEK_API_KEY")))
    }

    fn request(&self, client: Client, url: Url, query: &str, _: usize) -> RequestBuilder {
        let uses = self.max_uses.map_or(5, NonZeroU32::get);
        let body = json!({
            "model": self.model.as_deref().unwrap_or("deepseek-v4-flash"),
            "max_tokens": self.max_tokens.map_or(4096, NonZeroU32::get),
            "messages": [{"role": "user", "content": format!("Search the web for this, and cite what you find: {query}")}],
            "tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": uses}],
        });
        post(&client, url, &body).header("anthropic-version", self.api_version.as_deref().unwrap_or("2023-06-01"))
    }

    /// Only the tool's own results count. The model's prose could name pages that do not exist.
    fn hits(answer: &Value) -> Option<Vec<Hit>> {
        let blocks = || items(&answer["content"]);
        let searches = blocks().filter(|block| block["type"] == "web_search_tool_result");
        let searches: Vec<_> = searches.filter_map(|block| block["content"].as_array()).collect();
        searches.first()?;
        let cited = |result: &Value| {
            let citation = blocks().flat_map(|block| items(&block["citations"])).find(|it| it["url"] == result["url"]);
            hit(result, citation.map_or(&Value::Null, |citation| &citation["cited_text"]), "page_age")
        };
        Some(searches.into_iter().flatten().filter_map(cited).collect())
    }
}

/// The search provider `exa`.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct Exa {
    /// Wins over `apiKeyEnv`.
    api_key: Option<String>,
    /// Default: `EXA_API_KEY`.
    api_key_env: Option<String>,
    /// Default: Exa's own.
    #[serde(rename = "baseURL")]
    base_url: Option<String>,
    /// Exa's `type`. Default: `auto`.
    search_type: Option<String>,
    /// The most results to ask for. Default: as many as the tool shows.
    num_results: Option<std::num::NonZeroUsize>,
    /// Default: 1.
    highlights_per_result: Option<NonZeroU32>,
}

impl Plugin for Exa {
    const NAME: &'static str = "web-search-exa";
    const INJECT: &'static [&'static str] = &[Host::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        serve(self, &ctx)
    }
}

impl Api for Exa {
    const PROVIDER: &'static str = "exa";

    fn url(&self, _: &Host) -> Option<String> {
        Some(format!("{}/search", self.base_url.as_deref().unwrap_or("https://api.exa.ai").trim_end_matches('/')))
    }

    fn key(&self) -> Option<(Option<&str>, &str)> {
        Some((self.api_key.as_deref(), self.api_key_env.as_deref().unwrap_or("EXA_API_KEY")))
    }

    fn request(&self, client: Client, url: Url, query: &str, wanted: usize) -> RequestBuilder {
        let body = json!({
            "query": query,
            "type": self.search_type.as_deref().unwrap_or("auto"),
            "numResults": self.num_results.map_or(wanted, |most| wanted.min(most.get())),
            "contents": {"highlights": {"highlightsPerUrl": self.highlights_per_result.map_or(1, NonZeroU32::get)}},
        });
        post(&client, url, &body)
    }

    fn hits(answer: &Value) -> Option<Vec<Hit>> {
        let highlighted = |result: &Value| {
            let highlights: Vec<_> = items(&result["highlights"]).filter_map(Value::as_str).collect();
            hit(result, &highlights.join(" … ").into(), "publishedDate")
        };
        Some(answer["results"].as_array()?.iter().filter_map(highlighted).collect())
    }
}

/// The search provider `searxng`.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Searxng {
    /// Your instance. Default: `SEARXNG_URL`.
    #[serde(rename = "baseURL")]
    base_url: Option<String>,
}

impl Plugin for Searxng {
    const NAME: &'static str = "web-search-searxng";
    const INJECT: &'static [&'static str] = &[Host::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        serve(self, &ctx)
    }
}

impl Api for Searxng {
    const PROVIDER: &'static str = "searxng";

    fn url(&self, host: &Host) -> Option<String> {
        Some(format!("{}/search", self.base_url.as_deref().or(host.var("SEARXNG_URL"))?.trim_end_matches('/')))
    }

    fn key(&self) -> Option<(Option<&str>, &str)> {
        None
    }

    fn request(&self, client: Client, mut url: Url, query: &str, _: usize) -> RequestBuilder {
        url.query_pairs_mut().append_pair("q", query).append_pair("format", "json");
        client.get(url)
    }

    fn hits(answer: &Value) -> Option<Vec<Hit>> {
        let results = answer["results"].as_array()?.iter();
        Some(results.filter_map(|result| hit(result, &result["content"], "publishedDate")).collect())
    }

    fn advice(status: u16) -> &'static str {
        if status == 403 { " (add `json` to search.formats in its settings.yml)" } else { "" }
    }
}
