//! Reads a log from bytes that may be cut short or damaged. It does no I/O, and fails on no input.

use std::borrow::Cow;

use serde::de::IgnoredAny;
use troupe_messages::ids::Seq;
use troupe_messages::log::{Event, FirstLine, Header};
use troupe_messages::store::Detail;
use zstd::stream::raw::{Decoder, InBuffer, Operation, OutBuffer};

use super::format::{Compression, DSH_VERSION, Sum, unseal};

const MAGIC: [u8; 4] = [0x28, 0xB5, 0x2F, 0xFD];
/// The most that one frame may expand to.
const FRAME_LIMIT: usize = 1 << 30;
/// How many false starts are tried in search of an intact frame after a bad one.
const SEARCH_LIMIT: usize = 64;
const CHUNK_LINE: &[u8] = br#"{"type":"assistant/chunk","seq":"#;

/// What one file holds.
#[derive(Debug, Default)]
pub(crate) struct Parsed {
    /// Nothing if it is missing or damaged. The events may be whole all the same.
    pub(crate) header: Option<Header>,
    /// The version that the header names.
    pub(crate) version: Option<u32>,
    pub(crate) events: Vec<Event>,
    /// The seqs of the good events, left-out chunks included.
    pub(crate) seqs: Option<std::ops::Range<Seq>>,
    /// Where the last good batch ends.
    pub(crate) good_bytes: usize,
    pub(crate) flaw: Option<Flaw>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// The last batch stops short, as when its writer died or is still at it.
    Torn,
    Damaged(String),
}

/// Which part of a file is wanted.
#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub(crate) detail: Detail,
    /// Stop before this seq.
    pub(crate) end: Seq,
}

pub(crate) fn parse(bytes: &[u8], compression: Compression, version: u32, wanted: Wanted) -> Parsed {
    let mut batches = Batches { bytes, at: 0, compression, sealed: version != DSH_VERSION, decoder: None };
    let mut parsed = Parsed::default();
    if compression == Compression::None && bytes.starts_with("\u{feff}".as_bytes()) {
        batches.at = 3;
    }
    let start = batches.at;
    match batches.next() {
        Ok(first) if serde_json::from_slice::<Event>(lines(&first).next().unwrap_or_default()).is_ok() => {
            batches.at = start;
        }
        Ok(first) => {
            parsed.version = serde_json::from_slice::<FirstLine<IgnoredAny>>(&first).ok().map(|line| line.version);
            parsed.header = serde_json::from_slice::<FirstLine<Header>>(&first).ok().map(|line| line.header);
            parsed.good_bytes = batches.at;
        }
        Err(flaw) if !batches.skip_bad() => return Parsed { flaw: Some(flaw), ..parsed },
        Err(_) => {}
    }
    while batches.at < bytes.len() && parsed.seqs.as_ref().map_or(0, |seqs| seqs.end) < wanted.end {
        let start = batches.at;
        let kept = parsed.events.len();
        let seqs = parsed.seqs.clone();
        let batch = batches.next().map(|batch| if version == DSH_VERSION { whole_characters(batch) } else { batch });
        let Err(flaw) = batch.and_then(|batch| parsed.take(&batch, wanted).map_err(Flaw::Damaged)) else {
            parsed.good_bytes = batches.at;
            continue;
        };
        parsed.events.truncate(kept);
        parsed.seqs = seqs;
        batches.at = start;
        // A writer that dies leaves nothing after the tear, so a length that was damaged gives itself away.
        let followed = flaw == Flaw::Torn && compression == Compression::Zstd && batches.skip_bad();
        parsed.flaw = Some(if followed { Flaw::Damaged("a frame has the wrong length".into()) } else { flaw });
        break;
    }
    parsed
}

impl Parsed {
    fn take(&mut self, batch: &[u8], wanted: Wanted) -> Result<(), String> {
        for line in lines(batch) {
            let (seq, event) = match chunk_seq(line).filter(|_| wanted.detail == Detail::WithoutChunks) {
                Some(seq) => (seq, None),
                None => {
                    let event: Event = serde_json::from_slice(line).map_err(|error| format!("bad event: {error}"))?;
                    (event.seq, Some(event))
                }
            };
            let seqs = self.seqs.get_or_insert(seq..seq);
            if seq != seqs.end {
                return Err(format!("event {} is followed by event {seq}", seqs.end.saturating_sub(1)));
            }
            if seq >= wanted.end {
                break;
            }
            seqs.end += 1;
            self.events.extend(event);
        }
        Ok(())
    }
}

/// JavaScript cuts strings between the halves of a surrogate pair, and logs the half that is left as an
/// escape that no Rust string can hold. It becomes the replacement character.
fn whole_characters(mut json: Cow<'_, [u8]>) -> Cow<'_, [u8]> {
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + 6)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(found) = json.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += found;
        match (unit(&json, at), unit(&json, at + 6)) {
            (Some(0xD800..0xDC00), Some(0xDC00..0xE000)) => at += 6,
            (Some(0xD800..0xE000), _) => json.to_mut()[at + 2..at + 6].copy_from_slice(b"fffd"),
            _ => {}
        }
        at += 2;
    }
    json
}

/// The seq of a chunk, without parsing the line: its batch's checksum has vouched for it.
fn chunk_seq(line: &[u8]) -> Option<Seq> {
    let digits = line.strip_prefix(CHUNK_LINE)?.split(|byte| *byte == b',').next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

fn lines(mut text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let all = std::iter::from_fn(move || {
        let (line, rest) = text.split_at(memchr::memchr(b'\n', text).map_or(text.len(), |end| end + 1));
        text = rest;
        (!line.is_empty()).then(|| line.trim_ascii_end())
    });
    all.filter(|line| !line.is_empty())
}

struct Batches<'a> {
    bytes: &'a [u8],
    at: usize,
    compression: Compression,
    /// Whether plain batches end in a checksum. dsh's do not, so each line stands alone.
    sealed: bool,
    decoder: Option<Decoder<'static>>,
}

impl<'a> Batches<'a> {
    /// The lines of the batch that starts here. It moves on only if the batch is intact.
    fn next(&mut self) -> Result<Cow<'a, [u8]>, Flaw> {
        match self.compression {
            Compression::Zstd => self.frame().map(Cow::Owned),
            Compression::None => self.plain().map(Cow::Borrowed),
        }
    }

    /// Moves to the next intact batch after the bad one that starts here, if there is one.
    fn skip_bad(&mut self) -> bool {
        let from = self.at + 1;
        let rest = self.bytes.get(from..).unwrap_or_default();
        let mark: &[u8] = match self.compression {
            Compression::Zstd => &MAGIC,
            Compression::None => br#"{"type":"#,
        };
        memchr::memmem::find_iter(rest, mark).take(SEARCH_LIMIT).any(|found| {
            self.at = from + found;
            let intact = self.next().is_ok();
            self.at = from + found;
            intact
        })
    }

    fn frame(&mut self) -> Result<Vec<u8>, Flaw> {
        let damaged = |error: std::io::Error| Flaw::Damaged(format!("bad frame: {error}"));
        let rest = &self.bytes[self.at..];
        if !rest.iter().zip(MAGIC).all(|(byte, magic)| *byte == magic) {
            return Err(Flaw::Damaged("no frame starts there".into()));
        }
        let decoder = match &mut self.decoder {
            Some(decoder) => decoder,
            unset => unset.insert(Decoder::new().map_err(damaged)?),
        };
        decoder.reinit().map_err(damaged)?;
        let declared = zstd::zstd_safe::get_frame_content_size(rest).ok().flatten().unwrap_or(0);
        let mut text = Vec::with_capacity(declared.clamp(1 << 10, 1 << 20) as usize);
        let mut input = InBuffer::around(rest);
        loop {
            let filled = text.len();
            if decoder.run(&mut input, &mut OutBuffer::around_pos(&mut text, filled)).map_err(damaged)? == 0 {
                self.at += input.pos();
                return Ok(text);
            }
            match text.len() {
                FRAME_LIMIT.. => return Err(Flaw::Damaged(format!("a frame expands past {FRAME_LIMIT} bytes"))),
                filled if filled == text.capacity() => text.reserve(filled),
                _ if input.pos() == rest.len() => return Err(Flaw::Torn),
                _ => {}
            }
        }
    }

    fn plain(&mut self) -> Result<&'a [u8], Flaw> {
        let rest = &self.bytes[self.at..];
        let mut end = 0;
        let mut sum = Sum::default();
        while end < rest.len() {
            let ended = memchr::memchr(b'\n', &rest[end..]);
            let line = &rest[end..ended.map_or(rest.len(), |length| end + length + 1)];
            end += line.len();
            let line = line.trim_ascii_end();
            let whole = match unseal(line) {
                _ if !self.sealed => ended.is_some() || serde_json::from_slice::<IgnoredAny>(line).is_ok(),
                Some((open, seal)) => {
                    sum.add(open);
                    if std::mem::take(&mut sum).finish().as_bytes() != seal {
                        return Err(Flaw::Damaged("a batch does not match its checksum".into()));
                    }
                    true
                }
                None => {
                    sum.add(line);
                    false
                }
            };
            if whole {
                self.at += end;
                return Ok(&rest[..end]);
            }
        }
        Err(Flaw::Torn)
    }
}
