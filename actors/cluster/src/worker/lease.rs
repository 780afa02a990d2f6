//! One attempt's hold on a session, which heartbeats keep up until it has a result.

use temporalio_client::{AsyncActivityHandle, Client};
use temporalio_sdk::ApplicationFailure;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Fault, describe};

use crate::Permanent;
use crate::task::RunResult;
use crate::temporal::retry_outages;

pub(super) struct Lease {
    activity: AsyncActivityHandle<Client>,
    /// Fires once this is no longer the current attempt.
    pub(super) evicted: CancellationToken,
    /// Fires if the workflow is cancelled with Temporal's own tools.
    pub(super) cancelled: CancellationToken,
}

impl Lease {
    pub(super) fn new(activity: AsyncActivityHandle<Client>) -> Self {
        Self { activity, evicted: CancellationToken::new(), cancelled: CancellationToken::new() }
    }

    /// Sends a heartbeat, and tells whether this is still the current attempt.
    pub(super) async fn renew(&self) -> bool {
        match retry_outages(|| self.activity.heartbeat(None::<()>, Default::default())).await {
            Ok(answer) if answer.cancel_requested => self.cancelled.cancel(),
            Ok(_) => {}
            Err(_) => self.evicted.cancel(),
        }
        !self.evicted.is_cancelled()
    }

    /// A refusal means that the session has moved on, and its next worker finds the work done.
    pub(super) async fn complete(&self, result: &RunResult) {
        let _ = retry_outages(|| self.activity.complete(Some(result.clone()), Default::default())).await;
    }

    pub(super) async fn fail(&self, fault: &Fault) {
        let failure = || {
            let cause = describe(&**fault);
            if fault.is::<Permanent>() {
                ApplicationFailure::non_retryable(cause)
            } else {
                ApplicationFailure::new(cause)
            }
        };
        let _ = retry_outages(|| self.activity.fail(failure(), None::<()>, Default::default())).await;
    }
}
