//! The worker's side of Temporal: polling, heartbeats and results.
//!
//! Temporal's slots are held for as long as an activity's function runs, and an agent that waits for
//! its children must hold none. So the function only starts an attempt, which then heartbeats and
//! completes by its task token, and it returns, for the next poll, when one of our own slots is free.

#![allow(unreachable_pub, reason = "Temporal's macros make public items")]

use std::sync::Arc;
use std::time::Duration;

use temporalio_client::errors::AsyncActivityError;
use temporalio_client::{ActivityIdentifier, AsyncActivityHandle, Client, WorkflowExecutionInfo};
use temporalio_common::worker::WorkerDeploymentOptions;
use temporalio_macros::activities;
use temporalio_sdk::activities::{ActivityContext, ActivityError, ActivityInfo};
use temporalio_sdk::runtime::worker_tuner::{FixedSizeSlotSupplier, TunerHolder};
use temporalio_sdk::{ApplicationFailure, Runtime, WorkerOptions};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault, Spec, describe};
use troupe_messages::host::Host;

use super::Worker;
use super::tenancy::{self, Attempt};
use crate::Lasting;
use crate::link::{Link, LinkError, outwait};
use crate::task::{Ran, Task, TaskWorkflow};

/// So that several heartbeats in a row must go missing before a session moves.
const BEATS_PER_TIMEOUT: u32 = 4;
/// Each takes no time here, so more would only queue at a busy server until they time out.
const WORKFLOW_STEPS_AT_ONCE: usize = 4;

/// The thread that talks to Temporal, so that busy agents delay no heartbeat.
pub(super) struct Poller(oneshot::Sender<Arc<Worker>>);

/// Starts that thread, for the life of `ctx`'s cell, and connects from it.
pub(super) async fn connect(ctx: &Ctx, name: String) -> Result<(Link, Poller), Fault> {
    let (host, ended) = (ctx.service::<Host>()?, CancellationToken::new());
    let ((connected, link), (start, started)) = (oneshot::channel(), oneshot::channel::<Arc<Worker>>());
    ctx.keep(ended.clone().drop_guard());
    // Temporal's worker is not `Send`, so the future that holds it is made on its thread.
    let serve = async move || {
        let _ = connected.send(Link::connect(&host, &name).await);
        let Ok(worker) = started.await else { return };
        if let Err(fault) = poll(&worker).await {
            tracing::error!("cannot take work from {}: {}", worker.link.place, describe(&*fault));
            worker.failed.cancel();
        }
        // Attempts that are being handed over still need this runtime.
        std::future::pending::<()>().await;
    };
    std::thread::Builder::new().name("troupe-temporal".into()).spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::io::Result::Ok(runtime.block_on(ended.run_until_cancelled(serve())))
    })?;
    Ok((link.await.map_err(|_| "cannot start the thread that talks to Temporal")??, Poller(start)))
}

impl Poller {
    pub(super) fn start(self, worker: Arc<Worker>) {
        let _ = self.0.send(worker);
    }
}

/// Takes work until the worker drains.
async fn poll(worker: &Arc<Worker>) -> Result<(), Fault> {
    let _polling = worker.attempts.subscribe();
    let tuner = TunerHolder::builder()
        .workflow_task_slot_supplier(FixedSizeSlotSupplier::new(WORKFLOW_STEPS_AT_ONCE))
        .activity_task_slot_supplier(FixedSizeSlotSupplier::new(1))
        .local_activity_task_slot_supplier(FixedSizeSlotSupplier::new(1))
        .nexus_task_slot_supplier(FixedSizeSlotSupplier::new(1))
        .build();
    let options = WorkerOptions::new(&worker.settings.queue)
        .register_workflow::<TaskWorkflow>()?
        .register_activities(Intake(worker.clone()))
        // The default is a hash of the whole executable, which is slow to take.
        .deployment_options(WorkerDeploymentOptions::from_build_id(env!("CARGO_PKG_VERSION").to_owned()))
        // A history is a dozen events. A cache would only tie each workflow to a worker that may die.
        .max_cached_workflows(0)
        .tuner(tuner)
        .build();
    let runtime = Runtime::from_current_tokio(Default::default())?;
    let mut temporal = temporalio_sdk::Worker::new(&runtime, worker.link.client.clone(), options)?;
    let (stop, mut running) = (temporal.shutdown_handle(), Box::pin(temporal.run()));
    if let Some(ended) = worker.draining.run_until_cancelled(&mut running).await {
        return Ok(ended?);
    }
    stop();
    Ok(running.await?)
}

pub struct Intake(Arc<Worker>);

#[activities]
impl Intake {
    #[activity(name = "troupe.attend")]
    pub async fn attend(self: Arc<Self>, activity: ActivityContext, task: Task) -> Result<Ran, ActivityError> {
        let (worker, (seated, has_slot)) = (&self.0, oneshot::channel());
        let (under_way, attempt) =
            (worker.attempts.subscribe(), see_through(worker.clone(), activity.info().clone(), task, seated));
        tokio::spawn(async move {
            let _under_way = under_way;
            attempt.await;
        });
        let _ = has_slot.await;
        worker.draining.run_until_cancelled(worker.slots.acquire()).await;
        Err(ActivityError::WillCompleteAsync)
    }
}

/// One attempt's standing with Temporal.
pub(super) struct Token {
    handle: AsyncActivityHandle<Client>,
    /// Fires once this is no longer the current attempt.
    pub(super) evicted: CancellationToken,
    /// Fires if the workflow is cancelled with Temporal's own tools.
    pub(super) cancelled: CancellationToken,
}

async fn see_through(worker: Arc<Worker>, info: ActivityInfo, task: Task, seated: oneshot::Sender<()>) {
    let identifier = ActivityIdentifier::from_task_token(info.task_token.into());
    let (handle, evicted, cancelled) =
        (worker.link.client.get_async_activity_handle(identifier), Default::default(), Default::default());
    let token = Arc::new(Token { handle, evicted, cancelled });
    let run = WorkflowExecutionInfo::builder()
        .namespace(info.namespace)
        .workflow_id(info.workflow_id.unwrap_or_default())
        .maybe_run_id(info.workflow_run_id)
        .build();
    let (id, pause) = (task.session.clone(), Duration::from_millis(task.failover_ms) / BEATS_PER_TIMEOUT);
    let attempt = Attempt { task, number: info.attempt, letters: worker.link.letters(run), token: token.clone() };

    let heartbeats = async {
        while !token.evicted.is_cancelled() {
            tokio::time::sleep(pause).await;
            token.beat().await;
        }
        std::future::pending().await
    };
    let work = async {
        let (host, spec) = (worker.clone(), Spec::new(format!("tenancy:{id}")).spread());
        let hosted = worker.ctx.run(spec, move |ctx| tenancy::host(ctx, host, attempt, seated)).await;
        match hosted.unwrap_or_else(|crash| Err(crash.into())) {
            Ok(ran) => token.complete(&ran).await,
            Err(fault) => {
                tracing::warn!("session {id} leaves this worker: {}", describe(&*fault));
                token.fail(&fault).await;
            }
        }
    };
    tokio::select! {
        () = work => {}
        () = heartbeats => {}
    }
}

impl Token {
    /// Tells whether this is still the current attempt.
    pub(super) async fn beat(&self) -> bool {
        match outwait(|| async { self.handle.heartbeat(None::<()>, Default::default()).await.map_err(classify) }).await
        {
            Ok(answer) if answer.cancel_requested => self.cancelled.cancel(),
            Ok(_) => {}
            Err(_) => self.evicted.cancel(),
        }
        !self.evicted.is_cancelled()
    }

    /// A refusal means that the session has moved on, and its next worker finds the work done.
    async fn complete(&self, ran: &Ran) {
        let _ =
            outwait(|| async { self.handle.complete(Some(ran.clone()), Default::default()).await.map_err(classify) })
                .await;
    }

    async fn fail(&self, fault: &Fault) {
        let failure = || match fault.is::<Lasting>() {
            true => ApplicationFailure::non_retryable(describe(&**fault)),
            false => ApplicationFailure::new(describe(&**fault)),
        };
        let _ =
            outwait(|| async { self.handle.fail(failure(), None::<()>, Default::default()).await.map_err(classify) })
                .await;
    }
}

fn classify(error: AsyncActivityError) -> LinkError {
    match error {
        AsyncActivityError::Rpc(status) | AsyncActivityError::NotFound(status) => status.into(),
        other => LinkError::Refused(other.to_string()),
    }
}
