//! How troupe holds up with very many sessions, and beside a greedy neighbour.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use troupe_lab::{Reply, Sdk, script};

use crate::subject::{Cost, Subject, finish, names, provider, reading_step, server};
use crate::{Figures, percentile};

const CHURN_BATCH: usize = 100;
/// Longer than an idle agent stays loaded.
const SETTLE: Duration = Duration::from_secs(30);
const PROBES: usize = 300;
/// Twenty tokens a second for each agent.
const TOKEN_PAUSE: Duration = Duration::from_millis(50);

/// Short sessions, a hundred at a time.
pub(crate) fn churn(subject: &Subject, count: usize) -> Result<Figures> {
    let provider = provider();
    let world = subject.world(&provider, 0);
    let sdk = server(&world);
    let before = Cost::of(sdk.id())?;
    for batch in names("short", count).chunks(CHURN_BATCH) {
        batch.iter().for_each(|session| _ = sdk.send_prompt(session, &script("short", [Reply::text("done")])));
        finish(&sdk, batch, "done")?;
        sdk.forget_all();
    }
    let done = Cost::of(sdk.id())?;
    std::thread::sleep(SETTLE);
    let after = Cost::of(sdk.id())?;
    let newest = sdk.call("session/list", json!({"limit": 20}));
    let listing = after.at.elapsed();
    ensure!(newest["sessions"].as_array().map(Vec::len) == Some(count.min(20)), "the listing is wrong: {newest}");
    Ok(vec![
        ("sessions a second", count as f64 / (done.at - before.at).as_secs_f64()),
        ("memory at the start, MB", before.resident_mb),
        ("peak memory, MB", after.peak_mb),
        ("memory 30 s after the end, MB", after.resident_mb),
        ("listing the newest 20, ms", listing.as_secs_f64() * 1e3),
    ])
}

/// The time from a new session's prompt to its first chunk: alone, among agents that stream at a
/// model's pace, and with one more that prints 1 GB and edits a file of 200 MB.
pub(crate) fn latency(subject: &Subject, agents: usize) -> Result<Figures> {
    let provider = provider();
    let world = subject.world(&provider, 1000);
    world.write("big.txt", ["needle\n".to_owned(), "a line of hay, and nothing but hay\n".repeat(6_000_000)].concat());
    let sdk = server(&world);
    let alone = probe(&sdk, "alone", |taken| taken < PROBES);

    for session in names("busy", agents) {
        // One by one, so that their steps do not all end at the same moment.
        sdk.prompt(&session, &script("busy", [reading_step().paced(TOKEN_PAUSE).times(1000)]));
    }
    provider.wait_until("all agents to be under way", |traffic| traffic.attempts("busy", 1) == agents);
    let among = probe(&sdk, "among", |taken| taken < PROBES);

    let edit = json!({"file_path": "big.txt", "old_string": "needle", "new_string": "thread"});
    let read = Reply::call("read", json!({"file_path": "big.txt", "limit": 1}));
    let steps = [Reply::bash("yes | head -c 1000000000"), read, Reply::call("edit", edit), Reply::text("done")];
    sdk.prompt("greedy", &script("greedy", steps));
    let beside = probe(&sdk, "beside", |taken| taken == 0 || provider.attempts("greedy", 3) == 0);
    finish(&sdk, &["greedy".to_owned()], "done")?;
    ensure!(world.read("big.txt").starts_with("thread\n"), "the edit was not made");
    let logged = sdk.events("greedy").iter().map(|event| event.to_string().len()).sum::<usize>();
    Ok(vec![
        ("alone, median, ms", percentile(alone, 0.5)),
        ("among the others, median, ms", percentile(among.clone(), 0.5)),
        ("among the others, p99, ms", percentile(among, 0.99)),
        ("with the greedy one too, p99, ms", percentile(beside, 0.99)),
        ("the greedy one's log, KB", logged as f64 / 1024.0),
    ])
}

fn probe(sdk: &Sdk, name: &str, go_on: impl Fn(usize) -> bool) -> Vec<f64> {
    let mut delays = Vec::new();
    while go_on(delays.len()) {
        let (session, sent) = (format!("{name}-{}", delays.len()), Instant::now());
        sdk.send_prompt(&session, &script("probe", [Reply::text("here")]));
        delays.push((sdk.wait("a first chunk", |heard| heard.first_chunk(&session)) - sent).as_secs_f64() * 1e3);
        sdk.wait_turns(&session, 1);
    }
    delays
}
