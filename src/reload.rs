//! The `loader` service: presets, and reading the profile again while it runs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::{Mutex, watch};
use troupe_kernel::{Ctx, Fault, Mounted, Roster, Row, Service};
use troupe_messages::agent::Agents;
use troupe_messages::host::{App, Host, Loader, Reloaded};
use troupe_profiles::Profile;

use crate::Builder;
use crate::loader::ProfileLoader;

/// A front end cannot be started twice, and agents end with their registry.
const PINNED: &[&str] = &[<dyn App>::KEY, <dyn Agents>::KEY];

pub(crate) struct Reloader {
    settings: Arc<Settings>,
    root: Ctx,
    /// Locked during the boot and each reload.
    roster: Mutex<Option<Arc<Roster>>>,
    /// While a reload is applied, the presets as it read them. Their files may be half written by now.
    checked: parking_lot::Mutex<Presets>,
}

type Presets = BTreeMap<String, Vec<Row>>;

struct Settings {
    builder: Builder,
    loader: ProfileLoader,
    host: Arc<Host>,
    presets_in_use: parking_lot::Mutex<BTreeSet<String>>,
}

impl Reloader {
    /// Mounts `rows` below `root`, with the services that every profile has.
    pub(crate) async fn boot(
        root: &Ctx,
        (builder, loader): (Builder, ProfileLoader),
        host: Arc<Host>,
        rows: Vec<Row>,
    ) -> Result<Vec<Mounted>, troupe_kernel::Error> {
        root.provide(host.clone())?;
        root.register(troupe_machine::local(host.clone()))?;
        let settings = Arc::new(Settings { builder, loader, host, presets_in_use: parking_lot::Mutex::default() });
        let reloader = Arc::new(Self {
            settings,
            root: root.clone(),
            roster: Mutex::default(),
            checked: parking_lot::Mutex::default(),
        });
        let mut roster = reloader.roster.lock().await;
        root.provide::<dyn Loader>(reloader.clone())?;
        Ok(roster.insert(Arc::new(Roster::mount(root, rows).await?)).rows())
    }
}

impl Settings {
    fn preset(&self, name: &str) -> Result<Vec<Row>, Fault> {
        let mut files = Vec::new();
        let preset = Profile::preset(name, &self.loader.profile, &self.loader.environment)?;
        let rows = self.loader.rows(&preset, &mut files)?;
        self.refuse_exposed(&files)?;
        Ok(rows)
    }

    /// Reads the presets too, so that a mistake in one leaves the profile as it is.
    fn read_again(&self) -> Result<(Vec<Row>, Presets), Fault> {
        if let Some(pipe) = self.host.patches.iter().find(|patch| patch.exists() && !patch.is_file()) {
            return Err(format!("the patch {} is not a file, so it cannot be read again", pipe.display()).into());
        }
        let profile = self.builder.compose(&self.loader)?;
        let mut files = profile.files().to_vec();
        let rows = self.builder.all_rows(&self.loader, &profile, &mut files)?;
        self.refuse_exposed(&files)?;
        // One that was deleted stays as it is for those who have it.
        let mut names = self.loader.environment.presets();
        names.retain(|name| self.presets_in_use.lock().contains(name));
        let presets = names.into_iter().map(|name| self.preset(&name).map(|rows| (name, rows)));
        Ok((rows, presets.collect::<Result<_, _>>()?))
    }

    /// Agents are only kept from the files that were known at the start. One that could write a
    /// plugin could run code outside its sandbox.
    fn refuse_exposed(&self, files: &[PathBuf]) -> Result<(), Fault> {
        let Host { cwd, home, dsh_home, config_files, .. } = &*self.host;
        let in_a_home = |file: &Path| {
            dsh_home.iter().chain([home]).flat_map(|home| home.canonicalize()).any(|home| file.starts_with(home))
        };
        let exposed = |file: &&PathBuf| {
            let known = std::path::absolute(file).is_ok_and(|file| config_files.contains(&file));
            !known && file.canonicalize().is_ok_and(|file| file.starts_with(cwd) && !in_a_home(&file))
        };
        files.iter().find(exposed).map_or(Ok(()), |file| {
            let remedy = "move it to troupe's home, or name it in a patch and restart";
            Err(format!("{} is in the workspace, where agents can change it; {remedy}", file.display()).into())
        })
    }
}

#[async_trait]
impl Loader for Reloader {
    fn presets(&self) -> Vec<String> {
        self.settings.loader.environment.presets()
    }

    fn row(&self, plugin: &str, config: serde_json::Value) -> Result<Row, Fault> {
        Ok(self.settings.loader.plugin(plugin).ok_or_else(|| format!("there is no plugin `{plugin}`"))?.row(config)?)
    }

    fn preset(&self, name: &str) -> Result<Vec<Row>, Fault> {
        let checked = self.checked.lock().get(name).cloned();
        let rows = checked.map_or_else(|| self.settings.preset(name), Ok)?;
        self.settings.presets_in_use.lock().insert(name.to_owned());
        Ok(rows)
    }

    fn sources(&self) -> watch::Receiver<BTreeSet<PathBuf>> {
        let Settings { loader, host, .. } = &*self.settings;
        loader.note_sources(&[loader.environment.sources(&loader.profile), host.patches.clone()].concat());
        loader.sources.subscribe()
    }

    async fn reload(&self) -> Result<Vec<String>, Fault> {
        Ok(self.reload_unless(&|| false).await?.unwrap_or_default())
    }

    async fn reload_unless(&self, stale: &(dyn Fn() -> bool + Send + Sync)) -> Result<Option<Vec<String>>, Fault> {
        let roster = self.roster.lock().await;
        let roster = roster.as_ref().ok_or("the profile did not boot")?;
        let settings = self.settings.clone();
        let read = tokio::task::spawn_blocking(move || settings.read_again()).await?;
        if stale() {
            return Ok(None);
        }
        let unchanged = |cause: Fault| format!("nothing was changed: {cause}");
        let (rows, presets) = read.map_err(unchanged)?;
        let changed = roster.replace(rows, PINNED).await.map_err(|cause| unchanged(cause.into()))?;
        *self.checked.lock() = presets;
        let renewed = self.root.parallel(Reloaded::new(changed.clone())).await;
        self.checked.lock().clear();
        renewed?;
        Ok(Some(changed))
    }
}
