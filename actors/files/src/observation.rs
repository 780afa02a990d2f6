//! Read before edit. What an agent has seen is in its log, so it holds across unloading and resume.

use std::path::Path;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entry, Fault, Plugin};
use troupe_messages::agent::Agent;
use troupe_messages::compaction::last_rewrite;
use troupe_messages::fs::{Observed, Page, Version};
use troupe_messages::log::Event;

/// Runs of lines in their order, each as its first and last.
type Runs = Vec<(usize, usize)>;

/// Lets an agent change an existing file only if it has seen that file as it now is.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ObservationPolicy {}

impl Entry for ObservationPolicy {
    fn name(&self) -> &str {
        Self::NAME
    }
}

impl Plugin for ObservationPolicy {
    const NAME: &'static str = "fs-observation-policy";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        // It has no state, so it stays in force while its row is down.
        Ok(ctx.register_lasting(self)?)
    }
}

/// What an agent knows of one file.
pub(crate) struct Known {
    pub(crate) version: Version,
    /// The lines of that version that no read has shown whole, or `None` if that may be any.
    pub(crate) unseen: Option<Runs>,
}

impl Known {
    pub(crate) fn is_whole(&self) -> bool {
        self.unseen.as_ref().is_some_and(Vec::is_empty)
    }
}

impl ObservationPolicy {
    /// What the agent believes to be at a resolved path, if anything.
    pub(crate) fn known(&self, agent: &Agent, resolved: &Path) -> Option<Known> {
        let path = resolved.to_string_lossy();
        // Looking for the quoted path first spares parsing every other file's events.
        let quoted = serde_json::Value::from(&*path).to_string();
        let session = agent.session();
        let state = session.state();
        let likely = state.events::<Observed>().iter().rev().filter(|event| event.data.get().contains(&quoted));
        let rewritten = last_rewrite(&state);
        let parse = |event: &Event| {
            let mut look = event.parse::<Observed>().filter(|look| look.path == path)?;
            // Compaction may have taken any of its lines away again.
            look.unseen = look.unseen.filter(|_| Some(event.seq) > rewritten);
            Some(look)
        };
        let mut looks = likely.filter_map(parse);

        let Observed { version, unseen, .. } = looks.next()?;
        let mut known = Known { version, unseen };
        while !known.is_whole()
            && let Some(earlier) = looks.next().filter(|look| look.version == known.version)
        {
            known.unseen = known.unseen.into_iter().chain(earlier.unseen).reduce(|one, other| overlap(&one, &other));
        }
        Some(known)
    }
}

/// The lines of the file that `page` leaves out or cuts.
pub(crate) fn unseen(page: &Page) -> Runs {
    let shown = page.lines.iter().filter(|line| !line.cut).map(|line| line.number);
    let mut runs = Vec::new();
    let mut next = 1;
    for number in shown.chain([page.total_lines + 1]) {
        if number > next {
            runs.push((next, number - 1));
        }
        next = number + 1;
    }
    runs
}

fn overlap(one: &Runs, other: &Runs) -> Runs {
    let pairs = one.iter().flat_map(|a| other.iter().map(move |b| (a.0.max(b.0), a.1.min(b.1))));
    pairs.filter(|(first, last)| first <= last).collect()
}
