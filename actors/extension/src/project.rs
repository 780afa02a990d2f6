//! Plugins that come with the project. They run only while its files are as the user trusted them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Row, Service};
use troupe_messages::host::Host;
use troupe_messages::trust::Trust;

use crate::process::ProcessPlugin;
use crate::script::ScriptPlugin;

const FOLDER: &str = ".troupe/plugins";
const MAX_PLUGINS: usize = 32;

/// Runs each `.js` and `.py` file in the workspace's `.troupe/plugins`, once the user has trusted the project.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ProjectPlugins {}

impl Plugin for ProjectPlugins {
    const NAME: &'static str = "project-plugins";
    const INJECT: &'static [&'static str] = &[Host::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let host = ctx.service::<Host>()?;
        let folder = host.cwd.join(FOLDER);
        let entries = std::fs::read_dir(&folder).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.retain(|name| !name.starts_with('.') && (name.ends_with(".js") || name.ends_with(".py")));
        // In the user's own home folder, that is troupe's home and no project.
        if names.is_empty() || host.home.canonicalize().is_ok_and(|home| folder.starts_with(home)) {
            return Ok(());
        }
        let trusted = async { Ok::<_, Fault>(ctx.await_service::<dyn Trust>().await?.check(&host.cwd).await?) };
        if let Err(notice) = trusted.await {
            tracing::warn!("the plugins in {FOLDER} were not started: {notice}");
            return Ok(());
        }
        if names.len() > MAX_PLUGINS {
            return Err(format!("{FOLDER} holds more than the limit of {MAX_PLUGINS} plugins").into());
        }
        names.sort();
        let row = |name: String| {
            let row = Row::new(Trusted { project: host.cwd.clone(), file: Path::new(FOLDER).join(&name) });
            ProcessPlugin::INJECT.iter().copied().fold(row.with_id(name), Row::inject)
        };
        Ok(ctx.mount_all(names.into_iter().map(row)).await.map(drop)?)
    }
}

#[derive(Clone)]
struct Trusted {
    project: PathBuf,
    file: PathBuf,
}

impl Plugin for Trusted {
    const NAME: &'static str = "project-plugin";
    const FOREIGN: bool = true;

    /// Asks again at each restart, since an agent may have changed the file.
    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let Self { project: cwd, file } = self;
        let source = ctx.await_service::<dyn Trust>().await?.read(&cwd, &file).await?;
        if file.extension().is_some_and(|ending| ending == "js") {
            let started_with = Arc::new(String::from_utf8(source)?.into());
            return ScriptPlugin { file, cwd, started_with, ..ScriptPlugin::default() }.start(ctx).await;
        }
        let command = vec!["python3".into(), file.to_string_lossy().into_owned()];
        ProcessPlugin { command, cwd, ..ProcessPlugin::default() }.start(ctx).await
    }
}
