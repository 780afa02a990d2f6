//! Colour. Foreign text can only become a [`Line`] by being neutralised, so it never commands the terminal.

use pulldown_cmark::{Event, Parser, Tag};
use similar::{ChangeTag, TextDiff};
use troupe_text::plain;
use unicode_width::UnicodeWidthStr;

/// The part that a piece of text plays.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tone {
    Plain,
    Strong,
    Faint,
    Bad,
    Good,
    Warning,
    Accent,
}

/// A line of output, in pieces.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Line(Vec<(Tone, String)>);

impl Line {
    pub(crate) fn new(tone: Tone, text: impl AsRef<str>) -> Self {
        Self::default().and(tone, text)
    }

    pub(crate) fn and(mut self, tone: Tone, text: impl AsRef<str>) -> Self {
        // The editor counts the rows that it prints, and cannot know how wide a tab is.
        self.0.push((tone, plain(text.as_ref()).replace('\t', "    ")));
        self
    }

    /// One line for each of `text`'s, behind `margin`.
    pub(crate) fn each(tone: Tone, margin: &str, text: &str) -> Vec<Self> {
        text.lines().map(|line| Self::new(tone, format!("{margin}{line}"))).collect()
    }

    /// Broken between words to fit `columns`. Code is never wrapped, so that a copy of it still runs.
    pub(crate) fn wrapped(mut self, columns: usize) -> Self {
        let mut column = 0;
        for (_, text) in &mut self.0 {
            let mut broken = String::with_capacity(text.len());
            for word in text.split_inclusive(' ') {
                let width = word.width();
                if column > 0 && column + width >= columns && width < columns {
                    broken.push('\n');
                    column = 0;
                }
                broken.push_str(word);
                column = (column + width) % columns;
            }
            *text = broken;
        }
        self
    }

    pub(crate) fn paint(&self, colour: bool) -> String {
        let piece = |(tone, text): &(Tone, String)| {
            let code = match tone {
                _ if !colour || text.is_empty() => return text.clone(),
                Tone::Plain => return text.clone(),
                Tone::Strong => 1,
                Tone::Faint => 2,
                Tone::Bad => 31,
                Tone::Good => 32,
                Tone::Warning => 33,
                Tone::Accent => 36,
            };
            format!("\x1b[{code}m{text}\x1b[0m")
        };
        self.0.iter().map(piece).collect()
    }
}

/// A line of Markdown with its headings, emphasis and code marked. Every character stays, so that it can be copied.
pub(crate) fn markdown(source: &str) -> Line {
    let mut line = Line::default();
    let mut done = 0;
    for (event, range) in Parser::new(source).into_offset_iter() {
        let tone = match event {
            Event::Start(Tag::Heading { .. } | Tag::Strong) => Tone::Strong,
            Event::Code(_) => Tone::Accent,
            _ => continue,
        };
        if range.start >= done {
            line = line.and(Tone::Plain, &source[done..range.start]).and(tone, &source[range.clone()]);
            done = range.end;
        }
    }
    line.and(Tone::Plain, &source[done..])
}

/// The lines that turn `old` into `new`, among those that stay.
pub(crate) fn diff(old: &str, new: &str) -> Vec<Line> {
    let diff = TextDiff::configure().timeout(std::time::Duration::from_millis(200)).diff_lines(old, new);
    let lines = diff.iter_all_changes().map(|change| {
        let (tone, mark) = match change.tag() {
            ChangeTag::Delete => (Tone::Bad, '-'),
            ChangeTag::Insert => (Tone::Good, '+'),
            ChangeTag::Equal => (Tone::Faint, ' '),
        };
        Line::new(tone, format!("  {mark} {}", change.value().trim_end_matches(['\r', '\n'])))
    });
    lines.collect()
}

/// The first `most` of `lines`, and how many more there are.
pub(crate) fn shortened(mut lines: Vec<Line>, most: usize) -> Vec<Line> {
    let more = lines.len().saturating_sub(most);
    if more > 1 {
        lines.truncate(most);
        lines.push(Line::new(Tone::Faint, format!("  … {more} more lines")));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markdown_is_marked_and_keeps_every_character() {
        let source = "- use `é` **now `x`**, \x1b[2J";
        assert_eq!(markdown(source).paint(false), "- use `é` **now `x`**, \\u{1b}[2J");
        assert_eq!(markdown(source).paint(true), "- use \x1b[36m`é`\x1b[0m \x1b[1m**now `x`**\x1b[0m, \\u{1b}[2J");
    }

    #[test]
    fn prose_breaks_between_words_by_their_width() {
        assert_eq!(markdown("one `two` 三三三 four").wrapped(13).paint(false), "one `two` \n三三三 four");
    }

    #[test]
    fn a_diff_of_crlf_lines_shows_no_carriage_returns() {
        let lines: Vec<_> = diff("a\r\nb\r\n", "a\r\nc\r\n").iter().map(|line| line.paint(false)).collect();
        assert_eq!(lines, ["    a", "  - b", "  + c"]);
    }
}
