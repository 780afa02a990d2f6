//! What a person chooses before a session: a key, a model, a preset and a workspace.

use std::path::{Path, PathBuf};

use actix_web::web;
use serde::Deserialize;
use serde_json::json;
use troupe_kernel::describe;
use troupe_messages::accounts::Accounts;
use troupe_messages::host::Loader;
use troupe_messages::llm::{CallConfig, DefaultModel, Llm};
use troupe_messages::remote;
use troupe_messages::subagent::{Budget, Budgets};

use super::{Answer, Shared, answer, done};
use crate::error::{Problem, Result};
use crate::hub::Hub;

const MAX_DIRECTORIES: usize = 500;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Key {
    key: String,
}

#[derive(Deserialize)]
pub(super) struct Place {
    #[serde(default)]
    path: PathBuf,
}

pub(super) async fn choices(hub: Shared) -> Answer {
    let (host, loader) = (remote::host(&hub.ctx)?, hub.ctx.service::<dyn Loader>()?);
    answer(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "cwd": host.cwd.to_string_lossy(),
        "model": hub.ctx.await_service::<DefaultModel>().await?.config,
        "providers": hub.ctx.await_service::<dyn Accounts>().await?.list().await,
        "presets": web::block(move || loader.presets()).await?,
    }))
}

pub(super) async fn store_key(hub: Shared, provider: web::Path<String>, body: web::Json<Key>) -> Answer {
    let accounts = hub.ctx.await_service::<dyn Accounts>().await?;
    accounts.store_key(&provider, &body.key).await.map_err(|failure| Problem::invalid(failure.message))?;
    done()
}

pub(super) async fn directories(hub: Shared, place: web::Query<Place>) -> Answer {
    let path = directory(&hub, &place.path).await?;
    let members = remote::disk(&hub.ctx).await.list(&path).await;
    let members = members.map_err(|error| Problem::invalid(format!("{}: {error}", path.display())))?;
    let list = move || {
        let folders = members.into_iter().filter(|member| member.is_directory);
        let names = folders.filter_map(|member| member.name.into_string().ok());
        let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
        names.sort_by_key(|name| name.to_lowercase());
        let more = names.len() > MAX_DIRECTORIES;
        names.truncate(MAX_DIRECTORIES);
        json!({"path": path.to_string_lossy(), "directories": names, "more": more})
    };
    answer(web::block(list).await?)
}

/// The directory that a person means by `path`, with links resolved.
pub(super) async fn directory(hub: &Hub, path: &Path) -> Result<PathBuf> {
    let path = remote::host(&hub.ctx)?.path(path).map_err(Problem::invalid)?;
    // The trailing dot makes anything but a directory fail.
    let resolved = remote::disk(&hub.ctx).await.canonicalize(&path.join(".")).await;
    resolved.map_err(|error| Problem::invalid(format!("{} is not a directory: {error}", path.display())))
}

/// The model by this name, or else the profile's, unless no route takes it.
pub(super) async fn model(hub: &Hub, name: Option<&str>) -> Result<CallConfig> {
    let (llm, default) = (hub.ctx.await_service::<dyn Llm>().await?, hub.ctx.await_service::<DefaultModel>().await?);
    let model = name.map_or_else(|| default.config.clone(), |name| llm.parse_model(&hub.ctx, name, &default.config));
    llm.resolve(&hub.ctx, &mut model.clone()).map_err(|failure| Problem::invalid(failure.message))?;
    Ok(model)
}

pub(super) async fn check_preset(hub: &Hub, name: String) -> Result<String> {
    let loader = hub.ctx.service::<dyn Loader>()?;
    web::block(move || loader.preset(&name).map(|_| name).map_err(|fault| Problem::invalid(describe(&*fault)))).await?
}

/// Refuses a budget that would not be kept.
pub(super) fn check_budget(hub: &Hub, budget: &Budget, model: &CallConfig) -> Result<()> {
    hub.ctx
        .service::<dyn Budgets>()?
        .check(&hub.ctx, budget, model)
        .map_err(|failure| Problem::invalid(failure.message))
}
