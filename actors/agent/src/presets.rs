//! Presets: rows that are mounted once, in a scope that all agents of that preset share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;
use troupe_kernel::{Ctx, Fault, Mounted, OnLimit, Plugin, Row, Scope};
use troupe_messages::host::Loader;
use troupe_messages::tools::Tool;

pub(crate) struct Presets {
    ctx: Ctx,
    pub(crate) default: String,
    newest: Mutex<HashMap<String, Arc<Generation>>>,
}

/// A preset as its files stood at one time. It unloads once it is neither the newest nor any agent's.
pub(crate) struct Generation {
    name: String,
    versions: Vec<u64>,
    ctx: Ctx,
    rows: Vec<Mounted>,
}

impl Presets {
    pub(crate) fn new(ctx: Ctx, default: String) -> Self {
        Self { ctx, default, newest: Mutex::default() }
    }

    /// The generation to join: the first of the `familiar` ones that is of this preset, or else the
    /// newest, which is mounted at first use.
    pub(crate) async fn join(
        &self,
        name: Option<&str>,
        familiar: &[Weak<Generation>],
    ) -> Result<Arc<Generation>, Fault> {
        let name = name.unwrap_or(&self.default);
        if let Some(same) = familiar.iter().filter_map(Weak::upgrade).find(|it| it.name == name && it.is_mounted()) {
            return Ok(same);
        }
        let mut newest = self.newest.lock().await;
        if let Some(generation) = newest.get(name) {
            return Ok(generation.clone());
        }
        let generation = self.mount(name, self.ctx.await_service::<dyn Loader>().await?.preset(name)?).await?;
        newest.insert(name.to_owned(), generation.clone());
        Ok(generation)
    }

    /// Mounts a new generation of each preset that has changed, or of none if one fails.
    pub(crate) async fn renew(&self) -> Result<(), Fault> {
        let loader = self.ctx.await_service::<dyn Loader>().await?;
        let (known, mut renewed) = (loader.presets(), Vec::new());
        let mounted = self.newest.lock().await.clone();
        for (name, generation) in mounted.into_iter().filter(|(name, _)| known.contains(name)) {
            let rows = loader.preset(&name)?;
            if !rows.iter().map(Row::version).eq(generation.versions.iter().copied()) {
                let generation =
                    self.mount(&name, rows).await.map_err(|cause| format!("no preset was changed: {cause}"))?;
                renewed.push((name, generation));
            }
        }
        self.newest.lock().await.extend(renewed);
        Ok(())
    }

    async fn mount(&self, name: &str, rows: Vec<Row>) -> Result<Arc<Generation>, Fault> {
        let (versions, ctx) = (rows.iter().map(Row::version).collect(), self.ctx.in_scope(&self.ctx.scope().child()));
        // A broken preset must not take the registry, and so every other agent, with it.
        let group = Row::group(format!("preset:{name}"), rows).supervise(|spec| spec.on_limit(OnLimit::Persist));
        let rows = ctx.mount_all([group]).await.map_err(|error| format!("preset `{name}`: {error}"))?;
        Ok(Arc::new(Generation { name: name.to_owned(), versions, ctx, rows }))
    }
}

impl Generation {
    pub(crate) fn scope(&self) -> &Scope {
        self.ctx.scope()
    }

    /// False once the registry that mounted it has restarted.
    fn is_mounted(&self) -> bool {
        self.rows.iter().all(|row| !row.cell().status().state.is_final())
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        for row in std::mem::take(&mut self.rows) {
            self.ctx.detach(async move { row.unload().await });
        }
    }
}

/// Hides tools of the profile from a preset's agents. The preset's own tools stay.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RestrictTools {
    /// Only these stay. Default: all.
    allow: Option<Vec<String>>,
    /// These go.
    #[serde(default)]
    deny: Vec<String>,
}

impl Plugin for RestrictTools {
    const NAME: &'static str = "restrict-tools";
    const POLICY: bool = true;

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.restrict(move |tool: &Tool| {
            let name = &tool.spec.name;
            self.allow.as_ref().is_none_or(|allow| allow.contains(name)) && !self.deny.contains(name)
        });
        Ok(())
    }
}
