//! Works out which bytes a change replaces, and with what. The model writes `\n` for any line ending.

use std::borrow::Cow;
use std::ops::Range;
use std::time::Duration;

use memchr::memmem;
use troupe_messages::fs::{Change, Hunk};

use super::near_miss;
use super::problem::Problem;
use super::text::MAX_BYTES;

/// Lines shown on each side of a hunk.
const CONTEXT: usize = 3;
/// The most that the hunks of one change add to the log.
const HUNK_BYTES: usize = 32 << 10;

/// `text` takes the place of `range`.
#[derive(Debug)]
pub(super) struct Splice {
    pub(super) range: Range<usize>,
    pub(super) text: String,
}

impl Splice {
    pub(super) fn of(change: Change, body: &str) -> Result<Self, Problem> {
        match change {
            Change::Write(text)
                if !body.is_empty() && near_miss::is_numbered(&text) && !near_miss::is_numbered(body) =>
            {
                Err(Problem::Pointless("each line starts with the number that `read` shows; leave those out"))
            }
            Change::Write(text) => Ok(write(body, text)),
            Change::Replace { old, new, all } => replace(body, &with_lf(&old), &with_lf(&new), all),
            Change::Insert { after, text } => insert(body, after, &with_lf(&text)),
            _ => Err(Problem::Pointless("this provider does not know that kind of change")),
        }
    }

    /// The changed lines. There are none if more than `basis` bytes would have to be compared.
    pub(super) fn hunks(&self, body: &str, basis: usize) -> Vec<Hunk> {
        let Range { start, end } = self.range;
        if (end - start).max(self.text.len()) > basis {
            return Vec::new();
        }
        let before = &body[body.ceil_char_boundary(start.saturating_sub(HUNK_BYTES / 8))..start];
        let after = &body[end..body.floor_char_boundary(end + HUNK_BYTES / 8)];
        let [old, new] = [&body[start..end], &self.text].map(|middle| [before, middle, after].concat());
        let [old, new] = [&old, &new].map(|text| text.lines().collect::<Vec<_>>());
        let diff = similar::TextDiff::configure().timeout(Duration::from_millis(500)).diff_slices(&old, &new);
        let mut room = HUNK_BYTES;
        let hunks = diff.grouped_ops(CONTEXT).into_iter().map_while(|group| {
            let first = group.first()?;
            let last = group.last()?;
            let old = old[first.old_range().start..last.old_range().end].join("\n");
            let new = new[first.new_range().start..last.new_range().end].join("\n");
            room = room.checked_sub(old.len() + new.len())?;
            Some(Hunk::new(old, new))
        });
        hunks.collect()
    }
}

fn with_lf(text: &str) -> Cow<'_, str> {
    match memmem::find(text.as_bytes(), b"\r\n") {
        Some(_) => text.replace("\r\n", "\n").into(),
        None => text.into(),
    }
}

/// The offset of the `\n` that ends the line at `at`, or else of the last one before it.
fn nearest_newline(body: &str, at: usize) -> Option<usize> {
    let (before, after) = body.as_bytes().split_at(at);
    memchr::memchr(b'\n', after).map(|offset| at + offset).or_else(|| memchr::memrchr(b'\n', before))
}

fn is_crlf(body: &str, newline: Option<usize>) -> bool {
    newline.is_some_and(|at| body[..at].ends_with('\r'))
}

/// A read hides line endings, so a rewrite keeps CRLF where the whole file had it.
fn write(body: &str, text: String) -> Splice {
    let mut endings = memchr::memchr_iter(b'\n', body.as_bytes()).peekable();
    let crlf = endings.peek().is_some() && endings.all(|at| is_crlf(body, Some(at))) && !text.contains('\r');
    Splice { range: 0..body.len(), text: if crlf { text.replace('\n', "\r\n") } else { text } }
}

fn insert(body: &str, after: usize, text: &str) -> Result<Splice, Problem> {
    let (total, at) = body.split_inclusive('\n').take(after).fold((0, 0), |(n, at), line| (n + 1, at + line.len()));
    if total < after {
        return Err(Problem::PastEnd { line: after, total });
    }
    let lines = text.strip_suffix('\n').unwrap_or(text);
    // A file without a final newline stays without one.
    let text = if at == 0 || body[..at].ends_with('\n') { format!("{lines}\n") } else { format!("\n{lines}") };
    let crlf = is_crlf(body, nearest_newline(body, at.saturating_sub(1)));
    Ok(Splice { range: at..at, text: if crlf { text.replace('\n', "\r\n") } else { text } })
}

fn replace(body: &str, old: &str, new: &str, all: bool) -> Result<Splice, Problem> {
    if old.is_empty() {
        return Err(Problem::Pointless("the text to replace is empty; to fill an empty file, write it"));
    }
    if old == new {
        return Err(Problem::Pointless("the old and the new text are the same"));
    }
    // Only a match that spans lines can be affected by their endings.
    let plain = if old.contains(['\n', '\r']) { with_lf(body) } else { body.into() };
    let finder = memmem::Finder::new(old);
    let Some(first) = finder.find(plain.as_bytes()) else {
        let lone_returns = old.contains('\n') && body.contains(&old.replace('\n', "\r"));
        return Err(if lone_returns {
            Problem::LoneReturns
        } else {
            Problem::NoMatch(near_miss::explain(body, old, new))
        });
    };
    let count = finder.find_iter(&plain.as_bytes()[first..]).count();
    // A second occurrence may overlap the first, which the count leaves out.
    if !all && finder.find(&plain.as_bytes()[first + 1..]).is_some() {
        return Err(Problem::Ambiguous(count.max(2)));
    }
    if count.saturating_mul(new.len().saturating_sub(old.len())).saturating_add(body.len()) > MAX_BYTES {
        return Err(Problem::TooLarge);
    }

    // What both texts start and end with is left alone, so it keeps its own line endings.
    let head = common_bytes(old.chars(), new.chars());
    let tail = common_bytes(old[head..].chars().rev(), new[head..].chars().rev());
    let lf = &new[head..new.len() - tail];
    let crlf = lf.replace('\n', "\r\n");

    let dropped = if plain.len() == body.len() { "" } else { body };
    let mut returns = memmem::find_iter(dropped.as_bytes(), b"\r\n").peekable();
    let mut passed = 0;
    let mut in_body = |offset: usize| {
        while returns.next_if(|at| at - passed < offset).is_some() {
            passed += 1;
        }
        offset + passed
    };
    let start = in_body(first + head);
    let mut splice = Splice { range: start..start, text: String::new() };
    let mut newline = nearest_newline(body, start);
    let last_newline = memchr::memrchr(b'\n', body.as_bytes());
    for at in finder.find_iter(&plain.as_bytes()[first..]).map(|at| first + at) {
        let start = in_body(at + head);
        let end = in_body(at + old.len() - tail);
        if newline < Some(start) && newline != last_newline {
            newline = nearest_newline(body, start);
        }
        splice.text.push_str(&body[splice.range.end..start]);
        splice.text.push_str(if is_crlf(body, newline) { &crlf } else { lf });
        splice.range.end = end;
    }
    Ok(splice)
}

fn common_bytes(one: impl Iterator<Item = char>, other: impl Iterator<Item = char>) -> usize {
    one.zip(other).take_while(|(one, other)| one == other).map(|(same, _)| same.len_utf8()).sum()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn apply(body: &str, change: Change) -> Result<String, Problem> {
        let Splice { range, text } = Splice::of(change, body)?;
        Ok([&body[..range.start], &text, &body[range.end..]].concat())
    }

    fn replacing(old: &str, new: &str, all: bool) -> Change {
        Change::Replace { old: old.into(), new: new.into(), all }
    }

    #[test]
    fn each_line_keeps_its_ending_and_new_lines_take_their_neighbours() {
        let mixed = "a\r\nb\nc\r\nd";
        assert_eq!(apply(mixed, replacing("a\nb\nc\nd", "a\nB\nc\nd", false)).unwrap(), "a\r\nB\nc\r\nd");
        assert_eq!(apply(mixed, replacing("b", "x\ny", false)).unwrap(), "a\r\nx\ny\nc\r\nd");
        assert_eq!(apply(mixed, replacing("d", "x\ny", false)).unwrap(), "a\r\nb\nc\r\nx\r\ny");
        assert_eq!(apply(mixed, replacing("a\r\nb\n", "", false)).unwrap(), "c\r\nd");
        assert_eq!(apply("x\r\nx\n", replacing("x", "1\n2", true)).unwrap(), "1\r\n2\r\n1\n2\n");
    }

    #[test]
    fn a_miss_that_is_due_to_lone_carriage_returns_says_so() {
        assert!(matches!(apply("a\rb\r", replacing("a\nb", "c", false)), Err(Problem::LoneReturns)));
    }

    #[test]
    fn overlapping_occurrences_are_ambiguous() {
        assert!(matches!(apply("aaa", replacing("aa", "b", false)), Err(Problem::Ambiguous(2))));
    }

    #[test]
    fn an_edit_that_would_pass_the_size_limit_is_refused_before_it_is_built() {
        let grown = apply(&"a".repeat(1 << 16), replacing("a", &"b".repeat(1 << 16), true));
        assert!(matches!(grown, Err(Problem::TooLarge)));
    }

    #[test]
    fn inserted_lines_fit_the_file() {
        let at = |after| Change::Insert { after, text: "x".into() };
        assert_eq!(apply("a\r\nb", at(0)).unwrap(), "x\r\na\r\nb");
        assert_eq!(apply("a\r\nb", at(2)).unwrap(), "a\r\nb\r\nx");
        assert_eq!(apply("a\nb\n", at(2)).unwrap(), "a\nb\nx\n");
        assert!(matches!(apply("a\n", at(2)), Err(Problem::PastEnd { line: 2, total: 1 })));
    }

    #[test]
    fn a_rewrite_keeps_crlf_only_where_the_whole_file_had_it() {
        assert_eq!(apply("a\r\nb\r\n", Change::Write("x\ny\n".into())).unwrap(), "x\r\ny\r\n");
        assert_eq!(apply("a\r\nb\n", Change::Write("x\ny\n".into())).unwrap(), "x\ny\n");
    }

    proptest! {
        #![proptest_config(crate::local::tests::seeded())]

        #[test]
        fn an_edit_is_the_plain_replacement_whatever_the_endings(
            body in "(a|é|\n|\r\n){0,24}", old in "[aé\n]{1,3}", new in "[aéx\n]{0,4}",
        ) {
            let plain = body.replace("\r\n", "\n");
            prop_assume!(old != new && plain.contains(&old));
            let expected = plain.replace(&old, &new);
            let edited = |body: &str| apply(body, replacing(&old, &new, true)).unwrap();

            prop_assert_eq!(&edited(&body).replace("\r\n", "\n"), &expected);
            prop_assert_eq!(&edited(&plain), &expected);
            if plain.contains('\n') {
                prop_assert_eq!(edited(&plain.replace('\n', "\r\n")), expected.replace('\n', "\r\n"));
            }
        }
    }
}
