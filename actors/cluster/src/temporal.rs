//! The connection to Temporal, and what clients and workers ask of it.

use std::collections::HashMap;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use temporalio_client::errors::{
    AsyncActivityError, WorkflowGetResultError, WorkflowInteractionError, WorkflowStartError,
};
use temporalio_client::tonic::{Code, Status};
use temporalio_client::{
    Client, ClientOptions, Connection, ConnectionOptions, UntypedWorkflow, WorkflowExecutionDescription,
    WorkflowExecutionInfo, WorkflowExecutionStatus, WorkflowFetchHistoryOptions, WorkflowIdConflictPolicy,
    WorkflowStartOptions,
};
use temporalio_common::WorkflowDefinition;
use temporalio_common::envconfig::load_client_config_profile;
use temporalio_common::protos::temporal::api::common::v1::Payloads;
use temporalio_common::protos::temporal::api::history::v1::HistoryEvent;
use temporalio_common::protos::temporal::api::history::v1::history_event::Attributes;
use troupe_kernel::{Fault, describe};
use troupe_messages::host::Host;
use troupe_messages::ids::SessionId;
use troupe_messages::log::Header;

use crate::records::TaskSpec;
use crate::task::{RunResult, Signal, SignalKind, Task, TaskWorkflow};

const TASK_PREFIX: &str = "task:";
const CONNECT_DEADLINE: Duration = Duration::from_secs(10);
/// The client has retried by itself for 10 s before it reports a failure.
const OUTAGE_PAUSE: Duration = Duration::from_secs(1);
pub(crate) const THROUGH_AN_OUTAGE: ConstantBuilder =
    ConstantBuilder::new().with_delay(OUTAGE_PAUSE).without_max_times();
/// At least a page of a history.
const EVENTS_AT_ONCE: usize = 1024;

#[derive(Clone)]
pub(crate) struct Temporal {
    pub(crate) client: Client,
    /// For people: the server and the namespace.
    pub(crate) place: String,
}

/// The id of a session's workflow. Tasks are told from children so that they can be listed.
#[derive(Clone)]
pub(crate) struct WorkflowId {
    workflow: String,
    session: SessionId,
}

impl WorkflowId {
    pub(crate) fn of(header: &Header) -> Self {
        match header.owner() {
            Some(_) => Self::of_child(&header.id),
            None => Self { workflow: format!("{TASK_PREFIX}{}", header.id), session: header.id.clone() },
        }
    }

    pub(crate) fn of_child(id: &SessionId) -> Self {
        Self { workflow: format!("agent:{id}"), session: id.clone() }
    }

    pub(crate) fn session(&self) -> &SessionId {
        &self.session
    }
}

/// A workflow that is running.
#[derive(Default)]
pub(crate) struct Progress {
    /// Who has it, unless it waits for a worker.
    pub(crate) worker: Option<String>,
    pub(crate) attempt: i32,
    pub(crate) last_failure: Option<String>,
}

/// Why Temporal did not do as asked.
#[derive(Debug, thiserror::Error)]
pub(crate) enum TemporalError {
    #[error("cannot reach Temporal: {0}")]
    Outage(String),
    #[error("Temporal refused: {0}")]
    Refused(String),
}

impl From<Status> for TemporalError {
    fn from(status: Status) -> Self {
        use Code::{FailedPrecondition, InvalidArgument, NotFound, PermissionDenied, Unauthenticated, Unimplemented};
        match status.code() {
            NotFound if lacks_namespace(&status) => Self::Outage(status.message().to_owned()),
            FailedPrecondition | InvalidArgument | NotFound | PermissionDenied | Unauthenticated | Unimplemented => {
                Self::Refused(status.message().to_owned())
            }
            _ => Self::Outage(status.message().to_owned()),
        }
    }
}

impl From<WorkflowInteractionError> for TemporalError {
    fn from(error: WorkflowInteractionError) -> Self {
        match error {
            WorkflowInteractionError::Rpc(status) | WorkflowInteractionError::NotFound(status) => status.into(),
            other => Self::Refused(describe(&other)),
        }
    }
}

impl From<AsyncActivityError> for TemporalError {
    fn from(error: AsyncActivityError) -> Self {
        match error {
            AsyncActivityError::Rpc(status) | AsyncActivityError::NotFound(status) => status.into(),
            other => Self::Refused(other.to_string()),
        }
    }
}

/// A server that is starting, or whose database is slow, says this of a namespace that it has. So it
/// must never pass for the end of a workflow or of an attempt.
fn lacks_namespace(status: &Status) -> bool {
    const DETAIL: &[u8] = b"NamespaceNotFoundFailure";
    status.details().windows(DETAIL.len()).any(|window| window == DETAIL)
}

/// Repeats `call` for as long as Temporal is out of reach.
pub(crate) async fn retry_outages<T, E, F>(call: impl Fn() -> F) -> Result<T, TemporalError>
where
    E: Into<TemporalError>,
    F: Future<Output = Result<T, E>>,
{
    let attempt = || call().map_err(Into::<TemporalError>::into);
    attempt.retry(THROUGH_AN_OUTAGE).when(|error| matches!(error, TemporalError::Outage(_))).await
}

impl Temporal {
    /// Connects as Temporal's own tools do: by `TEMPORAL_*` variables over `temporal.toml`.
    pub(crate) async fn connect(host: &Host, identity: &str) -> Result<Self, Fault> {
        let variables: HashMap<_, _> = host.env.clone().into_iter().collect();
        let unusable = |error| format!("the settings for Temporal are wrong: {error}");
        let profile = load_client_config_profile(Default::default(), Some(&variables)).map_err(unusable)?;
        let namespace = profile.namespace.clone().unwrap_or_else(|| "default".to_owned());
        let mut options = ConnectionOptions::try_from(profile).map_err(unusable)?;
        options.identity = identity.to_owned();
        options.connect_timeout = Some(CONNECT_DEADLINE);
        let server = options.target.origin().ascii_serialization();
        let connection = Connection::connect(options).await.map_err(|error| {
            // The outer errors repeat the innermost, in Rust's notation.
            let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            let cause = causes.last().map(ToString::to_string).unwrap_or_default();
            let remedy = "check TEMPORAL_ADDRESS, or start one with `temporal server start-dev`";
            format!("cannot reach Temporal at {server}: {cause}; {remedy}")
        })?;
        let place = format!("{server}, namespace {namespace}");
        let temporal = Self { client: Client::new(connection, ClientOptions::new(namespace).build())?, place };
        // Later, a wrong namespace would be taken for an outage and waited out.
        temporal.describe(&WorkflowId::of_child(&"none".into())).await?;
        Ok(temporal)
    }

    /// Sees to it that the session has a running workflow, and that this has the signal.
    pub(crate) async fn start(
        &self,
        to: &WorkflowId,
        spec: &TaskSpec,
        signal: Option<Signal>,
    ) -> Result<(), TemporalError> {
        let signals = if signal.is_some() { self.undelivered(to).await? } else { Vec::new() };
        let task = Task { session: to.session.clone(), failover_ms: spec.failover_ms, signals };
        let options = WorkflowStartOptions::new(&spec.queue, &to.workflow)
            .id_conflict_policy(WorkflowIdConflictPolicy::UseExisting)
            .build();
        let client = &self.client;
        let run = TaskWorkflow::run;
        let started = match signal {
            Some(signal) => client.signal_with_start_workflow(run, task, TaskWorkflow::signal, signal, options).await,
            None => client.start_workflow(run, task, options).await,
        };
        match started {
            Ok(_) | Err(WorkflowStartError::AlreadyStarted { .. }) => Ok(()),
            Err(WorkflowStartError::Rpc(status)) => Err(status.into()),
            Err(error) => Err(TemporalError::Refused(describe(&error))),
        }
    }

    /// The messages of the last run, if that was given up. Their senders were told that they had been sent.
    async fn undelivered(&self, of: &WorkflowId) -> Result<Vec<Signal>, TemporalError> {
        use WorkflowExecutionStatus::{Failed, Terminated};
        if !self.describe(of).await?.is_some_and(|last| matches!(last.status(), Failed | Terminated)) {
            return Ok(Vec::new());
        }
        let history = self.client.get_workflow_handle::<TaskWorkflow>(&of.workflow).fetch_history(Default::default());
        let signals = history.into_events().await?.into_iter().flat_map(|event| match &event.attributes {
            Some(Attributes::WorkflowExecutionStartedEventAttributes(start)) => {
                decode::<Task>(start.input.as_ref()).map(|task| task.signals).unwrap_or_default()
            }
            _ => Vec::from_iter(signal_in(event)),
        });
        Ok(signals.filter(|signal| matches!(signal.kind, SignalKind::Prompt | SignalKind::Steer)).collect())
    }

    async fn describe(&self, of: &WorkflowId) -> Result<Option<WorkflowExecutionDescription>, TemporalError> {
        match self.client.get_workflow_handle::<TaskWorkflow>(&of.workflow).describe(Default::default()).await {
            Err(WorkflowInteractionError::NotFound(status)) if !lacks_namespace(&status) => Ok(None),
            described => Ok(Some(described?)),
        }
    }

    /// Waits for the session's workflow to end, through any outage. Gives nothing if Temporal has none.
    pub(crate) async fn result(&self, of: &WorkflowId) -> Result<Option<RunResult>, Fault> {
        let handle = self.client.get_workflow_handle::<TaskWorkflow>(&of.workflow);
        let ended = || async {
            match handle.get_result(Default::default()).await {
                Err(WorkflowGetResultError::Rpc(status)) => Err(status),
                Err(WorkflowGetResultError::NotFound(status)) if lacks_namespace(&status) => Err(status),
                ended => Ok(ended),
            }
        };
        match retry_outages(ended).await? {
            Ok(result) => Ok(Some(result)),
            Err(WorkflowGetResultError::NotFound(_)) => Ok(None),
            Err(WorkflowGetResultError::Failed(failure)) => {
                let causes = std::iter::successors(Some(failure.failure()), |failure| failure.cause.as_deref());
                Err(format!("the fleet gave it up: {}", causes.last().map_or("", |cause| &cause.message)).into())
            }
            Err(other) => Err(format!("Temporal says: {other}").into()),
        }
    }

    /// How far the session's workflow is, if it is running.
    pub(crate) async fn progress(&self, of: &WorkflowId) -> Result<Option<Progress>, TemporalError> {
        let running = self.describe(of).await?.filter(|last| last.status() == WorkflowExecutionStatus::Running);
        let Some(described) = running else { return Ok(None) };
        let progress = described.into_raw().pending_activities.pop().map(|activity| Progress {
            worker: activity.last_started_time.map(|_| activity.last_worker_identity),
            attempt: activity.attempt,
            last_failure: activity.last_failure.map(|failure| failure.message),
        });
        Ok(Some(progress.unwrap_or_default()))
    }

    /// The tasks that are running or waiting for a worker, newest first.
    pub(crate) async fn running_tasks(&self, limit: usize) -> Result<Vec<SessionId>, Fault> {
        let kind = TaskWorkflow::run.name().to_owned();
        let query =
            format!("WorkflowType='{kind}' AND ExecutionStatus='Running' AND WorkflowId STARTS_WITH '{TASK_PREFIX}'");
        let found = self.client.list_workflows(query, Default::default()).take(limit);
        Ok(found.map_ok(|workflow| workflow.id().trim_start_matches(TASK_PREFIX).into()).try_collect().await?)
    }

    /// The signals of one run as they come, through any outage. The first item has those that are
    /// there already, if any.
    pub(crate) fn signals(&self, run: WorkflowExecutionInfo) -> BoxStream<'static, Vec<Signal>> {
        let handle = temporalio_client::WorkflowHandle::<_, UntypedWorkflow>::new(self.client.clone(), run);
        let from_the_start = move |follow: bool| {
            let history = handle.fetch_history(WorkflowFetchHistoryOptions::builder().wait_new_event(follow).build());
            let pages = history.take_while(|event| std::future::ready(event.is_ok())).ready_chunks(EVENTS_AT_ONCE);
            let pause = async move {
                if follow {
                    tokio::time::sleep(OUTAGE_PAUSE).await;
                }
                pages
            };
            stream::once(pause).flatten()
        };
        // Temporal limits long polls, and parents that await children may have them all. So a plain
        // read comes before each, and a short run needs none.
        let reads = stream::iter([false, true]).cycle();
        let mut seen = 0;
        let fresh = reads.flat_map(from_the_start).map(move |events| {
            let is_fresh = |event: &HistoryEvent| {
                let before = seen;
                seen = seen.max(event.event_id);
                seen > before
            };
            events.into_iter().flatten().filter(is_fresh).filter_map(signal_in).collect()
        });
        fresh.boxed()
    }
}

fn signal_in(event: HistoryEvent) -> Option<Signal> {
    let Attributes::WorkflowExecutionSignaledEventAttributes(signal) = event.attributes? else { return None };
    decode(signal.input.as_ref().filter(|_| signal.signal_name == "letter"))
}

fn decode<T: serde::de::DeserializeOwned>(input: Option<&Payloads>) -> Option<T> {
    serde_json::from_slice(&input?.payloads.first()?.data).ok()
}
