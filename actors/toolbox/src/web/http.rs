//! What the fetcher and the search engines share of HTTP.

use std::sync::Arc;

use reqwest::{ClientBuilder, Response, Url};
use troupe_http::{Certificates, Connector};
use troupe_kernel::{Ctx, Fault, describe};
use troupe_messages::host::Host;
use troupe_messages::tools::ToolError;

pub(super) struct Http {
    pub(super) host: Arc<Host>,
    certificates: Certificates,
}

impl Http {
    pub(super) fn new(ctx: &Ctx) -> Result<Self, Fault> {
        Ok(Self { host: ctx.service()?, certificates: Certificates::default() })
    }

    /// A client for `url`. It follows no redirect, since each needs a check and none may carry a key.
    pub(super) async fn client(&self, url: &Url) -> Result<ClientBuilder, ToolError> {
        let connector = Connector::new(url, &self.host.env, &self.certificates).await;
        Ok(connector.map_err(|error| failed(error.to_string()))?.client())
    }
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
