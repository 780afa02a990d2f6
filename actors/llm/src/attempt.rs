//! One attempt at a request: it waits for the scheduler, then holds the adapter to its contract.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{FutureExt, Stream, StreamExt, stream};
use tokio::time::Sleep;
use troupe_kernel::panic_text;
use troupe_messages::llm::{Adapter, Chunk, Chunks, Failure, Request, code};

use crate::scheduler::{Permit, Scheduler};

/// Refusals come quickly, so a probe that is still silent after this long has been accepted.
const SILENT_CONSENT: Duration = Duration::from_secs(5);

/// A reply that is one failure.
pub(crate) fn failed(failure: Failure) -> Chunks {
    stream::iter([Err(failure)]).boxed()
}

/// The reply to `request`. Whatever the adapter does, it ends with exactly one finish or failure.
pub(crate) fn start(scheduler: Arc<Scheduler>, adapter: Arc<dyn Adapter>, request: Request) -> Chunks {
    let admitted = async move {
        let permit = match scheduler.admit(&request).await {
            Ok(permit) => permit,
            Err(failure) => return failed(failure),
        };
        let chunks = catch_unwind(AssertUnwindSafe(|| adapter.stream(request)));
        let consent = permit.on_trial().then(|| Box::pin(tokio::time::sleep(SILENT_CONSENT)));
        Attempt { live: Some((chunks.unwrap_or_else(|panic| failed(crashed(panic))), permit)), consent }.boxed()
    };
    // Boxed apart, so that an open stream does not carry the space that waiting took.
    admitted.boxed().flatten_stream().boxed()
}

struct Attempt {
    /// Dropped with the last chunk, which frees the route before the caller goes on to run tools.
    live: Option<(Chunks, Permit)>,
    consent: Option<Pin<Box<Sleep>>>,
}

impl Stream for Attempt {
    type Item = Result<Chunk, Failure>;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { live, consent } = &mut *self;
        let Some((chunks, permit)) = live else { return Poll::Ready(None) };
        let item = match catch_unwind(AssertUnwindSafe(|| chunks.poll_next_unpin(task))) {
            Ok(Poll::Ready(Some(item))) => item,
            Ok(Poll::Ready(None)) => Err(Failure::new(code::STREAM_CLOSED, "the reply ended without a finish")),
            Err(panic) => Err(crashed(panic)),
            Ok(Poll::Pending) => {
                if consent.take_if(|timer| timer.poll_unpin(task).is_ready()).is_some() {
                    permit.accepted();
                }
                return Poll::Pending;
            }
        };
        permit.observe(&item);
        if matches!(item, Ok(Chunk::Finish { .. }) | Err(_)) {
            *live = None;
        }
        Poll::Ready(Some(item))
    }
}

fn crashed(panic: Box<dyn Any + Send>) -> Failure {
    Failure::new(code::CRASHED, format!("the model adapter {}", panic_text(panic)))
}
