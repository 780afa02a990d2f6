//! The tools that the model sees. They reach files through the `fs` seam alone.

mod basic;
mod editor;
mod image;
mod search;

use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use troupe_kernel::{Ctx, Fault};
use troupe_messages::fs::{Access, Change, Changed, Expect, Fs, Page, Window};
use troupe_messages::policy::{Escalation, SandboxPolicy};
use troupe_messages::tools::{Call, ToolError};

pub(crate) use self::basic::ToolFs;
pub(crate) use self::editor::StrReplaceEditor;
pub(crate) use self::search::ToolFsSearch;
use crate::observation::ObservationPolicy;

/// A tool plugin's config and its way to the files.
struct Files<C> {
    config: C,
    fs: Arc<dyn Fs>,
    ctx: Ctx,
}

impl<C> Files<C> {
    fn new(config: C, ctx: &Ctx) -> Result<Arc<Self>, Fault> {
        Ok(Arc::new(Self { config, fs: ctx.service()?, ctx: ctx.clone() }))
    }

    async fn access(&self, call: &Call, escalation: &Escalation) -> Result<Access, ToolError> {
        let policy = self.ctx.await_service::<dyn SandboxPolicy>().await?;
        Ok(Access::new(call.agent.cwd(), policy.confine(call, escalation).await?, call.cancel.clone()))
    }

    /// Reads, and logs which version the agent saw.
    async fn read(&self, call: &Call, path: &str, window: Window) -> Result<Page, ToolError> {
        let access = self.access(call, &Escalation::default()).await?;
        let page = self.fs.read(&access, named(path)?, window).await?;
        call.agent.session().append(page.observed.clone()).await?;
        Ok(page)
    }

    /// Changes a file, which must be as the agent last saw it unless the caller expects otherwise.
    async fn change(
        &self,
        call: &Call,
        escalation: &Escalation,
        path: &str,
        change: Change,
        expect: Option<Expect>,
    ) -> Result<Changed, ToolError> {
        let (path, access) = (named(path)?, self.access(call, escalation).await?);
        let expect = match (expect, self.ctx.service::<ObservationPolicy>()) {
            (Some(expect), _) => expect,
            (None, Ok(policy)) => policy.expectation(&call.agent, &self.fs.resolve(&access, path).await?),
            (None, Err(_)) => Expect::Anything,
        };
        let changed = self.fs.change(&access, path, change, expect).await?;
        // The file has changed, whatever becomes of the log. At worst the agent must read it again.
        let _ = call.agent.session().append(changed.observed.clone()).await;
        Ok(changed)
    }
}

fn named(path: &str) -> Result<&Path, ToolError> {
    if path.trim().is_empty() { Err(ToolError::invalid("the path is empty")) } else { Ok(Path::new(path)) }
}

/// What front ends show of a change.
fn diff_meta(changed: &Changed) -> Value {
    let path = &changed.observed.path;
    let diffs = changed.hunks.iter().map(|hunk| json!({"path": path, "oldText": hunk.old, "newText": hunk.new}));
    json!({"path": path, "diffs": diffs.collect::<Value>()})
}
