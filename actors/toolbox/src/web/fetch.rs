//! Fetches pages over HTTP, from public addresses only.

use std::net::SocketAddr;
use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use encoding_rs::{Encoding, UTF_8};
use mime::Mime;
use reqwest::header::{ACCEPT, CONTENT_ENCODING, CONTENT_TYPE, HeaderName, LOCATION};
use reqwest::{Response, Url};
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_http::{USER_AGENT, server};
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::host::Host;
use troupe_messages::tools::ToolError;
use troupe_messages::web::{Fetch, Page, Provider};

use super::http::{self, Http, failed, unreachable};
use super::{address, markdown};
use crate::clip;

/// The fetch provider `http`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct WebFetchHttp {
    /// Servers that may be fetched although they are not public, as `host` or `host:port`.
    allowed_hosts: Vec<String>,
    /// The longest URL.
    max_url_length: usize,
    /// The most that is read of a response.
    max_response_bytes: NonZeroUsize,
    /// The most that is kept of a page, once it is Markdown.
    max_body_chars: NonZeroUsize,
    /// How long a fetch may take, redirects included.
    timeout_ms: NonZeroU64,
    /// How many redirects are followed.
    max_redirects: u8,
    /// The `User-Agent` header.
    user_agent: String,
}

impl Default for WebFetchHttp {
    fn default() -> Self {
        Self {
            allowed_hosts: Vec::new(),
            max_url_length: 8192,
            max_response_bytes: nonzero!(5_000_000),
            max_body_chars: nonzero!(100_000),
            timeout_ms: nonzero!(30_000),
            max_redirects: 5,
            user_agent: USER_AGENT.to_owned(),
        }
    }
}

impl Plugin for WebFetchHttp {
    const NAME: &'static str = "web-fetch-http";
    const INJECT: &'static [&'static str] = &[Host::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        if let Some(entry) = self.allowed_hosts.iter().find(|entry| entry.contains(['/', '*'])) {
            return Err(format!("allowedHosts: write `{entry}` as a host, or as host:port").into());
        }
        let fetcher = Arc::new(Fetcher { http: Http::new(&ctx)?, config: self });
        Ok(ctx.register(Provider::<dyn Fetch>::new("http", fetcher))?)
    }
}

struct Fetcher {
    config: WebFetchHttp,
    http: Http,
}

#[async_trait]
impl Fetch for Fetcher {
    async fn fetch(&self, url: &str) -> Result<Page, ToolError> {
        let limit = Duration::from_millis(self.config.timeout_ms.get());
        let late = |_| ToolError::new("WEB_FETCH_TIMEOUT", format!("the page did not arrive within {limit:?}"));
        tokio::time::timeout(limit, self.follow(url)).await.map_err(late)?
    }
}

fn invalid(why: impl std::fmt::Display) -> ToolError {
    ToolError::new("WEB_INVALID_URL", format!("cannot fetch this URL: {why}"))
}

fn header(response: &Response, name: HeaderName) -> Option<String> {
    Some(String::from_utf8_lossy(response.headers().get(name)?.as_bytes()).into_owned())
}

impl Fetcher {
    async fn follow(&self, url: &str) -> Result<Page, ToolError> {
        let mut url =
            Url::parse(url).map_err(|error| invalid(format!("{error}; give one that starts with https://")))?;
        for _ in 0..=self.config.max_redirects {
            let addresses = self.admit(&url).await?;
            // The client gets the very addresses that were checked, so a second answer from DNS cannot differ.
            let client = self.http.client(&url).await?.resolve_to_addrs(server(&url), &addresses);
            let client = client.user_agent(&self.config.user_agent).build().map_err(unreachable)?;
            let request = client.get(url.clone()).header(ACCEPT, "text/markdown, text/html, text/*, */*;q=0.5");
            let response = request.send().await.map_err(unreachable)?;
            match header(&response, LOCATION).filter(|_| response.status().is_redirection()) {
                Some(location) => url = url.join(&location).map_err(invalid)?,
                None => return self.read(url, response).await,
            }
        }
        Err(ToolError::new("WEB_REDIRECT_BLOCKED", format!("more than {} redirects", self.config.max_redirects)))
    }

    /// The addresses of a URL that may be fetched.
    async fn admit(&self, url: &Url) -> Result<Vec<SocketAddr>, ToolError> {
        if url.as_str().len() > self.config.max_url_length {
            return Err(invalid(format!("it is longer than {} bytes", self.config.max_url_length)));
        }
        let ("http" | "https", Some(host), Some(port)) = (url.scheme(), url.host_str(), url.port_or_known_default())
        else {
            return Err(invalid("only http and https are supported"));
        };
        if !url.username().is_empty() || url.password().is_some() {
            return Err(invalid("it holds a user name or a password"));
        }
        let found = tokio::net::lookup_host((server(url), port)).await;
        let addresses: Vec<_> = found.map_err(|error| failed(format!("cannot find {host}: {error}")))?.collect();
        let with_port = format!("{host}:{port}");
        let names_it = |entry: &String| entry.eq_ignore_ascii_case(host) || entry.eq_ignore_ascii_case(&with_port);
        if addresses.iter().all(|found| address::is_public(found.ip()))
            || self.config.allowed_hosts.iter().any(names_it)
        {
            return Ok(addresses);
        }
        let message = format!(
            "{with_port} is not on the public internet. The user can list it in allowedHosts of the row web-fetch-http"
        );
        Err(ToolError::new("WEB_BLOCKED_URL", message))
    }

    async fn read(&self, url: Url, response: Response) -> Result<Page, ToolError> {
        let unsupported = |what: &str| {
            ToolError::new(
                "WEB_UNSUPPORTED_CONTENT_TYPE",
                format!("{url} is {what}, not text; use the shell to get it"),
            )
        };
        let declared = header(&response, CONTENT_TYPE).unwrap_or_else(|| "text/plain".into());
        // A malformed parameter does not make a page unreadable.
        let media_type = declared.parse().or_else(|_| declared.split(';').next().unwrap_or_default().trim().parse());
        let media_type: Mime = media_type.map_err(|_| unsupported(&declared))?;
        let kind = media_type.essence_str();
        if !kind.starts_with("text/") && !["json", "xml", "javascript", "yaml"].iter().any(|end| kind.ends_with(end)) {
            return Err(unsupported(kind));
        }
        if let Some(compression) = header(&response, CONTENT_ENCODING).filter(|name| name != "identity") {
            return Err(unsupported(&compression));
        }
        let charset = media_type.get_param(mime::CHARSET);
        let encoding = charset.and_then(|name| Encoding::for_label(name.as_str().as_bytes())).unwrap_or(UTF_8);
        let status = response.status().as_u16();
        let is_html = kind.contains("html");
        let (body, more) = http::body(response, self.config.max_response_bytes.get()).await?;
        let convert = move || {
            let text = encoding.decode(&body).0;
            if is_html { markdown::convert(&text) } else { Ok((text.into_owned(), false)) }
        };
        let (mut text, skipped) = tokio::task::spawn_blocking(convert).await??;
        let clipped = clip(&mut text, self.config.max_body_chars.get());
        Ok(Page::new(url.into(), status, text, more || skipped || clipped))
    }
}
