//! The programs under measurement, and what the kernel says that they cost.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use troupe_lab::{Provider, Reply, Sdk, World, script};

/// Rows for work that troupe does not do: a title request, uploads and telemetry.
const DSH_EXTRAS: [&str; 4] =
    ["session-title-llm", "session-log-deepseek", "plugin-package-inventory-deepseek", "session-telemetry-otel"];

pub(crate) enum Subject {
    Troupe(PathBuf),
    Dsh(PathBuf),
}

impl Subject {
    /// A world with default settings and `files` text files of 2 KB, named by number.
    pub(crate) fn world(&self, provider: &Provider, files: usize) -> World {
        let (Self::Troupe(binary) | Self::Dsh(binary)) = self;
        let mut world = World::new(binary, provider);
        if let Self::Dsh(_) = self {
            let home = world.home();
            world.set_env("DSH_HOME", home).set_env("DSH_TELEMETRY_MODE", "DISABLED");
            world.patch(json!(DSH_EXTRAS.map(|id| json!({"id": id, "disabled": true}))).to_string());
        }
        for file in 0..files {
            let line = |line| format!("row {line:02} of file {file:04} holds sixty-odd bytes of ordinary words\n");
            world.write(format!("{file}.txt"), (0..30).map(line).collect::<String>());
        }
        world
    }
}

/// A provider that keeps counts but no requests.
pub(crate) fn provider() -> Provider {
    let provider = Provider::start();
    provider.forget_requests();
    provider
}

pub(crate) fn server(world: &World) -> Sdk {
    let sdk = world.sdk();
    sdk.forget_chunks();
    sdk
}

/// The step that most workloads repeat: 50 chunks, and a read of the file with the step's number.
pub(crate) fn reading_step() -> Reply {
    Reply::call("read", json!({"file_path": "$STEP.txt"})).filler(50)
}

/// That many such steps, and then an answer that quotes the last file.
pub(crate) fn reader(name: &str, steps: usize) -> String {
    script(name, [reading_step().times(steps), Reply::text("$RESULT")])
}

pub(crate) fn names(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|n| format!("{prefix}-{n}")).collect()
}

/// Waits for each session's first turn, which must have completed with `words` in its last reply.
pub(crate) fn finish(sdk: &Sdk, sessions: &[String], words: &str) -> Result<()> {
    for session in sessions {
        // One wait for each event, so that a slow subject runs out of patience only if it stalls.
        let mut seen = 0;
        while sdk.wait("progress", |heard| {
            let fresh = &heard.events(session)[seen..];
            seen += fresh.len();
            (!fresh.is_empty()).then(|| fresh.iter().all(|event| event["type"] != "turn/end"))
        }) {}
        let answered = sdk.wait("the answer", |heard| {
            let reply = heard.events(session).iter().rfind(|event| event["type"] == "assistant/message");
            Some(reply.is_some_and(|reply| reply["data"]["message"].to_string().contains(words)))
        });
        ensure!(
            sdk.wait_turns(session, 1) == ["completed"] && answered,
            "{session} did not do its work\n{}",
            sdk.stderr()
        );
    }
    Ok(())
}

/// A process so far. CPU includes the children that it has reaped.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    pub(crate) at: Instant,
    pub(crate) cpu_ms: f64,
    pub(crate) resident_mb: f64,
    pub(crate) peak_mb: f64,
}

impl Cost {
    pub(crate) fn of(process: u32) -> Result<Self> {
        let read = |file| std::fs::read_to_string(format!("/proc/{process}/{file}"));
        let (stat, status) = (read("stat")?, read("status")?);
        let times = stat.rsplit(')').next().unwrap_or_default().split_whitespace().skip(11).take(4);
        let ticks: f64 = times.map(str::parse::<f64>).sum::<Result<_, _>>()?;
        let megabytes = |field: &str| -> Result<f64> {
            let value = status.lines().find_map(|line| line.strip_prefix(field)).context("the process has ended")?;
            Ok(value.trim().trim_end_matches(" kB").parse::<f64>()? / 1024.0)
        };
        // Linux reports CPU time in hundredths of a second on every architecture in use.
        Ok(Self {
            at: Instant::now(),
            cpu_ms: ticks * 10.0,
            resident_mb: megabytes("VmRSS:")?,
            peak_mb: megabytes("VmHWM:")?,
        })
    }
}
