//! What a person chooses before a session: a key, a model, a preset and a workspace.

use std::path::{Path, PathBuf};

use actix_web::web;
use serde::Deserialize;
use serde_json::json;
use troupe_messages::accounts::Accounts;
use troupe_messages::host::Loader;
use troupe_messages::llm::DefaultModel;
use troupe_messages::machine::Machine;

use super::{Answer, Shared, answer, done};
use crate::backend::Backend;
use crate::error::{Problem, Result};

const MAX_DIRECTORIES: usize = 500;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Key {
    key: String,
}

#[derive(Deserialize)]
pub(super) struct Folder {
    #[serde(default)]
    path: PathBuf,
}

pub(super) async fn choices(backend: Shared) -> Answer {
    let loader = backend.ctx().await_service::<dyn Loader>().await?;
    answer(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "cwd": backend.client.default_workspace()?.to_string_lossy(),
        "model": backend.ctx().await_service::<DefaultModel>().await?.config,
        "providers": backend.ctx().await_service::<dyn Accounts>().await?.list().await,
        "presets": web::block(move || loader.presets()).await?,
    }))
}

pub(super) async fn store_key(backend: Shared, provider: web::Path<String>, body: web::Json<Key>) -> Answer {
    let accounts = backend.ctx().await_service::<dyn Accounts>().await?;
    accounts.store_key(&provider, &body.key).await.map_err(|failure| Problem::invalid(failure.message))?;
    done()
}

pub(super) async fn directories(backend: Shared, folder: web::Query<Folder>) -> Answer {
    let path = directory(&backend, &folder.path).await?;
    let members = Machine::of(backend.ctx())?.disk.list(&path).await;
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
pub(super) async fn directory(backend: &Backend, path: &Path) -> Result<PathBuf> {
    let host = Machine::of(backend.ctx())?.host.clone();
    Ok(backend.client.directory(&host.cwd, &host.path(path).map_err(Problem::invalid)?).await?)
}
