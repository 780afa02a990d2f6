//! The `web` seam: the network policy, and the choice among providers.

mod address;
mod fetch;
mod http;
mod markdown;
mod search;
mod tools;

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::policy::{Escalation, SandboxPolicy};
use troupe_messages::tools::{Call, ToolError};
use troupe_messages::web::{Fetch, Hit, Page, Provider, Search, Web};

pub(crate) use self::fetch::WebFetchHttp;
pub(crate) use self::search::{DeepSeek, Exa, Searxng};
pub(crate) use self::tools::ToolWeb;

/// Chooses how pages are fetched and searched for.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct WebPlugin {
    /// `deepseek-official`, `exa` or `searxng`. Default: the only one that is loaded.
    search_provider: Option<String>,
    /// `http`. Default: the only one that is loaded.
    fetch_provider: Option<String>,
}

impl Plugin for WebPlugin {
    const NAME: &'static str = "web";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide::<dyn Web>(Arc::new(self))?)
    }
}

/// The provider for a call that may use the network.
async fn provider<T: ?Sized + Send + Sync + 'static>(call: &Call, chosen: Option<&str>) -> Result<Arc<T>, ToolError> {
    let policy = call.ctx.await_service::<dyn SandboxPolicy>().await?;
    let limits = policy.confine(call, &Escalation::default()).await?;
    if !limits.network {
        return Err(ToolError::new("WEB_NETWORK_DENIED", format!("[sandbox: no network under {} mode]", limits.mode)));
    }
    let providers = call.ctx.await_entries::<Provider<T>>().await;
    let found = match chosen {
        Some(name) => providers.named(name),
        None => providers.first().filter(|_| providers.len() == 1),
    };
    found.map(|provider| provider.backend.clone()).ok_or_else(|| {
        let loaded: Vec<_> = providers.iter().map(|provider| &provider.name).collect();
        let message = format!("the row `web` must name one of the providers whose rows are enabled: {loaded:?}");
        ToolError::new("WEB_PROVIDER_UNAVAILABLE", message)
    })
}

#[async_trait]
impl Web for WebPlugin {
    async fn fetch(&self, call: &Call, url: &str) -> Result<Page, ToolError> {
        provider::<dyn Fetch>(call, self.fetch_provider.as_deref()).await?.fetch(url).await
    }

    async fn search(&self, call: &Call, query: &str, wanted: usize) -> Result<Vec<Hit>, ToolError> {
        let engine = provider::<dyn Search>(call, self.search_provider.as_deref()).await?;
        let mut hits = engine.search(query, wanted).await?;
        hits.truncate(wanted);
        Ok(hits)
    }
}
