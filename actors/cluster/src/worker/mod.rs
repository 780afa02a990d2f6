//! A worker: it takes sessions from a task queue, and is the [`Fleet`] of the agents that it runs.

mod asks;
mod fleet;
mod intake;
mod pause;
mod slots;
mod stand_in;
mod stay;
mod tenancy;

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault, Next, Plugin, Service};
use troupe_messages::agent::{Agent, Agents, ChooseModel, Idle};
use troupe_messages::fleet::Fleet;
use troupe_messages::host::Host;
use troupe_messages::ids::SessionId;
use troupe_messages::llm::{CallConfig, Chunks, Purpose, Request};
use troupe_messages::tools::{Effects, Execute, Output, ToolError};

pub(crate) use self::intake::Intake;
use self::tenancy::Tenancy;
use crate::brief::DEFAULT_QUEUE;
use crate::desk::Desk;
use crate::link::Link;

/// How long, past the deadline of a drain, sessions have to close and Temporal to hear of it.
const HANDOVER_DEADLINE: Duration = Duration::from_secs(8);

/// Makes this process a worker of a fleet. It needs the PostgreSQL store, and finds Temporal by
/// the `TEMPORAL_*` variables.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct Settings {
    /// The Temporal task queue that it takes work from.
    pub(crate) queue: String,
    /// How many agents work here at once. One that waits for others or for a person does not count.
    pub(crate) slots: NonZeroU16,
    /// What logs and `troupe cluster status` call it. Default: `<pid>@<host>`.
    name: Option<String>,
    /// How long steps that are under way have to end after SIGTERM.
    drain_timeout_ms: u64,
    /// How long a request for approval waits before it is denied.
    approval_timeout_ms: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            queue: DEFAULT_QUEUE.to_owned(),
            slots: const { NonZeroU16::new(64).unwrap() },
            name: None,
            drain_timeout_ms: 25_000,
            approval_timeout_ms: 3_600_000,
        }
    }
}

pub(crate) struct Worker {
    ctx: Ctx,
    pub(crate) settings: Settings,
    pub(crate) name: String,
    pub(crate) link: Link,
    desk: Arc<Desk>,
    slots: Arc<Semaphore>,
    hosted: Mutex<HashMap<SessionId, Arc<Tenancy>>>,
    /// It takes no more work, and gives each session up when its step has ended.
    draining: CancellationToken,
    /// It gives them up as they stand.
    overdue: CancellationToken,
    /// Each attempt holds a receiver until Temporal has its result, and so does the poller.
    attempts: watch::Sender<()>,
    /// It can poll no longer, and has said why.
    pub(crate) failed: CancellationToken,
}

impl Service for Worker {
    const KEY: &'static str = "clusterWorker";
}

impl Plugin for Settings {
    const NAME: &'static str = "cluster-worker";
    // Its sessions end with their agents' registry, and Temporal then hands them out anew.
    const INJECT: &'static [&'static str] = &[Host::KEY, <dyn Agents>::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        crate::cli::check_store(&ctx).await?;
        let name = self.name.clone().unwrap_or_else(process_name);
        let (link, poller) = intake::connect(&ctx, name.clone()).await?;
        let worker = Arc::new(Worker {
            desk: Desk::new(ctx.clone()),
            slots: Arc::new(Semaphore::new(self.slots.get().into())),
            ctx: ctx.clone(),
            settings: self,
            name,
            link,
            hosted: Mutex::default(),
            draining: CancellationToken::new(),
            overdue: CancellationToken::new(),
            attempts: watch::Sender::default(),
            failed: CancellationToken::new(),
        });
        let this = worker.clone();
        ctx.around(move |choice, next| this.clone().before_step(choice, next));
        let this = worker.clone();
        ctx.around(move |request, next| this.clone().around_request(request, next));
        let this = worker.clone();
        ctx.first().around(move |execute, next| this.clone().around_call(execute, next));
        let this = worker.clone();
        ctx.on_serial(move |request| this.clone().ask(request));
        ctx.on_parallel(|idle: Arc<Idle>| async move {
            slots::Seat::of(&idle.agent).inspect(|seat| seat.leave());
            Ok(())
        });
        ctx.provide::<dyn Fleet>(Arc::new(fleet::Member(worker.clone())))?;
        ctx.provide(worker.clone())?;
        poller.start(worker);
        Ok(())
    }
}

/// As Temporal's own workers are named.
pub(crate) fn process_name() -> String {
    format!("{}@{}", std::process::id(), gethostname::gethostname().to_string_lossy())
}

impl Worker {
    /// Hands every session to the other workers, and returns once Temporal knows.
    pub(crate) async fn drain(&self) {
        self.draining.cancel();
        let limit = Duration::from_millis(self.settings.drain_timeout_ms);
        if tokio::time::timeout(limit, self.attempts.closed()).await.is_err() {
            self.overdue.cancel();
            let _ = tokio::time::timeout(HANDOVER_DEADLINE, self.attempts.closed()).await;
        }
    }

    /// The session that Temporal gave this worker and that `agent` is, or runs below.
    fn tenancy_of(&self, agent: &Agent) -> Option<Arc<Tenancy>> {
        let hosted = self.hosted.lock();
        std::iter::successors(Some(agent), |agent| agent.parent()).find_map(|agent| hosted.get(agent.id()).cloned())
    }

    /// Between steps nothing is under way or reserved, so this is where a drain stops an agent.
    async fn before_step(self: Arc<Self>, choice: ChooseModel, next: Next<ChooseModel>) -> Result<CallConfig, Fault> {
        if let Some(tenancy) = self.tenancy_of(&choice.agent) {
            let seat = tenancy.seat(&choice.agent).await;
            if tenancy.leaving.run_until_cancelled(seat.take()).await.is_none() {
                seat.leave();
                return std::future::pending().await;
            }
        }
        next.run(choice).await
    }

    async fn around_request(self: Arc<Self>, request: Request, next: Next<Request>) -> Result<Chunks, Fault> {
        let stepping = request.agent.as_ref().filter(|_| request.purpose == Purpose::Step);
        // It may have stepped aside since, to wait for room in a budget.
        if let Some(seat) = stepping.and_then(slots::Seat::of) {
            seat.take().await;
        }
        self.share_pauses(request, next).await
    }

    async fn around_call(self: Arc<Self>, execute: Execute, next: Next<Execute>) -> Result<Output, Fault> {
        let call = execute.call.clone();
        let Some(tenancy) = self.tenancy_of(&call.agent) else { return next.run(execute).await };
        let seated = async { tenancy.seat(&call.agent).await.take().await };
        if call.cancel.run_until_cancelled(seated).await.is_none() {
            return Ok(
                ToolError::new("ABORTED_BEFORE_DISPATCH", "the turn was cancelled before this call started").into()
            );
        }
        // The store's guard has checked the epoch. This covers a session that nobody has taken over yet.
        if tenancy.evicted.is_cancelled() {
            return std::future::pending().await;
        }
        let output = next.run(execute).await?;
        // Before the result is logged, so that the log never tells of a change that the branch lacks.
        if let Some(checkout) = tenancy.checkout().filter(|_| call.tool.effects != Effects::None) {
            call.cancel.run_until_cancelled(checkout.save(&call.agent, call.name())).await.transpose()?;
        }
        Ok(output)
    }
}
