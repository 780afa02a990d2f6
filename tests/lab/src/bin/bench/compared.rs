//! The workloads that run alike on troupe and on dsh. Each checks that its work was done.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use troupe_lab::{Reply, script};

use crate::subject::{Cost, Subject, finish, names, provider, reader, server};
use crate::{Figures, percentile};

pub(crate) const SWARM_STEPS: usize = 10;
pub(crate) const ONE_SHOT_RUNS: usize = 9;

pub(crate) fn one_shot_task() -> String {
    script("shot", [Reply::bash("echo $((40 + 2))"), Reply::text("$RESULT")])
}

/// A whole headless process with one sandboxed command.
pub(crate) fn one_shot(subject: &Subject) -> Result<Figures> {
    let provider = provider();
    let world = subject.world(&provider, 0);
    let headless = world.profile("headless");
    let (mut walls, mut peaks) = (Vec::new(), Vec::new());
    // The first run warms the page cache and makes the home.
    for _ in 0..=ONE_SHOT_RUNS {
        let mut timed = world.program("time");
        timed.args(["--format", "%M"]).arg(headless.get_program()).args(headless.get_args()).arg(one_shot_task());
        let started = Instant::now();
        let output = timed.output().context("cannot run GNU time; install the package `time`")?;
        walls.push(started.elapsed().as_secs_f64() * 1e3);
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.stdout.starts_with(b"42"), "the command did not run: {stderr}");
        peaks.push(stderr.lines().last().unwrap_or_default().parse::<f64>()? / 1024.0);
    }
    Ok(vec![
        ("wall, ms", percentile(walls.split_off(1), 0.5)),
        ("peak memory, MB", percentile(peaks.split_off(1), 0.5)),
    ])
}

/// Many sessions at once, of ten steps each.
pub(crate) fn swarm(subject: &Subject, count: usize) -> Result<Figures> {
    let provider = provider();
    let world = subject.world(&provider, SWARM_STEPS);
    let (sdk, sessions) = (server(&world), names("swarm", count));
    let before = Cost::of(sdk.id())?;
    sessions.iter().for_each(|session| _ = sdk.send_prompt(session, &reader("swarm", SWARM_STEPS - 1)));
    finish(&sdk, &sessions, "row 29 of file 0008")?;
    let after = Cost::of(sdk.id())?;
    Ok(vec![("CPU a step, ms", (after.cpu_ms - before.cpu_ms) / (count * SWARM_STEPS) as f64)])
}

/// Many sessions, all in the middle of a stream.
pub(crate) fn live(subject: &Subject, count: usize) -> Result<Figures> {
    let provider = provider();
    let world = subject.world(&provider, 0);
    let (sdk, sessions) = (server(&world), names("live", count));
    let before = Cost::of(sdk.id())?;
    let task = script("live", [Reply::text("the end").filler(50).held("all")]);
    sessions.iter().for_each(|session| _ = sdk.send_prompt(session, &task));
    (1..=count).for_each(|held| provider.wait_until("another stream", |traffic| traffic.held >= held));
    provider.open("all");
    finish(&sdk, &sessions, "the end")?;
    let peak = Cost::of(sdk.id())?.peak_mb;
    Ok(vec![("memory an agent, KB", (peak - before.peak_mb) * 1024.0 / count as f64), ("peak memory, MB", peak)])
}

/// One long session, and then a new process that resumes it and takes a turn.
pub(crate) fn long(subject: &Subject, steps: usize) -> Result<Figures> {
    let provider = provider();
    let world = subject.world(&provider, steps);
    let (sdk, session) = (server(&world), names("long", 1));
    let before = Cost::of(sdk.id())?;
    sdk.prompt(&session[0], &reader("long", steps));
    finish(&sdk, &session, &format!("row 29 of file {:04}", steps - 1))?;
    let cpu = Cost::of(sdk.id())?.cpu_ms - before.cpu_ms;
    sdk.shutdown();

    let sdk = server(&world);
    let started = Instant::now();
    sdk.call("session/resume", json!({"sessionId": session[0]}));
    sdk.send_prompt(&session[0], &script("again", [Reply::text("once more")]));
    finish(&sdk, &session, "once more")?;
    Ok(vec![("CPU a step, ms", cpu / steps as f64), ("resume, ms", started.elapsed().as_secs_f64() * 1e3)])
}

/// One workflow that runs many children of three steps.
pub(crate) fn fan_out(subject: &Subject, count: usize) -> Result<Figures> {
    let provider = provider();
    let world = subject.world(&provider, 2);
    let source = "const all = await parallel(Array(args.count).fill(() => agent(args.task)));
                  return `${all.filter(text => text?.includes('file 0001')).length} answered`";
    let meta = json!({"name": "fan-out", "description": "Read files side by side"});
    let arguments = json!({"script": source, "meta": meta, "args": {"count": count, "task": reader("child", 2)}});
    let (sdk, session) = (server(&world), names("root", 1));
    let before = Cost::of(sdk.id())?;
    sdk.prompt(&session[0], &script("root", [Reply::call("workflow", arguments), Reply::text("$RESULT")]));
    (1..=count).for_each(|done| provider.wait_until("another child", |traffic| traffic.answers("child", 2) >= done));
    finish(&sdk, &session, &format!("{count} answered"))?;
    Ok(vec![("CPU a child, ms", (Cost::of(sdk.id())?.cpu_ms - before.cpu_ms) / count as f64)])
}
