//! Closing the jobs that a log shows as running though the actor that owned them has stopped.

use std::collections::HashSet;

use troupe_kernel::Fault;
use troupe_messages::agent::Agent;
use troupe_messages::content::{Message, Source};
use troupe_messages::session::{Durability, State};

use super::records::{COMMAND, Detached, Registered, Settled, UNFOLLOWED};
use super::{JOB_VARIABLE, NOTICE_KIND};

/// How often the sweep is repeated while it still finds processes, which may be forking.
const SWEEPS: usize = 20;

/// No job outlives its agent's scope.
pub(super) async fn after_agent_stopped(agent: &Agent) -> Result<(), Fault> {
    let (lost, detached) = open_jobs(&agent.session().state());
    close(agent, lost, &detached, "the harness or the agent").await
}

/// A command in the foreground belongs to its call, and so outlives the agent's `jobs`.
pub(super) async fn after_jobs_stopped(agent: &Agent) -> Result<(), Fault> {
    // It brings the state up to date with what the last life had queued.
    agent.session().append_all(Durability::Buffered, Vec::new()).await?;
    let (mut lost, detached) = open_jobs(&agent.session().state());
    lost.retain(|job| job.kind != COMMAND || detached.contains(&job.job_id));
    close(agent, lost, &detached, "its supervisor").await
}

async fn close(agent: &Agent, lost: Vec<Registered>, detached: &HashSet<String>, owner: &str) -> Result<(), Fault> {
    if lost.is_empty() {
        return Ok(());
    }
    let marks: HashSet<_> = lost.iter().map(|job| format!("{JOB_VARIABLE}={}", job.job_id).into_bytes()).collect();
    tokio::task::spawn_blocking(move || (0..SWEEPS).all(|_| kill_marked(&marks) > 0)).await?;
    // The model has the result of a call for the others.
    for job in lost.iter().filter(|job| detached.contains(&job.job_id)) {
        let Registered { job_id, kind, label, .. } = job;
        let text =
            format!("Background job {job_id} ({kind}: {label}) ended when {owner} stopped, and its output is lost.");
        agent.inject(Message::notice(Source::new(NOTICE_KIND), text).with_id(format!("{job_id}-ended"))).await?;
    }
    let killed = format!("{owner} stopped while it ran");
    let settled = lost.into_iter().map(|job| {
        let only_followed = job.kind != COMMAND && !detached.contains(&job.job_id);
        Settled::lost(job, if only_followed { UNFOLLOWED } else { &killed }).into()
    });
    agent.session().append_all(Durability::Buffered, settled.collect()).await?;
    Ok(())
}

/// The open jobs, and the ids of the jobs that went on after their calls.
fn open_jobs(state: &State) -> (Vec<Registered>, HashSet<String>) {
    // Counting spares the usual case, in which none is open, from parsing them all.
    if state.own_from == 0 && state.events::<Registered>().len() == state.events::<Settled>().len() {
        return Default::default();
    }
    let settled: HashSet<_> = state.own::<Settled>().map(|settled| settled.job.job_id).collect();
    let lost = state.own::<Registered>().filter(|job| !settled.contains(&job.job_id));
    (lost.collect(), state.own::<Detached>().map(|detached| detached.job_id).collect())
}

/// Kills the processes that have one of `marks` in their environment, and counts them.
///
/// Keepers normally leave none. This is for when they were killed along with the harness.
#[cfg(target_os = "linux")]
fn kill_marked(marks: &HashSet<Vec<u8>>) -> usize {
    use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

    let kill = |entry: std::fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        // Opened first, so that the signal cannot reach a later process with the same number.
        let process = pidfd_open(pid, PidfdFlags::empty()).ok().filter(|_| pid != rustix::process::getpid())?;
        let environment = std::fs::read(entry.path().join("environ")).ok()?;
        environment.split(|byte| *byte == 0).find(|variable| marks.contains(*variable))?;
        pidfd_send_signal(process, Signal::KILL).ok()
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(kill).count()
}

/// Elsewhere there is no `/proc` to find them by.
#[cfg(not(target_os = "linux"))]
fn kill_marked(_: &HashSet<Vec<u8>>) -> usize {
    0
}
