//! Benchmarks within one process: the kernel's primitives, and steps a second with the scripted model.
//!
//! `cargo bench --bench inside`; put `taskset -c 0` in front to see one core.

use std::time::{Duration, Instant};

use serde_json::json;
use troupe::kernel::{Actor, Kernel, Next, Spec, Waterfall};
use troupe::messages::log::Draft;
use troupe::testing::{self, Reply, ScriptedModel};
use troupe::{Ctx, Fault};

/// As in the binary.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const ROUNDS: u32 = 50_000;
const AGENTS: usize = 200;
const STEPS: usize = 50;

struct Echo;

impl Actor for Echo {
    type Message = troupe::kernel::Reply<()>;

    fn handle(&mut self, reply: Self::Message) {
        let _ = reply.send(());
    }
}

struct Passed(u32);

impl Waterfall for Passed {
    const NAME: &'static str = "bench/passed";
    type Output = u32;
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Fault> {
    let kernel = Kernel::builder().start()?;
    kernel.root().run(Spec::new("bench").spread(), primitives).await??;
    kernel.shutdown().await;
    steps().await
}

async fn time(name: &str, mut once: impl AsyncFnMut() -> Result<(), Fault>) -> Result<(), Fault> {
    let started = Instant::now();
    for _ in 0..ROUNDS {
        once().await?;
    }
    println!("{name:<40}{:8.2} µs", (started.elapsed() / ROUNDS).as_secs_f64() * 1e6);
    Ok(())
}

async fn primitives(ctx: Ctx) -> Result<(), Fault> {
    time("spawn, run and stop a cell", async || Ok(ctx.run("child", |_| async {}).await?)).await?;
    let near = ctx.spawn("near", |_| async { Ok(Echo) });
    time("round trip on one arbiter", async || Ok(near.ask(|reply| reply).await?)).await?;
    let far = ctx.spawn(Spec::new("far").spread(), |_| async { Ok(Echo) });
    if far.cell().tree().arbiter != ctx.cell().tree().arbiter {
        time("round trip across arbiters", async || Ok(far.ask(|reply| reply).await?)).await?;
    }
    for _ in 0..5 {
        let owner = ctx.supervisor("listener", |_| async { Ok(()) });
        owner.around(|Passed(count), next: Next<Passed>| async move { next.run(Passed(count + 1)).await });
    }
    time("waterfall of 5 listeners", async || {
        assert_eq!(ctx.waterfall(Passed(0), |Passed(count)| async move { Ok(count) }).await?, 5);
        Ok(())
    })
    .await
}

/// The whole base profile with its log on disk, so that only the model and its socket are left out.
async fn steps() -> Result<(), Fault> {
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    for step in 0..STEPS {
        std::fs::write(scratch.path().join(format!("{step}.txt")), "sixty-odd bytes of ordinary words\n".repeat(60))?;
    }
    let model = ScriptedModel::from_fn(|request| match request.history.len() / 2 {
        step if step < STEPS => {
            Reply::say("word ".repeat(50)).and_call("read", json!({"file_path": format!("{step}.txt")})).chunks(25)
        }
        _ => Reply::say("done"),
    });
    let on_disk = troupe::Troupe::builder().env_clear().workspace(scratch.path()).home(scratch.path().join(".home"));
    for (name, builder) in
        [("on disk", on_disk.scripted(model.clone())), ("in memory", testing::builder(scratch.path(), model))]
    {
        let troupe = builder.start().await?;
        let started = Instant::now();
        let work = (0..AGENTS).map(|_| async { troupe.agent().create().await?.ask("Read them all.").await });
        let answers = futures::future::try_join_all(work).await?;
        assert_eq!(answers, ["done"; AGENTS]);
        println!("{:<40}{:8.0} a second", format!("steps, log {name}"), rate(AGENTS * STEPS, started.elapsed()));

        let agent = troupe.agent().create().await?.load().await?;
        let (session, label) = (agent.session(), format!("append, log {name}"));
        let note = || Draft::raw("bench/note", &json!({"text": "a short note"}));
        let appends = move |_| async move { time(&label, async || Ok(session.append(note()).await.map(drop)?)).await };
        agent.ctx().run("bench", appends).await??;
        troupe.shutdown().await;
    }
    Ok(())
}

fn rate(count: usize, time: Duration) -> f64 {
    count as f64 / time.as_secs_f64()
}
