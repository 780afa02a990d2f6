//! Work that goes on after the call that started it, and that the model follows with the job tools.

use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use troupe_kernel::Service;

use crate::tools::{Call, ToolError};

/// A job's body. It gives its result, or why it failed, and returns soon after the token fires.
pub type Work = Box<dyn FnOnce(CancellationToken) -> BoxFuture<'static, Result<String, String>> + Send>;

/// Runs background jobs.
#[async_trait]
pub trait Jobs: Send + Sync {
    /// Starts `work` in an actor that the caller's agent owns, and gives the job's id, which begins
    /// with `kind`. The agent stays loaded meanwhile, and is told of the end. No job outlives a restart.
    async fn start(&self, call: &Call, kind: &str, label: &str, work: Work) -> Result<String, ToolError>;

    /// Like [`Jobs::start`], for a view of work that survives restarts and reports its own end. The
    /// agent need not be told when this job ends or is lost.
    async fn follow(&self, call: &Call, kind: &str, label: &str, work: Work) -> Result<String, ToolError> {
        self.start(call, kind, label, work).await
    }
}

impl Service for dyn Jobs {
    const KEY: &'static str = "jobs";
}
