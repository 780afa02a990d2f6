//! What a terminal has shown, as lines of plain text, in bounded memory.

use std::collections::VecDeque;

use encoding_rs::{Decoder, UTF_8};

/// A longer line is broken in two.
const LONGEST_LINE: usize = 16 << 10;

#[derive(Clone, Copy)]
enum Escape {
    None,
    Started,
    /// A control sequence, such as a colour.
    Control,
    /// A string, such as a window's title.
    Text,
}

pub(super) struct Screen {
    decoder: Decoder,
    escape: Escape,
    /// Those that have ended, with their line feeds.
    lines: VecDeque<String>,
    bytes: usize,
    most: (usize, usize),
    /// How many lines have ever ended.
    ended: usize,
    open: String,
    /// The cursor is back at the start, so more text replaces the line, as a progress bar's does.
    returned: bool,
    /// The line and the byte up to which it has been reported.
    reported: (usize, usize),
}

impl Screen {
    pub(super) fn new(most_lines: usize, most_bytes: usize) -> Self {
        let (lines, bytes, ended, open, returned, reported) = Default::default();
        let (decoder, most) = (UTF_8.new_decoder_without_bom_handling(), (most_lines, most_bytes));
        Self { decoder, escape: Escape::None, lines, bytes, most, ended, open, returned, reported }
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) {
        let mut text = String::with_capacity(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let _ = self.decoder.decode_to_string(bytes, &mut text, false);
        for character in text.chars() {
            self.escape = match (self.escape, character) {
                (_, '\x1b') => Escape::Started,
                // No sequence spans lines, so binary output cannot hide what follows it.
                (Escape::None, _) | (_, '\n') => {
                    self.put(character);
                    Escape::None
                }
                (Escape::Started, '[') => Escape::Control,
                (Escape::Started, ']' | 'P' | 'X' | '^' | '_') => Escape::Text,
                (Escape::Started, ' '..='/') | (Escape::Control, ' '..='?') => self.escape,
                (Escape::Started | Escape::Control, _) | (Escape::Text, '\x07') => Escape::None,
                (Escape::Text, _) => Escape::Text,
            };
        }
    }

    fn put(&mut self, character: char) {
        match character {
            '\n' => self.end_line(),
            '\r' => self.returned = true,
            '\x08' => self.cut_to(self.open.char_indices().next_back().map_or(0, |(at, _)| at)),
            _ if character.is_control() && character != '\t' => {}
            _ => {
                if std::mem::take(&mut self.returned) {
                    self.cut_to(0);
                } else if self.open.len() >= LONGEST_LINE {
                    self.end_line();
                }
                self.open.push(character);
            }
        }
    }

    fn cut_to(&mut self, length: usize) {
        self.open.truncate(length);
        self.reported = self.reported.min((self.ended, length));
    }

    fn end_line(&mut self) {
        let line = std::mem::take(&mut self.open) + "\n";
        (self.bytes, self.ended, self.returned) = (self.bytes + line.len(), self.ended + 1, false);
        self.lines.push_back(line);
        while self.lines.len() > self.most.0 || self.bytes > self.most.1 {
            self.bytes -= self.lines.pop_front().map_or(0, |line| line.len());
        }
    }

    pub(super) fn ended(&self) -> usize {
        self.ended
    }

    /// The line that has not ended, which is where a prompt stands.
    pub(super) fn prompt(&self) -> &str {
        if self.returned { "" } else { &self.open }
    }

    fn all(&self) -> impl Iterator<Item = &String> {
        self.lines.iter().chain([&self.open])
    }

    /// What has come since the last report.
    pub(super) fn report(&mut self) -> String {
        let (line, byte) = std::mem::replace(&mut self.reported, (self.ended, self.open.len()));
        let first_kept = self.ended - self.lines.len();
        let mut text: String = self.all().skip(line.saturating_sub(first_kept)).map(String::as_str).collect();
        if line < first_kept {
            return format!("[{} earlier lines are no longer kept]\n{text}", first_kept - line);
        }
        text.split_off(byte)
    }

    /// Up to `count` lines that end `offset` before the newest, and how many there are.
    pub(super) fn page(&self, offset: usize, count: usize) -> (String, usize) {
        let total = self.lines.len() + usize::from(!self.open.is_empty());
        let end = total.saturating_sub(offset);
        (self.all().take(end).skip(end.saturating_sub(count)).map(String::as_str).collect(), total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_reads_the_same_wherever_it_is_split() {
        let raw = "\x1b[1;31mcafé\x1b[0m\r\n\x1b]0;title\x07\x1b(B10%\r100%\r\n\x1b]cut\n世x\x08界\0> ".as_bytes();
        for at in 0..raw.len() {
            let mut screen = Screen::new(9, 999);
            screen.feed(&raw[..at]);
            screen.feed(&raw[at..]);
            assert_eq!(screen.page(0, 9), ("café\n100%\n\n世界> ".into(), 4), "{at}");
        }
    }

    #[test]
    fn a_report_gives_each_thing_once_and_a_redrawn_line_again() {
        let mut screen = Screen::new(2, 999);
        let reports = ["a\n> ", "b\né", "\rlonger", "\n1\n2\n3\n"].map(|output| {
            screen.feed(output.as_bytes());
            screen.report()
        });
        assert_eq!(reports, ["a\n> ", "b\né", "longer", "[2 earlier lines are no longer kept]\n2\n3\n"]);
        assert_eq!(screen.page(1, 5), ("2\n".into(), 2));
    }

    #[test]
    fn an_endless_line_takes_bounded_memory() {
        let mut screen = Screen::new(999, 2 * LONGEST_LINE);
        screen.feed("界".repeat(10 * LONGEST_LINE).as_bytes());
        assert!(screen.page(0, 999).0.len() <= 3 * LONGEST_LINE + 3);
    }
}
