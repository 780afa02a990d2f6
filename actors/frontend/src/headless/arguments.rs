//! The command lines of `troupe headless` and `troupe resume`.

use std::path::PathBuf;

use clap::{Args, Parser};
use troupe_client::input::Limits;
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
    #[command(flatten)]
    limits: Limits,
}

impl Common {
    /// The limits that are given. Each takes the place of the session's own, and leaves the others in force.
    pub(super) fn settings(&self) -> Settings {
        Settings { budget: self.limits.over(Budget::default()).map(BudgetChange::Merge), ..Settings::default() }
    }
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
