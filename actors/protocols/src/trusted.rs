//! Asking the `trust` service whether a project's files may be used.

use std::path::Path;
use std::sync::Arc;

use troupe_kernel::{Ctx, Entry};
use troupe_messages::trust::{Trust, Untrusted};

/// Registered beside the service. A caller then waits for a row that restarts, and not for one that is disabled.
pub(crate) struct TrustRow;

impl Entry for TrustRow {
    fn name(&self) -> &str {
        "trust"
    }
}

pub(crate) async fn check(ctx: &Ctx, folder: &Path) -> Result<(), Untrusted> {
    service(ctx, folder).await?.check(folder).await
}

pub(crate) async fn read(ctx: &Ctx, folder: &Path, file: &Path) -> Result<Vec<u8>, Untrusted> {
    service(ctx, folder).await?.read(folder, file).await
}

/// Without the service, nothing is trusted.
async fn service(ctx: &Ctx, folder: &Path) -> Result<Arc<dyn Trust>, Untrusted> {
    ctx.await_entries::<TrustRow>().await;
    ctx.service().map_err(|_| Untrusted::new(folder, "the row `trust` is not running"))
}
