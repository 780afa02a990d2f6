//! Bytes as text and back, without loss: UTF-8, or UTF-16 with a byte order mark.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hasher};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use troupe_messages::fs::Version;

use super::problem::Problem;

/// The largest file that is read or changed.
pub(super) const MAX_BYTES: usize = 1 << 30;

/// Makes a [`Version`] from content rather than from times, which are too coarse to tell two quick
/// writes apart. Should the hash differ in another build, an agent merely has to read a file again.
#[derive(Default)]
pub(super) struct Fingerprint {
    hasher: DefaultHasher,
    pub(super) length: usize,
}

impl Fingerprint {
    pub(super) fn of(parts: &[impl AsRef<[u8]>]) -> Version {
        let mut print = Self::default();
        parts.iter().for_each(|part| print.add(part.as_ref()));
        print.version()
    }

    pub(super) fn add(&mut self, bytes: &[u8]) {
        self.hasher.write(bytes);
        self.length += bytes.len();
    }

    pub(super) fn version(&self) -> Version {
        Version::new(format!("{}-{:016x}", self.length, self.hasher.finish()))
    }
}

/// A whole file as text.
pub(super) struct Document {
    /// With its byte order mark, if it has one.
    text: String,
    encoding: &'static Encoding,
}

impl Document {
    pub(super) fn empty() -> Self {
        Self { text: String::new(), encoding: UTF_8 }
    }

    pub(super) fn decode(bytes: Vec<u8>) -> Result<Self, Problem> {
        let encoding = Encoding::for_bom(&bytes).map_or(UTF_8, |(encoding, _)| encoding);
        let text = if encoding == UTF_8 {
            String::from_utf8(bytes).ok()
        } else {
            encoding.decode_without_bom_handling_and_without_replacement(&bytes).map(Cow::into_owned)
        };
        let text = text.ok_or(Problem::Encoding(encoding.name()))?;
        refuse_binary(&text)?;
        Ok(Self { text, encoding })
    }

    /// The byte order mark or nothing, and the rest.
    pub(super) fn split(&self) -> (&str, &str) {
        const MARK: char = '\u{feff}';
        self.text.split_at(if self.text.starts_with(MARK) { MARK.len_utf8() } else { 0 })
    }

    /// `text` as this file stores it.
    pub(super) fn encode<'a>(&self, text: &'a str) -> Cow<'a, [u8]> {
        match self.encoding {
            encoding if encoding == UTF_16LE => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            encoding if encoding == UTF_16BE => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            _ => text.as_bytes().into(),
        }
    }
}

pub(super) fn refuse_binary(text: &str) -> Result<(), Problem> {
    memchr::memchr(0, text.as_bytes()).map_or(Ok(()), |_| Err(Problem::Binary))
}
