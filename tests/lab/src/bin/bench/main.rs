//! Measures what a harness itself costs, against a model on loopback that takes no time.
//! `benches/run` builds and starts it; docs/performance.md explains the figures.

mod compared;
mod floor;
mod scale;
mod subject;
mod tour;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use subject::Subject;

/// Named measurements, in the order that they are printed.
type Figures = Vec<(&'static str, f64)>;

#[derive(Parser)]
#[command(about = "Measures troupe, beside dsh and a bare loop")]
struct Options {
    /// Default: those that are compared with dsh.
    workloads: Vec<Workload>,
    /// Multiplies the number of agents or steps.
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    #[arg(long, default_value = "target/release/troupe")]
    troupe: PathBuf,
    /// dsh's runtime binary, to measure as well.
    #[arg(long)]
    dsh: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Workload {
    OneShot,
    Swarm,
    Live,
    Long,
    FanOut,
    /// The same requests, reads and syncs with no harness.
    Floor,
    /// Memory and listing after 100,000 short sessions.
    Churn,
    /// The delay to one more agent's first token while 1,000 run.
    Latency,
    /// Measures nothing: it shows `scripts/link/record` which code is in common use.
    Tour,
}

fn main() -> Result<()> {
    if let Some(job) = std::env::var_os(floor::JOB_VARIABLE) {
        return floor::serve(&job);
    }
    let options = Options::parse();
    ensure!(options.troupe.exists(), "{} is missing; run benches/run, which builds it", options.troupe.display());
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    use Workload::*;
    let usual = [OneShot, Swarm, Live, Long, FanOut];
    let troupe = Subject::Troupe(options.troupe);
    let dsh = options.dsh.map(Subject::Dsh);
    let scaled = |count: usize| ((count as f64 * options.scale) as usize).max(1);
    println!("{:<44}{:>12}{:>12}{:>12}", "", "troupe", "dsh", "dsh/troupe");
    for workload in if options.workloads.is_empty() { &usual[..] } else { &options.workloads } {
        let measure = |subject| match workload {
            OneShot => compared::one_shot(subject),
            Swarm => compared::swarm(subject, scaled(200)),
            Live => compared::live(subject, scaled(1000)),
            Long => compared::long(subject, scaled(300)),
            FanOut => compared::fan_out(subject, scaled(200)),
            Floor => floor::measure(subject, scaled(200), scaled(300)),
            Churn => scale::churn(subject, scaled(100_000)),
            Latency => scale::latency(subject, scaled(1000)),
            Tour => tour::take(subject),
        };
        let ours = measure(&troupe)?;
        let theirs =
            dsh.as_ref().filter(|_| !matches!(workload, Floor | Churn | Latency | Tour)).map(measure).transpose()?;
        for (row, (name, value)) in ours.into_iter().enumerate() {
            let beside = theirs.as_ref().map(|theirs| format!("{:12.2}{:11.1}x", theirs[row].1, theirs[row].1 / value));
            println!("{:<44}{value:12.2}{}", format!("{workload:?}: {name}"), beside.unwrap_or_default());
        }
    }
    Ok(())
}

/// The value that this share of `samples` does not exceed.
fn percentile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() as f64 * share).ceil() as usize).saturating_sub(1)]
}
