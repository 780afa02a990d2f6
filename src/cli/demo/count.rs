//! The demo's closing count, taken from the world and not from troupe's logs.

use std::collections::HashSet;
use std::fmt;

use anyhow::Context;

use super::folder::Folder;

#[derive(Debug, PartialEq)]
pub(super) struct Count {
    /// Agents whose command ran.
    pub(super) signed: usize,
    /// Agents whose last reply was given whole.
    pub(super) finished: usize,
    commands_repeated: usize,
    replies_repeated: usize,
    replies_cut_short: usize,
}

impl Count {
    pub(super) fn read(folder: &Folder) -> anyhow::Result<Self> {
        let ledger = std::fs::read_to_string(folder.project().join("ledger")).context("no agent signed the ledger")?;
        Ok(Self::of(&ledger, &std::fs::read_to_string(folder.replies())?))
    }

    fn of(ledger: &str, replies: &str) -> Self {
        let signatures: HashSet<&str> = ledger.lines().collect();
        let marked = |mark| replies.lines().filter_map(move |line| line.strip_prefix(mark));
        let whole: HashSet<&str> = marked("finished ").collect();
        Self {
            signed: signatures.len(),
            finished: whole.iter().filter(|reply| reply.ends_with(" 1")).count(),
            commands_repeated: ledger.lines().count() - signatures.len(),
            replies_repeated: marked("finished ").count() - whole.len(),
            replies_cut_short: marked("began ").count().saturating_sub(marked("finished ").count()),
        }
    }

    pub(super) fn is_exactly(&self, agents: usize) -> bool {
        (self.signed, self.finished, self.commands_repeated, self.replies_repeated) == (agents, agents, 0, 0)
    }
}

impl fmt::Display for Count {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = [
            ("agents that finished", self.finished),
            ("replies cut short and asked for again", self.replies_cut_short),
            ("finished replies asked for again", self.replies_repeated),
            ("commands run twice", self.commands_repeated),
        ];
        rows.iter().try_for_each(|(what, count)| writeln!(f, "  {count:>4}  {what}"))?;
        writeln!(f, "\nWork repeated: {}", self.replies_repeated + self.commands_repeated)
    }
}
