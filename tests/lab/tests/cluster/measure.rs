//! The figures of docs/cluster.md. `tests/cluster/run --measure` prints them.

use std::time::{Duration, Instant};

use troupe_lab::{Reply, script};

use crate::fleet::{Fleet, sender};

const AGENTS: usize = 300;

fn spread(mut times: Vec<Duration>) -> String {
    times.sort();
    let (least, median, most) = (times[0], times[times.len() / 2], times[times.len() - 1]);
    format!("median {median:.2?}, from {least:.2?} to {most:.2?} in {} tries", times.len())
}

/// The CPU time of a process, and of its children that run or have been waited for.
fn cpu(process: &str) -> Duration {
    let read = |file: String| std::fs::read_to_string(format!("/proc/{process}/{file}")).unwrap_or_default();
    let stat = read("stat".to_owned());
    let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
    let ticks: u64 = fields.skip(11).take(4).flat_map(str::parse::<u64>).sum();
    let children: Duration = read(format!("task/{process}/children")).split_whitespace().map(cpu).sum();
    // Linux reports hundredths of a second, whatever its own tick is.
    Duration::from_millis(ticks * 10) + children
}

fn cpu_of_parts(fleet: &Fleet) -> [Duration; 3] {
    let server = |file: &str| {
        let text = std::fs::read_to_string(fleet.servers.folder.join(file)).expect("the server runs");
        cpu(text.lines().next().unwrap_or_default())
    };
    let workers = fleet.workers.values().map(|worker| cpu(&worker.id().to_string())).sum();
    [workers, server("postgres/data/postmaster.pid"), server("temporal/pid")]
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn failover_time() {
    for (timeout, tries) in [("2s", 5), ("15s", 3)] {
        let failover = |_| {
            let mut fleet = Fleet::start(&["a", "b"], 1);
            let prompt = script("task", [Reply::text("done").held("never")]);
            fleet.submit(&["--failover-after", timeout, &prompt]);
            // Just after a heartbeat, which is the worst moment.
            let victim = sender(&fleet.provider.request("task", 0));
            let killed = Instant::now();
            fleet.remove(&victim).kill();
            fleet.provider.wait_until("it is asked again", |traffic| traffic.attempts("task", 0) == 2);
            killed.elapsed()
        };
        println!(
            "\nkill to the next request, --failover-after {timeout}: {}",
            spread((0..tries).map(failover).collect())
        );
    }
}

#[test]
#[ignore = "needs the servers of tests/cluster/run"]
fn overhead() {
    let fleet = Fleet::start(&["a", "b", "c"], 16);
    let prompt = script("agent", [Reply::text("ok")]);
    let timed = |command: &mut std::process::Command| {
        let start = Instant::now();
        // With no limit on the wait, since a slow machine is a result too.
        let output = command.output().expect("the binary runs");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        start.elapsed()
    };
    let submit = |flags: &[&str]| timed(fleet.command(&["submit", "--watch", "--queue", &fleet.name]).args(flags));
    let local = |words: &[&str]| timed(fleet.world.command().args(words));
    println!("\none prompt, submit --watch: {}", spread((0..15).map(|_| submit(&[&prompt])).collect()));
    println!("one prompt, headless: {}", spread((0..15).map(|_| local(&["headless", &prompt])).collect()));

    fleet
        .world
        .write("all.js", format!("await pipeline(Array({AGENTS}).fill(args.prompt), (prompt) => agent(prompt))"));
    let args = serde_json::json!({ "prompt": prompt }).to_string();
    let size = || fleet.sql("SELECT pg_database_size(current_database())")[0].parse::<usize>().expect("a number");
    let (size_before, before) = (size(), cpu_of_parts(&fleet));
    let runs: Vec<_> = (0..3).map(|_| submit(&["--workflow", "all.js", "--args", &args])).collect();
    let (after, agents) = (cpu_of_parts(&fleet), runs.len() * AGENTS);
    println!("{AGENTS} agents, three workers: {}", spread(runs));
    for ((part, before), after) in ["workers", "PostgreSQL", "Temporal"].into_iter().zip(before).zip(after) {
        println!("  CPU for each agent, {part}: {:.1?}", (after - before).div_f64(agents as f64));
    }
    println!("  stored for each agent: {} bytes", (size() - size_before) / agents);
    let runs = (0..3).map(|_| local(&["workflow", "run", "all.js", "--args", &args])).collect();
    println!("{AGENTS} agents, one process: {}", spread(runs));
}
