use std::sync::Arc;

use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use troupe_kernel::{Cell, Ctx, Fault, Kernel, Plugin, Row, State};

pub(crate) type Outcome = Result<(), Fault>;

pub(crate) fn kernel() -> Result<Kernel, Fault> {
    Ok(Kernel::builder().start()?)
}

/// What happened, in order.
#[derive(Clone, Default)]
pub(crate) struct Journal(Arc<Mutex<Vec<String>>>);

impl Journal {
    pub(crate) fn note(&self, line: impl Into<String>) {
        self.0.lock().push(line.into());
    }

    pub(crate) fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }

    /// Notes `+name` now, and `-name` when the cell's life ends.
    pub(crate) fn track(&self, ctx: &Ctx, name: &str) {
        self.note(format!("+{name}"));
        let (journal, line) = (self.clone(), format!("-{name}"));
        ctx.defer(async move { journal.note(line) });
    }
}

type Start = Arc<dyn Fn(Ctx) -> LocalBoxFuture<'static, Outcome> + Send + Sync>;

#[derive(Clone)]
struct Inline<const POLICY: bool>(Start);

impl<const POLICY: bool> Plugin for Inline<POLICY> {
    const NAME: &'static str = "inline";
    const POLICY: bool = POLICY;

    async fn start(self, ctx: Ctx) -> Outcome {
        self.0(ctx).await
    }
}

pub(crate) fn row(id: &str, start: impl Fn(&Ctx) -> Outcome + Send + Sync + 'static) -> Row {
    Row::new(Inline::<false>(Arc::new(move |ctx| Box::pin(std::future::ready(start(&ctx)))))).with_id(id)
}

pub(crate) fn policy_row<F: Future<Output = Outcome> + 'static>(
    id: &str,
    start: impl Fn(Ctx) -> F + Send + Sync + 'static,
) -> Row {
    Row::new(Inline::<true>(Arc::new(move |ctx| Box::pin(start(ctx))))).with_id(id)
}

pub(crate) async fn running(cell: &Cell, restarts: u32) {
    let status = cell.wait_for(|status| status.state == State::Running && status.restarts >= restarts).await;
    assert_eq!(status.state, State::Running, "{cell:?}: {status:?}");
}
