//! `troupe sessions export`: logs as JSON lines. Each is a header and all its events, inherited ones too.

use anyhow::Context;
use troupe::messages::ids::SessionId;
use troupe::messages::log::{Event, FirstLine};
use troupe::messages::store::{Detail, Stored};

use super::Archive;
use super::text::json_line;
use crate::cli::print;

/// Exits 1 if a log is damaged, since the export then lacks something.
pub(super) async fn run(archive: &Archive, root: &SessionId, tree: bool) -> anyhow::Result<u8> {
    let below = if tree { archive.families().await?.below(root) } else { Vec::new() };
    let mut damaged = false;
    for id in [root].into_iter().chain(below.iter().map(|(_, child)| &child.header.id)) {
        let stored = archive.read(id, Detail::All).await?;
        damaged |= stored.damage.is_some();
        print(json_line(&FirstLine::new(stored.header))?)?;
        for events in stored.events.chunks(1000) {
            print(events.iter().map(json_line).collect::<Result<String, _>>()?)?;
        }
    }
    Ok(damaged.into())
}

/// Reads what [`run`] printed.
pub(in crate::cli) fn parse(text: &str) -> anyhow::Result<Vec<Stored>> {
    let mut logs = Vec::<Stored>::new();
    let lines = text.trim_start_matches('\u{feff}').lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    for (line, number) in lines {
        match (serde_json::from_str::<Event>(line), logs.last_mut()) {
            (Ok(event), Some(log)) => {
                log.next_seq = event.seq.saturating_add(1);
                log.events.push(event);
            }
            _ => {
                let what = || format!("line {number} is not from `troupe sessions export`");
                logs.push(Stored::new(
                    serde_json::from_str::<FirstLine>(line).with_context(what)?.header,
                    Vec::new(),
                    0,
                ));
            }
        }
    }
    anyhow::ensure!(!logs.is_empty(), "it is empty; make one with `troupe sessions export ID --tree`");
    Ok(logs)
}
