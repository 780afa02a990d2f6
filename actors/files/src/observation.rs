//! Read before edit. What an agent has seen is in its log, so it holds across unloading and resume.

use std::path::Path;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::agent::Agent;
use troupe_messages::fs::{Expect, Observed};

/// Lets an agent change an existing file only if it has seen that file as it now is.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ObservationPolicy {}

impl Service for ObservationPolicy {
    const KEY: &'static str = "fsObservationPolicy";
}

impl Plugin for ObservationPolicy {
    const NAME: &'static str = "fs-observation-policy";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide(Arc::new(self))?)
    }
}

impl ObservationPolicy {
    /// What the agent believes to be at a resolved path.
    pub(crate) fn expectation(&self, agent: &Agent, resolved: &Path) -> Expect {
        let path = resolved.to_string_lossy();
        // Looking for the quoted path first spares parsing every other file's events.
        let quoted = serde_json::Value::from(&*path).to_string();
        let session = agent.session();
        let state = session.state();
        let likely = state.events::<Observed>().iter().rev().filter(|event| event.data.get().contains(&quoted));
        let seen = likely.filter_map(|event| event.parse::<Observed>()).find(|seen| seen.path == path);
        seen.map_or(Expect::Absent, |seen| Expect::Version(seen.version))
    }
}
