//! Kills the real binary at random moments, resumes it, and counts what was lost, repeated or left
//! running. docs/recovery.md explains the figures.

mod audit;
mod job;
mod orphans;
mod round;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;

use audit::{Harm, Tally};
use round::Round;

#[derive(Parser)]
#[command(about = "Kills troupe again and again while it works, and checks that nothing suffers")]
struct Options {
    #[arg(long, default_value_t = 1000)]
    kills: usize,
    /// Fixes the delays and the ways to resume. Where each kill lands also depends on the machine.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, default_value = "target/release/troupe")]
    troupe: PathBuf,
    /// Removes the files of a job even if it came to harm.
    #[arg(long)]
    discard: bool,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    ensure!(options.troupe.exists(), "{} is missing; run `cargo build --release`", options.troupe.display());
    let (began, mut random, mut tally) = (Instant::now(), fastrand::Rng::with_seed(options.seed), Tally::default());

    // The first job is left alone. It sets the scale of the delays, so that kills land all over a job.
    Round::new(&options, &mut random).run(0, Duration::ZERO, &mut tally)?;
    let mut longest_life = began.elapsed() / 3;
    while tally.kills < options.kills {
        let before = tally.kills;
        Round::new(&options, &mut random).run(options.kills - tally.kills, longest_life, &mut tally)?;
        if tally.kills == before {
            longest_life = longest_life * 3 / 4; // The machine has become faster.
        }
    }

    println!("{} kills in {} jobs, in {:.0?} (seed {})", tally.kills, tally.jobs, began.elapsed(), options.seed);
    for (name, harm) in [("losses", Harm::Loss), ("repeats", Harm::Repeat), ("orphans", Harm::Orphan)] {
        println!("{name:<8} {}", tally.harms.iter().filter(|found| **found == harm).count());
    }
    println!(
        "{} replies, of which {} were sent but not yet logged at a kill, and so asked for again",
        tally.replies, tally.unlogged
    );
    println!(
        "{} commands, of which {} were caught by a kill, and reported as of unknown outcome",
        tally.commands, tally.in_doubt
    );
    Ok(if tally.harms.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
