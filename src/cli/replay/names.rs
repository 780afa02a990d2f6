//! What has one name in the recording and another in the replay: folders, and ids that are made at random.

use std::collections::HashMap;
use std::path::PathBuf;

pub(super) struct Names {
    /// Recorded and live, the longest first, since one may lie within the other.
    folders: Vec<(String, String)>,
    /// Recorded to live, as far as they have been seen side by side.
    ids: HashMap<String, String>,
}

impl Names {
    pub(super) fn new(folders: impl IntoIterator<Item = (PathBuf, PathBuf)>) -> Self {
        let text = |path: PathBuf| path.to_string_lossy().into_owned();
        let mut folders: Vec<_> = folders.into_iter().map(|(recorded, live)| (text(recorded), text(live))).collect();
        folders.retain(|(recorded, _)| recorded != "/");
        folders.sort_by_key(|(recorded, _)| std::cmp::Reverse(recorded.len()));
        Self { folders, ids: HashMap::new() }
    }

    /// Recorded text as the replay needs it.
    pub(super) fn to_live(&self, recorded: &str) -> String {
        let text = swap(recorded, self.folders.iter().map(|(recorded, live)| (&**recorded, &**live)));
        pieces(&text).map(|piece| self.ids.get(piece).map_or(piece, String::as_str)).collect()
    }

    /// Live text with the recording's folders.
    pub(super) fn to_recorded(&self, live: &str) -> String {
        swap(live, self.folders.iter().map(|(recorded, live)| (&**live, &**recorded)))
    }

    /// Whether they differ in names alone.
    pub(super) fn alike(&self, recorded: &str, live: &str) -> bool {
        let live = self.to_recorded(live);
        pieces(recorded).map(without_id).eq(pieces(&live).map(without_id))
    }

    /// Notes which ids stand for which, in texts that are [`Names::alike`].
    pub(super) fn learn(&mut self, recorded: &str, live: &str) {
        let live = self.to_recorded(live);
        let pairs = pieces(recorded).zip(pieces(&live)).filter(|(recorded, live)| recorded != live);
        self.ids.extend(pairs.map(|(recorded, live)| (recorded.to_owned(), live.to_owned())));
    }
}

/// Replaces whole folder names, in one pass so that no replacement is replaced.
fn swap<'a>(mut text: &str, pairs: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> String {
    let in_name = |c: char| c.is_alphanumeric() || "_-".contains(c);
    let mut swapped = String::with_capacity(text.len());
    while let Some(slash) = text.find('/') {
        swapped.push_str(&text[..slash]);
        text = &text[slash..];
        // In JSON, a path may follow an escaped line break.
        let inside = swapped.ends_with(in_name) && !swapped.ends_with("\\n");
        let whole = |(from, _): &(&str, &str)| text.strip_prefix(from).is_some_and(|rest| !rest.starts_with(in_name));
        let (from, to) = pairs.clone().find(whole).filter(|_| !inside).unwrap_or(("/", "/"));
        swapped.push_str(to);
        text = &text[from.len()..];
    }
    swapped + text
}

fn without_id(piece: &str) -> &str {
    if id_length(piece) == Some(piece.len()) { "" } else { piece }
}

/// The length of the id that `text` starts with: a UUID, or a dash and 16 hex digits as in a job's id.
fn id_length(text: &str) -> Option<usize> {
    let fits = |shape: &&str| {
        let mut bytes = text.bytes();
        let kind = |byte: u8| if byte.is_ascii_hexdigit() { b'x' } else { byte };
        shape.bytes().all(|wanted| bytes.next().is_some_and(|byte| byte != b'x' && kind(byte) == wanted))
            && bytes.next().is_none_or(|next| !next.is_ascii_hexdigit())
    };
    ["xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx", "-xxxxxxxxxxxxxxxx"].into_iter().find(fits).map(str::len)
}

/// Cuts text into ids and what lies between them.
fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let next_id = || text.char_indices().map(|(at, _)| at).find(|at| id_length(&text[*at..]).is_some());
        let (piece, rest) = text.split_at(id_length(text).or_else(next_id).unwrap_or(text.len()));
        text = rest;
        (!piece.is_empty()).then_some(piece)
    })
}
