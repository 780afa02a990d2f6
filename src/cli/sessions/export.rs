//! `troupe sessions export`: logs as JSON lines. Each is a header and all its events, inherited ones too.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use troupe::messages::attachments::Image;
use troupe::messages::ids::SessionId;
use troupe::messages::log::{Event, FirstLine};
use troupe::messages::store::{Detail, Stored};
use troupe_text::saved;

use super::Archive;
use super::text::json_line;
use crate::cli::print;

/// What goes along with the session's own log.
pub(super) struct Scope {
    pub(super) tree: bool,
    pub(super) images: bool,
}

/// A line after the logs.
#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename = "attachment", rename_all = "camelCase")]
struct Attachment<S> {
    attachment_id: S,
    /// In base64.
    data: S,
}

/// An export that has been read.
#[derive(Default)]
pub(in crate::cli) struct Export {
    pub(in crate::cli) logs: Vec<Stored>,
    /// The format of each.
    pub(super) versions: Vec<u32>,
    /// By id, in base64.
    pub(super) images: HashMap<String, String>,
}

/// Exits 1 if a log is damaged or an image is gone, since the export then lacks something.
pub(super) async fn run(archive: &Archive, root: &SessionId, scope: Scope) -> anyhow::Result<u8> {
    let mut ids = vec![root.clone()];
    if scope.tree {
        ids.extend(archive.client.descendants(root).await?.into_iter().map(|child| child.header.id));
    }
    let mut lacking = false;
    let mut images = BTreeMap::new();
    for id in &ids {
        let stored = archive.read(id, Detail::All).await?;
        lacking |= stored.damage.is_some();
        if scope.images {
            find_images(&stored, &mut images);
        }
        print(json_line(&FirstLine::new(stored.header))?)?;
        for events in stored.events.chunks(1000) {
            print(events.iter().map(json_line).collect::<Result<String, _>>()?)?;
        }
    }
    for (id, image) in &images {
        match archive.attachments()?.load(image).await {
            Ok(data) => print(json_line(&Attachment { attachment_id: id.as_str(), data: &data })?)?,
            Err(error) => {
                tracing::warn!("the image {id:?} is left out: {error}");
                lacking = true;
            }
        }
    }
    Ok(lacking.into())
}

/// Adds the images that `log` refers to, by id: in messages, in the inbox, or in a plugin's own events.
pub(super) fn find_images(log: &Stored, found: &mut BTreeMap<String, Image>) {
    let mentions = log.events.iter().map(|event| event.data.get()).filter(|data| data.contains("\"attachmentId\""));
    let mut values: Vec<Value> = mentions.filter_map(|data| serde_json::from_str(data).ok()).collect();
    while let Some(value) = values.pop() {
        match (Image::deserialize(&value), value) {
            (Ok(image), Value::Object(_)) => drop(found.insert(image.attachment_id.clone(), image)),
            (_, Value::Object(fields)) => values.extend(fields.into_values()),
            (_, Value::Array(items)) => values.extend(items),
            _ => {}
        }
    }
}

/// Reads what [`run`] printed.
pub(in crate::cli) fn parse(bytes: &[u8]) -> anyhow::Result<Export> {
    let text = saved::text(bytes).map_err(|problem| anyhow!("it {problem}"))?;
    let mut export = Export::default();
    let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
    for (line, number) in lines {
        if let (Ok(event), Some(log)) = (serde_json::from_str::<Event>(line), export.logs.last_mut()) {
            log.next_seq = event.seq.saturating_add(1);
            log.events.push(event);
        } else if let Ok(Attachment { attachment_id, data }) = serde_json::from_str(line) {
            export.images.insert(attachment_id, data);
        } else {
            let what = || format!("line {number} is not from `troupe sessions export`");
            let first = serde_json::from_str::<FirstLine>(line).with_context(what)?;
            export.versions.push(first.version);
            export.logs.push(Stored::new(first.header, Vec::new(), 0));
        }
    }
    anyhow::ensure!(!export.logs.is_empty(), "it is empty; make one with `troupe sessions export ID --tree`");
    Ok(export)
}
