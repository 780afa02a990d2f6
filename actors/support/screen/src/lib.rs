//! A program's output as the plain text that a terminal would show: a progress bar is its last frame.
//!
//! The screen has no width or height. Text without a carriage return, backspace or escape passes
//! through unchanged, and clearing the screen loses nothing.

mod escape;
mod tail;
#[cfg(test)]
mod tests;

use std::ops::Range;

use encoding_rs::{Decoder, UTF_8};
use memchr::{memchr, memchr_iter, memchr3, memrchr};

use self::escape::{Action, Escape};
pub use self::tail::Tail;

const ESCAPE: u8 = 0x1b;
const BACKSPACE: u8 = 0x08;
/// One sequence moves the cursor no further than this, which bounds what it can cost.
const LONGEST_MOVE: usize = 256;

/// The text that can still be redrawn. Its owner bounds it with [`Screen::scroll_out`].
pub struct Screen {
    decoder: Decoder,
    escape: Escape,
    text: String,
    /// The line feeds in `text`, and those that have scrolled out.
    line_feeds: usize,
    scrolled: usize,
    cursor: Cursor,
    /// A row and a column.
    saved: Option<(usize, usize)>,
    /// How much of `text` has been reported as it now stands.
    reported: usize,
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    /// Counted from the first line that was ever shown.
    row: usize,
    /// The offsets of its line and of itself.
    line: usize,
    at: usize,
    /// The columns by which it is past the end of its line.
    beyond: usize,
}

/// Text that has left the screen, and so is final.
pub struct Scrolled {
    /// All of it.
    pub text: String,
    /// How many of its bytes [`Screen::report`] has given.
    pub reported: usize,
}

impl Default for Screen {
    fn default() -> Self {
        Self {
            decoder: UTF_8.new_decoder_without_bom_handling(),
            escape: Escape::default(),
            text: String::new(),
            line_feeds: 0,
            scrolled: 0,
            cursor: Cursor::default(),
            saved: None,
            reported: 0,
        }
    }
}

impl Screen {
    /// Shows more output. It may end anywhere, even within a character.
    pub fn feed(&mut self, bytes: &[u8]) {
        self.decode(bytes, false);
    }

    /// Ends the output, so that half a character shows as invalid.
    pub fn finish(&mut self) {
        self.decode(&[], true);
        self.decoder = UTF_8.new_decoder_without_bom_handling();
    }

    /// What it shows.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// How many lines of [`Screen::text`] have ended.
    pub fn line_feeds(&self) -> usize {
        self.line_feeds
    }

    /// The cursor's line up to the cursor, which is where a prompt stands.
    pub fn before_cursor(&self) -> &str {
        &self.text[self.cursor.line..self.cursor.at]
    }

    /// What has come since the last report, from the first line that has been redrawn since.
    pub fn report(&mut self) -> &str {
        &self.text[std::mem::replace(&mut self.reported, self.text.len())..]
    }

    /// Takes out the first `length` bytes, or up to three more so that no character is split.
    pub fn scroll_out(&mut self, length: usize) -> Scrolled {
        let length = self.text.ceil_char_boundary(length);
        let text = self.text[..length].to_owned();
        self.text.drain(..length);
        let line_feeds = count_line_feeds(&text);
        let reported = self.reported.min(length);
        self.line_feeds -= line_feeds;
        self.scrolled += line_feeds;
        self.reported -= reported;
        self.cursor.row = self.cursor.row.max(self.scrolled);
        self.cursor.line = self.cursor.line.saturating_sub(length);
        self.cursor.at = self.cursor.at.saturating_sub(length);
        Scrolled { text, reported }
    }

    fn decode(&mut self, bytes: &[u8], last: bool) {
        let mut text = String::with_capacity(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let _ = self.decoder.decode_to_string(bytes, &mut text, last);
        let mut rest = text.as_str();
        while let Some(first) = rest.chars().next() {
            if first == '\n' && self.escape.is_open() {
                // No sequence spans lines, so binary output cannot hide what follows it.
                self.escape.abandon();
            }
            let mut length = first.len_utf8();
            if self.escape.is_open() || first == char::from(ESCAPE) {
                if let Some(action) = self.escape.advance(first) {
                    self.act(action);
                }
            } else if first == '\r' {
                self.go_to_column(0);
            } else if first == char::from(BACKSPACE) {
                self.go_left(1);
            } else {
                length = memchr3(ESCAPE, b'\r', BACKSPACE, rest.as_bytes()).unwrap_or(rest.len());
                self.print(&rest[..length]);
            }
            rest = &rest[length..];
        }
    }

    /// `text` holds nothing that moves the cursor but line feeds.
    fn print(&mut self, mut text: &str) {
        while !text.is_empty() {
            if self.cursor.at == self.text.len() && self.cursor.beyond == 0 {
                return self.append(text);
            }
            let length = memchr(b'\n', text.as_bytes()).unwrap_or(text.len());
            match length {
                0 => self.next_line(),
                _ => self.overwrite(&text[..length]),
            }
            text = &text[length.max(1)..];
        }
    }

    fn append(&mut self, text: &str) {
        if let Some(last) = memrchr(b'\n', text.as_bytes()) {
            self.line_feeds += count_line_feeds(text);
            self.cursor.line = self.text.len() + last + 1;
        }
        self.text.push_str(text);
        self.cursor = Cursor { row: self.scrolled + self.line_feeds, at: self.text.len(), beyond: 0, ..self.cursor };
    }

    fn next_line(&mut self) {
        if self.line_end() == self.text.len() {
            self.append("\n");
        } else {
            self.go_to(self.cursor.row + 1, 0);
        }
    }

    /// Writing from the first column begins a new frame, so nothing of a longer one is left standing.
    fn overwrite(&mut self, text: &str) {
        let Cursor { line, at, beyond, .. } = self.cursor;
        let end = if at == line { self.line_end() } else { self.walk_right(at, text.chars().count()).0 };
        let text = " ".repeat(beyond) + text;
        self.replace(at..end, &text);
        self.cursor = Cursor { at: at + text.len(), beyond: 0, ..self.cursor };
    }

    /// `range` starts in the cursor's line.
    fn replace(&mut self, range: Range<usize>, text: &str) {
        if range.start < self.reported {
            self.reported = self.cursor.line;
        }
        self.text.replace_range(range, text);
    }

    fn act(&mut self, action: Action) {
        let Cursor { row, line, at, .. } = self.cursor;
        match action {
            Action::Nothing => {}
            Action::Up(count) => self.go_to(row.saturating_sub(count), self.column()),
            Action::Down(count) => self.go_to(row + count, self.column()),
            Action::Left(count) => self.go_left(count),
            Action::Right(count) => self.go_to_column(self.column() + count),
            Action::PreviousLine(count) => self.go_to(row.saturating_sub(count), 0),
            Action::NextLine(count) => self.go_to(row + count, 0),
            Action::Column(column) => self.go_to_column(column),
            Action::Jump => self.go_to_new_line(),
            Action::Save => self.saved = Some((row, self.column())),
            Action::Restore => self.saved.into_iter().for_each(|(row, column)| self.go_to(row, column)),
            Action::EraseRight => self.replace(at..self.line_end(), ""),
            Action::EraseLeft => self.erase(line..self.walk_right(at, 1).0),
            Action::EraseLine => self.erase(line..self.line_end()),
            Action::EraseBelow => {
                self.replace(at..self.text.len(), "");
                self.line_feeds = row - self.scrolled;
            }
        }
    }

    /// Removes the start of the cursor's line, and keeps the cursor in its column.
    fn erase(&mut self, range: Range<usize>) {
        let column = self.column();
        self.replace(range, "");
        self.go_to_column(column);
    }

    fn line_end(&self) -> usize {
        let at = self.cursor.at;
        memchr(b'\n', &self.text.as_bytes()[at..]).map_or(self.text.len(), |length| at + length)
    }

    fn column(&self) -> usize {
        self.before_cursor().chars().take(LONGEST_MOVE).count() + self.cursor.beyond
    }

    /// The offset that is `count` characters on within the line, and by how many the line falls short.
    fn walk_right(&self, from: usize, count: usize) -> (usize, usize) {
        let passed = self.text[from..].chars().take(count).take_while(|character| *character != '\n');
        passed.fold((from, count), |(at, short), character| (at + character.len_utf8(), short - 1))
    }

    fn go_left(&mut self, count: usize) {
        let within = count.saturating_sub(self.cursor.beyond).min(LONGEST_MOVE);
        self.cursor.at -= self.before_cursor().chars().rev().take(within).map(char::len_utf8).sum::<usize>();
        self.cursor.beyond = self.cursor.beyond.saturating_sub(count);
    }

    fn go_to_column(&mut self, column: usize) {
        (self.cursor.at, self.cursor.beyond) = self.walk_right(self.cursor.line, column.min(LONGEST_MOVE));
    }

    /// Where the top of the screen is cannot be known, so a jump from there keeps both old and new text.
    fn go_to_new_line(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with('\n') {
            self.append("\n");
        }
        let end = self.text.len();
        self.cursor = Cursor { row: self.scrolled + self.line_feeds, line: end, at: end, beyond: 0 };
    }

    /// Stops at the first and last lines that it holds.
    fn go_to(&mut self, row: usize, column: usize) {
        let row = row.clamp(self.scrolled, self.scrolled + self.line_feeds);
        let bytes = self.text.as_bytes();
        let cursor = &mut self.cursor;
        for _ in 0..cursor.row.abs_diff(row).min(LONGEST_MOVE) {
            if row < cursor.row {
                cursor.line = memrchr(b'\n', &bytes[..cursor.line - 1]).map_or(0, |end| end + 1);
                cursor.row -= 1;
            } else {
                cursor.line += memchr(b'\n', &bytes[cursor.line..]).map_or(0, |end| end + 1);
                cursor.row += 1;
            }
        }
        self.go_to_column(column);
    }
}

fn count_line_feeds(text: &str) -> usize {
    memchr_iter(b'\n', text.as_bytes()).count()
}
