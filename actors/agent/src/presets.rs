//! Presets: rows that are mounted once, in a scope that all agents of that preset share.

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::Mutex;
use troupe_kernel::{Ctx, Fault, OnLimit, Plugin, Row, Scope};
use troupe_messages::host::Loader;
use troupe_messages::tools::Tool;

pub(crate) struct Presets {
    ctx: Ctx,
    pub(crate) default: String,
    mounted: Mutex<HashMap<String, Scope>>,
}

impl Presets {
    pub(crate) fn new(ctx: Ctx, default: String) -> Self {
        Self { ctx, default, mounted: Mutex::default() }
    }

    /// The scope of a preset, which is mounted at first use.
    pub(crate) async fn scope(&self, name: Option<&str>) -> Result<Scope, Fault> {
        let name = name.unwrap_or(&self.default);
        let mut mounted = self.mounted.lock().await;
        if let Some(scope) = mounted.get(name) {
            return Ok(scope.clone());
        }
        let rows = self.ctx.await_service::<dyn Loader>().await?.preset(name)?;
        let scope = self.ctx.scope().child();
        // A broken preset must not take the registry, and so every other agent, with it.
        let group = Row::group(format!("preset:{name}"), rows).supervise(|spec| spec.on_limit(OnLimit::Persist));
        self.ctx.in_scope(&scope).mount_all([group]).await.map_err(|error| format!("preset `{name}`: {error}"))?;
        mounted.insert(name.to_owned(), scope.clone());
        Ok(scope)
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
