//! What the fetcher and the search engines share of HTTP.

use std::net::IpAddr;
use std::sync::Arc;

use reqwest::{Client, ClientBuilder, NoProxy, Proxy, Response, Url};
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::sync::OnceCell;
use troupe_kernel::{Ctx, Fault, describe};
use troupe_messages::host::Host;
use troupe_messages::tools::ToolError;

pub(super) const USER_AGENT: &str = concat!("troupe/", env!("CARGO_PKG_VERSION"));

pub(super) struct Http {
    pub(super) host: Arc<Host>,
    /// With the system's certificates, which take milliseconds to read.
    tls: OnceCell<ClientConfig>,
}

impl Http {
    pub(super) fn new(ctx: &Ctx) -> Result<Self, Fault> {
        Ok(Self { host: ctx.service()?, tls: OnceCell::new() })
    }

    /// A client for `url`. It follows no redirect, since each needs a check and none may carry a key.
    pub(super) async fn client(&self, url: &Url) -> Result<ClientBuilder, ToolError> {
        let proxy = self.proxy(url)?;
        let tls = if url.scheme() == "https" || proxy.is_some() {
            let load = || Ok::<_, rustls::Error>(tls()?.with_platform_verifier()?.with_no_client_auth());
            let loaded = async || Ok::<_, Fault>(tokio::task::spawn_blocking(load).await??);
            self.tls.get_or_try_init(loaded).await?.clone()
        } else {
            tls()?.with_root_certificates(RootCertStore::empty()).with_no_client_auth()
        };
        let builder = Client::builder().tls_backend_preconfigured(tls).redirect(reqwest::redirect::Policy::none());
        Ok(proxy.into_iter().fold(builder.user_agent(USER_AGENT).no_proxy(), ClientBuilder::proxy))
    }

    fn proxy(&self, url: &Url) -> Result<Option<Proxy>, ToolError> {
        let variable = |name: &str| self.host.var(name).or_else(|| self.host.var(&name.to_uppercase()));
        let is_local = server(url) == "localhost" || server(url).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let address = variable(&format!("{}_proxy", url.scheme())).or_else(|| variable("all_proxy"));
        let proxy = address.filter(|_| !is_local).map(Proxy::all).transpose();
        let proxy = proxy.map_err(|_| failed("the proxy variable does not hold a URL"))?;
        Ok(proxy.map(|proxy| proxy.no_proxy(variable("no_proxy").and_then(NoProxy::from_string))))
    }
}

#[allow(deprecated, reason = "ring builds with only a C compiler")]
fn tls() -> Result<rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier>, rustls::Error> {
    ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
        .with_safe_default_protocol_versions()
}

/// The URL's name or address, without brackets.
pub(super) fn server(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

pub(super) fn failed(why: impl Into<String>) -> ToolError {
    ToolError::new("WEB_PROVIDER_ERROR", why)
}

/// A configured URL may hold a password, so it is not repeated.
pub(super) fn unreachable(error: reqwest::Error) -> ToolError {
    failed(describe(&error.without_url()))
}

/// At most `limit` bytes of the body, and whether there were more.
pub(super) async fn body(mut response: Response, limit: usize) -> Result<(Vec<u8>, bool), ToolError> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
        body.extend_from_slice(&chunk);
        if body.len() > limit {
            body.truncate(limit);
            return Ok((body, true));
        }
    }
    Ok((body, false))
}
