//! A session's whole log from its folder: the prefixes that it inherits, then its own events.

use std::io;
use std::path::{Path, PathBuf};

use troupe_messages::ids::Seq;
use troupe_messages::log::{Event, Header};
use troupe_messages::store::Detail;

use super::disk;
use super::format::{Compression, VERSION};
use super::layout::LogFile;
use super::reader::{Flaw, Wanted, parse};

/// A second name for an ancestor's log, of which the events before `end` are this session's too.
pub(crate) struct Inherited {
    pub(crate) path: PathBuf,
    pub(crate) compression: Compression,
    pub(crate) end: Seq,
}

impl Inherited {
    pub(crate) fn new(folder: &Path, compression: Compression, end: Seq) -> Self {
        Self { path: folder.join(format!("inherited.{end}.{}", compression.extension())), compression, end }
    }

    /// Those in `folder`, oldest first.
    pub(crate) fn all_in(folder: &Path) -> io::Result<Vec<Self>> {
        let all = disk::names(folder)?.into_iter().filter_map(|name| {
            let (end, extension) = name.strip_prefix("inherited.")?.split_once('.')?;
            Some(Self::new(folder, Compression::of_extension(extension)?, end.parse().ok()?))
        });
        let mut all: Vec<_> = all.collect();
        all.sort_by_key(|inherited| inherited.end);
        Ok(all)
    }
}

pub(crate) struct Loaded {
    pub(crate) header: Option<Header>,
    /// The version that the header names.
    pub(crate) version: Option<u32>,
    pub(crate) events: Vec<Event>,
    pub(crate) next_seq: Seq,
    /// Where the good part of the session's own file ends.
    pub(crate) length: u64,
    /// What follows that, if it is only a batch that stops short.
    pub(crate) torn: Option<Vec<u8>>,
    /// The file is plain, and its last line has lost its ending.
    pub(crate) unterminated: bool,
    pub(crate) damage: Option<String>,
}

pub(crate) fn load(file: &LogFile, detail: Detail) -> io::Result<Loaded> {
    let bytes = disk::read(&file.path(), u64::MAX)?;
    let own = parse(&bytes, file.compression, file.version, Wanted { detail, end: Seq::MAX });
    let (good, rest) = bytes.split_at(own.good_bytes);
    let seeded = own.header.as_ref().is_none_or(|header| header.is_seeded) && file.version == VERSION;
    let mut loaded = Loaded {
        header: own.header,
        version: own.version,
        events: Vec::new(),
        next_seq: 0,
        length: good.len() as u64,
        torn: (own.flaw == Some(Flaw::Torn)).then(|| rest.to_vec()),
        unterminated: file.compression == Compression::None && !good.ends_with(b"\n"),
        damage: None,
    };
    if own.seqs.as_ref().map_or(seeded, |seqs| seqs.start > 0) {
        for inherited in Inherited::all_in(&file.folder)? {
            let bytes = disk::read(&inherited.path, u64::MAX)?;
            let mut part = parse(&bytes, inherited.compression, VERSION, Wanted { detail, end: inherited.end });
            let Some(seqs) = part.seqs.filter(|seqs| seqs.start == loaded.next_seq) else { break };
            loaded.events.append(&mut part.events);
            loaded.next_seq = seqs.end;
        }
    }

    let mut faults = Vec::new();
    if loaded.header.is_none() {
        faults.push("its header is lost".to_owned());
    }
    match own.seqs {
        Some(seqs) if seqs.start != loaded.next_seq => faults.push(format!(
            "events {} to {} are lost, which drops the {} after them",
            loaded.next_seq,
            seqs.start.saturating_sub(1),
            seqs.end - seqs.start
        )),
        Some(seqs) => {
            loaded.events.extend(own.events);
            loaded.next_seq = seqs.end;
        }
        None => {}
    }
    if let Some(Flaw::Damaged(why)) = own.flaw {
        let at = good.len();
        let dropped = rest.len();
        let from = loaded.next_seq;
        faults.push(format!("at byte {at}, {why}, which drops {dropped} bytes: all events from {from} on"));
    }
    loaded.damage = (!faults.is_empty()).then(|| faults.join("; "));
    Ok(loaded)
}

/// The header alone, if it is intact.
pub(crate) fn header(file: &LogFile) -> io::Result<Option<Header>> {
    for limit in [8 << 10, u64::MAX] {
        let bytes = disk::read(&file.path(), limit)?;
        let parsed = parse(&bytes, file.compression, file.version, Wanted { detail: Detail::All, end: 0 });
        if parsed.header.is_some() {
            return Ok(parsed.header);
        }
    }
    Ok(None)
}

/// Whether the file holds the log from its first event, as that of a fork does after a salvage.
pub(crate) fn starts_at_zero(file: &LogFile) -> io::Result<bool> {
    let bytes = disk::read(&file.path(), u64::MAX)?;
    let parsed = parse(&bytes, file.compression, file.version, Wanted { detail: Detail::WithoutChunks, end: 1 });
    Ok(parsed.seqs.is_some_and(|seqs| seqs.start == 0))
}
