//! `initialize`: the defaults of the sessions to come, and the work that goes on at once.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use futures::StreamExt;
use serde_json::json;
use troupe_client::{Model, OpenOptions};
use troupe_messages::agent::Resume;
use troupe_messages::ids::SessionId;
use troupe_messages::llm::CallConfig;

use super::{Answer, Api, sessions, settings};
use crate::sdk::Unfinished;
use crate::sdk::error::Result;
use crate::sdk::server::{Defaults, Message};
use crate::sdk::wire::Params;

const CONTINUED_AT_ONCE: usize = 32;

pub(super) async fn initialize(api: &Api, mut params: Params) -> Result<Answer> {
    let client = &api.client;
    let mut model = CallConfig::new(params.required::<String>("provider")?, params.required::<String>("model")?);
    model.reasoning_effort = params.optional("reasoningEffort")?;
    model.max_tokens = params.optional("maxTokens")?.map(NonZeroU64::get);
    client.check_model(&Model::Config(model.clone()), &model).await?;
    let cwd = client.directory(&client.default_workspace()?, &params.required::<PathBuf>("cwd")?).await?;
    let preset = settings::take_preset(api, &mut params).await?;
    let budget = params.optional("budget")?;
    if let Some(budget) = &budget {
        client.check_budget(budget, &model)?;
    }
    let is_first = api.defaults().is_err();
    let unfinished = params.optional("continueUnfinished")?.or(api.continue_unfinished.filter(|_| is_first));
    let capabilities = params.optional("capabilities")?.unwrap_or_default();
    api.server.tell(Message::Initialized(Defaults { cwd: cwd.clone(), model, preset, budget, capabilities }));

    // Clients check for dsh's name, so ours stands beside it.
    let mut result = json!({
        "serverInfo": {"name": "deepseek-harness-sdk-runtime", "version": "0.0.1"},
        "implementation": {"name": "troupe", "version": env!("CARGO_PKG_VERSION")},
    });
    if let Some(which) = unfinished {
        result["continued"] = json!(continue_all(api, (which == Unfinished::Workspace).then_some(&*cwd)).await?);
    }
    Answer::of(result)
}

/// Continues each unfinished tree that no other process holds. One that fails does not stop the rest.
async fn continue_all(api: &Api, workspace: Option<&Path>) -> Result<Vec<SessionId>> {
    let attempts = futures::stream::iter(api.client.unfinished_roots(workspace).await?).map(|id| async move {
        let opened = sessions::open(api, OpenOptions::resume(id.clone(), Resume::Continue)).await;
        opened.inspect_err(|error| tracing::warn!("session {id} was not continued: {}", error.message)).ok()?;
        Some(id)
    });
    Ok(attempts.buffered(CONTINUED_AT_ONCE).filter_map(std::future::ready).collect().await)
}
