//! The command lines of `troupe headless` and `troupe resume`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser};
use troupe_client::{BudgetChange, Settings};
use troupe_messages::budget::Budget;

pub(super) const FOOTNOTES: &str = "Also, --patch <FILE> applies a patch and --model <PROVIDER/MODEL> picks the model.\n\n\
     Exit codes: 0 done, 1 failed, 3 a budget ran out, 130 Ctrl-C, 143 SIGTERM";

/// Do one task and exit. The answer goes to stdout, and everything else to stderr.
#[derive(Parser)]
#[command(name = "troupe headless", no_binary_name = true, after_help = FOOTNOTES)]
pub(super) struct Start {
    /// The task. Input that is piped in is added to it. Without a task, or with `-`, stdin is the task
    pub(super) task: Vec<String>,
    /// Wait for input on stdin however late it begins, and not for 3 s
    #[arg(long)]
    pub(super) stdin: bool,
    /// Give the task to this stored session instead of a new one
    #[arg(long, value_name = "ID")]
    pub(super) session_id: Option<String>,
    /// The agent preset, such as `standard` or `minimal`
    #[arg(long, value_name = "NAME")]
    pub(super) preset: Option<String>,
    /// Answer with JSON that fits the JSON Schema in this file
    #[arg(long, value_name = "FILE")]
    pub(super) output_schema: Option<PathBuf>,
    #[command(flatten)]
    pub(super) common: Common,
}

/// Continue a session that was stopped, killed or out of budget, with its subagents and workflows.
#[derive(Parser)]
#[command(name = "troupe resume", no_binary_name = true, after_help = FOOTNOTES)]
pub(super) struct Continue {
    /// The session. Default: the one with unfinished work in this directory
    pub(super) id: Option<String>,
    /// Take the newest session of this directory
    #[arg(long, conflicts_with = "id")]
    pub(super) last: bool,
    #[command(flatten)]
    pub(super) common: Common,
}

#[derive(Args)]
pub(super) struct Common {
    /// Write events to stdout, one JSON object a line, instead of the answer
    #[arg(long)]
    pub(super) json: bool,
    /// The most that the session and its subagents may cost, in US dollars
    #[arg(long, value_name = "USD", value_parser = dollars)]
    max_cost: Option<f64>,
    /// The most tokens that they may use, input and output together
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    max_tokens_total: Option<u64>,
    /// The most model requests that they may make
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    max_steps: Option<u64>,
    /// The longest that they may work, such as `90s` or `1h 30m`. A bare number is seconds
    #[arg(long, value_name = "TIME", value_parser = duration)]
    max_time: Option<Duration>,
}

impl Common {
    /// The limits that are given. Each takes the place of the session's own, and leaves the others in force.
    pub(super) fn settings(&self) -> Settings {
        let mut limits = Budget::default();
        limits.max_cost = self.max_cost;
        limits.max_tokens = self.max_tokens_total;
        limits.max_steps = self.max_steps;
        limits.max_time_ms = self.max_time.map(|time| time.as_millis().try_into().unwrap_or(u64::MAX));
        Settings { budget: BudgetChange::merging(limits), ..Settings::default() }
    }
}

fn dollars(text: &str) -> Result<f64, &'static str> {
    let amount = text.strip_prefix('$').unwrap_or(text).parse::<f64>().ok();
    amount.filter(|amount| amount.is_finite() && *amount > 0.0).ok_or("give an amount above zero, such as 2.50")
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    time.filter(|time| time.as_millis() > 0).ok_or("give a time above zero, such as 90s, 10m or 2h")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_are_read_as_people_write_them() {
        let start = Start::parse_from(["--max-cost", "$2.5", "--max-steps=3", "--max-time", "1m 30s"]);

        let expected = serde_json::json!({"maxCost": 2.5, "maxSteps": 3, "maxTimeMs": 90_000});
        assert_eq!(
            start.common.settings().budget,
            Some(BudgetChange::Merge(serde_json::from_value(expected).unwrap()))
        );
    }

    #[test]
    fn limits_that_limit_nothing_are_refused() {
        for flag in
            ["--max-cost=NaN", "--max-cost=inf", "--max-cost=-1", "--max-time=0", "--max-time=-2", "--max-steps=0"]
        {
            assert!(Start::try_parse_from([flag]).is_err(), "{flag}");
        }
    }
}
