//! What several commands read alike: limits, times, prompts and files.

use std::io::{IsTerminal, Read};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use troupe_kernel::Fault;
use troupe_messages::budget::Budget;
use troupe_text::saved;

const MAX_PROMPT_MIB: u64 = 32;

/// A budget for a task and all of its agents, on whichever workers they run.
#[derive(clap::Args)]
pub struct Limits {
    /// The most that the task and its agents may cost, in US dollars
    #[arg(long, value_name = "USD", value_parser = cost)]
    max_cost: Option<f64>,
    /// The most tokens that they may use, input and output together
    #[arg(long, value_name = "N")]
    max_tokens_total: Option<NonZeroU64>,
    /// The most model requests that they may make
    #[arg(long, value_name = "N")]
    max_steps: Option<NonZeroU64>,
    /// The longest that they may work, such as `90s` or `1h 30m`
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    max_time: Option<u64>,
}

impl Limits {
    /// `stored` with these limits in the place of its own, unless that changes nothing.
    pub(super) fn over(&self, stored: Budget) -> Option<Budget> {
        let mut given = Budget::default();
        given.max_cost = self.max_cost;
        given.max_tokens = self.max_tokens_total.map(u64::from);
        given.max_steps = self.max_steps.map(u64::from);
        given.max_time_ms = self.max_time;
        Some(given.or(&stored)).filter(|budget| *budget != stored)
    }
}

fn cost(text: &str) -> Result<f64, &'static str> {
    match text.trim_start_matches('$').parse::<f64>() {
        Ok(dollars) if dollars.is_normal() && dollars > 0.0 => Ok(dollars),
        _ => Err("give an amount above zero, such as 2.50"),
    }
}

/// A time above zero, such as `90s` or `1h 30m`. A bare number is seconds.
pub(super) fn milliseconds(text: &str) -> Result<u64, &'static str> {
    let bare = || Duration::try_from_secs_f64(text.parse().ok()?).ok();
    let time = bare().or_else(|| humantime::parse_duration(text).ok());
    let count = time.and_then(|time| u64::try_from(time.as_millis()).ok());
    count.filter(|count| *count > 0).ok_or("give a time above zero, such as 90s, 10m or 2h")
}

/// The words, or else standard input.
pub(super) async fn read_prompt(words: Vec<String>) -> Result<String, Fault> {
    if words == ["-"] || (words.is_empty() && !std::io::stdin().is_terminal()) {
        return read(None, MAX_PROMPT_MIB).await;
    }
    let prompt = Some(words.join(" ")).filter(|prompt| !prompt.trim().is_empty());
    Ok(prompt.ok_or("no prompt was given; pass one as an argument, or on stdin")?)
}

/// The text of a file or of standard input, which must hold something.
pub(super) async fn read(file: Option<PathBuf>, limit_mib: u64) -> Result<String, Fault> {
    let name = file.as_ref().map_or_else(|| "the prompt on stdin".to_owned(), |file| file.display().to_string());
    // A thread of its own, since a pooled one that waits for input would hold up the exit after a signal.
    let (done, input) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name("troupe-input".into()).spawn(move || {
        let source: std::io::Result<Box<dyn Read>> = match file {
            Some(file) => std::fs::File::open(file).map(|file| Box::new(file) as _),
            None => Ok(Box::new(std::io::stdin())),
        };
        let mut bytes = Vec::new();
        let read = source.and_then(|source| source.take((limit_mib << 20) + 1).read_to_end(&mut bytes));
        let _ = done.send(read.map(|_| bytes));
    })?;
    let bytes = input.await?.map_err(|error| format!("cannot read {name}: {error}"))?;
    if bytes.len() as u64 > limit_mib << 20 {
        return Err(format!("{name} is over {limit_mib} MiB; let agents read large data from files").into());
    }
    match saved::text(&bytes).map_err(|reason| format!("{name}: {reason}"))? {
        text if text.trim().is_empty() => Err(format!("{name} is empty").into()),
        text => Ok(text.to_owned()),
    }
}
