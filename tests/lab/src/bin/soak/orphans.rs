//! Finds the processes that a dead harness has left behind.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};

/// They are killed by others, which takes a moment.
const GRACE: Duration = Duration::from_secs(10);

/// Gives the command lines of the processes that stay in the job's own `workspace`, and kills them.
pub(crate) fn end_survivors(workspace: &Path) -> Result<Vec<String>> {
    let began = Instant::now();
    loop {
        let processes = fs::read_dir("/proc").context("the soak looks for orphans in Linux's /proc")?.flatten();
        let inside = processes.filter(|it| fs::read_link(it.path().join("cwd")).is_ok_and(|cwd| cwd == workspace));
        let survivors: Vec<_> = inside.filter_map(|it| Pid::from_raw(it.file_name().to_str()?.parse().ok()?)).collect();
        if survivors.is_empty() || began.elapsed() > GRACE {
            return Ok(survivors.into_iter().map(end).collect());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn end(process: Pid) -> String {
    let command = fs::read_to_string(format!("/proc/{process}/cmdline")).unwrap_or_default();
    let _ = kill_process(process, Signal::KILL);
    command.replace('\0', " ")
}
