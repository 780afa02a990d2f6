//! `troupe cluster`: running a worker, and giving the fleet tasks.

mod client;
mod outcome;
mod submit;
mod watch;

use std::io::Write;
use std::num::NonZeroU16;
use std::time::Duration;

use futures::future::BoxFuture;
use serde_json::json;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::fleet::Notes;
use troupe_messages::frontend::complain;
use troupe_messages::policy::Verdict;
use troupe_messages::session::Query;
use troupe_messages::store::Store;

use self::client::Client;
use self::submit::{Limits, Submit};
use crate::worker::{Settings, Worker};

/// The commands of `troupe cluster` that concern a fleet.
#[derive(clap::Subcommand)]
#[non_exhaustive]
pub enum Command {
    /// Run agents from a task queue until SIGTERM, then hand them to other workers
    Worker(WorkerFlags),
    /// Give the fleet a prompt or a workflow, and print the task's id
    Submit(Box<Submit>),
    /// Show one task, or list those that are running
    Status {
        /// The task
        id: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Follow a task to its end. The answer goes to stdout, and progress to stderr
    #[command(after_help = watch::EXIT_CODES)]
    Watch {
        /// The task
        id: String,
        /// Write its events to stdout, one JSON object a line, instead of the answer
        #[arg(long)]
        json: bool,
    },
    /// Stop a task and all of its agents
    Cancel {
        /// The task
        id: String,
    },
    /// Give a task another prompt, whether or not it is still running
    Send {
        /// The task
        id: String,
        /// The prompt. Without one, or with `-`, it is read from stdin
        prompt: Vec<String>,
        /// Have it read at the next step, and not after the present turn
        #[arg(long)]
        steer: bool,
    },
    /// Let a call that waits for approval run once
    Approve(Answer),
    /// Refuse a call that waits for approval
    Reject(Answer),
    /// Continue a task that a budget or an error cut short, or any stored session
    Resume {
        /// The task
        id: String,
        /// Its new limits, as totals
        #[command(flatten)]
        limits: Limits,
    },
}

/// Names a request for approval.
#[derive(clap::Args)]
pub struct Answer {
    /// The task
    id: String,
    /// The request, as `status` and `watch` show it
    ask: String,
}

/// The settings of the row `cluster-worker`.
#[derive(clap::Args)]
pub struct WorkerFlags {
    /// The task queue to take work from [default: troupe]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    queue: Option<String>,
    /// How many agents work here at once; one that waits does not count [default: 64]
    #[arg(long, value_name = "N")]
    slots: Option<NonZeroU16>,
    /// What logs and `status` call this worker [default: PID@HOST]
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// How long steps that are under way have to end after SIGTERM [default: 25s]
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    drain_timeout: Option<u64>,
    /// How long a request for approval waits before it is denied [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    approval_timeout: Option<u64>,
}

/// A time above zero, such as `90s` or `1h 30m`. A bare number is seconds.
fn milliseconds(text: &str) -> Result<u64, &'static str> {
    let bare = || Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let time = bare().or_else(|| humantime::parse_duration(text).ok());
    let count = time.and_then(|time| u64::try_from(time.as_millis()).ok());
    count.filter(|count| *count > 0).ok_or("give a time above zero, such as 90s, 10m or 2h")
}

impl Command {
    /// The patch that the profile needs for this command, if any.
    pub fn patch(&self) -> Option<String> {
        let Self::Worker(WorkerFlags { queue, slots, name, drain_timeout, approval_timeout }) = self else {
            return None;
        };
        let mut config = json!({
            "queue": queue,
            "slots": slots,
            "name": name,
            "drainTimeoutMs": drain_timeout,
            "approvalTimeoutMs": approval_timeout,
        });
        config.as_object_mut()?.retain(|_, value| !value.is_null());
        Some(json!([{"insert": [{"id": Settings::NAME, "name": Settings::NAME, "config": config}]}]).to_string())
    }

    /// Runs it in a booted profile, and gives the exit code. `signal` completes at a SIGINT or SIGTERM.
    pub async fn run(self, ctx: &Ctx, signal: BoxFuture<'static, i32>) -> u8 {
        troupe_messages::frontend::run_app(ctx, signal, move |ctx, stop| async move {
            if let Self::Worker(_) = self {
                return work(&*ctx.service::<Worker>()?, stop).await;
            }
            tokio::select! {
                done = self.ask_the_fleet(ctx) => done,
                signal = stop => Ok(troupe_messages::frontend::signalled(signal)),
            }
        })
        .await
    }

    async fn ask_the_fleet(self, ctx: Ctx) -> Result<u8, Fault> {
        let client = Client::connect(ctx).await?;
        match self {
            Self::Worker(_) => {}
            Self::Submit(submit) => return client.submit(*submit).await,
            Self::Watch { id, json } => return client.watch(&client.task(&id).await?, json).await,
            Self::Status { id: Some(id), json } => client.status(&client.task(&id).await?, json).await?,
            Self::Status { id: None, json } => client.list(json).await?,
            Self::Cancel { id } => client.cancel(&client.task(&id).await?).await?,
            Self::Send { id, prompt, steer } => client.send(&client.task(&id).await?, prompt, steer).await?,
            Self::Approve(Answer { id, ask }) => {
                client.answer(&client.task(&id).await?, &ask, Verdict::AllowedOnce).await?
            }
            Self::Reject(Answer { id, ask }) => {
                client.answer(&client.task(&id).await?, &ask, Verdict::Rejected).await?
            }
            Self::Resume { id, limits } => client.resume(&client.task(&id).await?, &limits).await?,
        }
        Ok(0)
    }
}

async fn work(worker: &Worker, stop: impl Future<Output = i32>) -> Result<u8, Fault> {
    let Worker { name, settings, link, .. } = worker;
    complain(&format!("worker {name} has {} slots for the queue {} at {}", settings.slots, settings.queue, link.place));
    worker.failed.run_until_cancelled(stop).await;
    complain("draining: agents move to other workers as their steps end");
    worker.drain().await;
    Ok(worker.failed.is_cancelled().into())
}

/// Refuses a store that other machines cannot use, or that cannot be reached.
pub(crate) async fn check_store(ctx: &Ctx) -> Result<(), Fault> {
    let store = ctx.await_service::<dyn Store>().await?;
    if !store.is_shared() {
        return Err("a fleet keeps its logs in PostgreSQL; enable the row `session-persistence-postgres`".into());
    }
    let mut nothing = Query::default();
    nothing.limit = Some(0);
    store.list(nothing).await?;
    Ok(ctx.await_service::<dyn Notes>().await.map(drop)?)
}

/// A line on standard output. A reader that has had enough, such as `head`, is no error.
fn print(line: impl std::fmt::Display) -> Result<(), Fault> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write to standard output: {error}").into())
        }
        _ => Ok(()),
    }
}
