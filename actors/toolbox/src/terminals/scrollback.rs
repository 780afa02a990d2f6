//! What a terminal has shown, as lines of plain text, in bounded memory.

use troupe_screen::Screen;

pub(super) struct Scrollback {
    screen: Screen,
    most_lines: usize,
    most_bytes: usize,
    /// How many lines have ever ended.
    ended: usize,
    /// How many were dropped before they were reported.
    missed: usize,
}

impl Scrollback {
    pub(super) fn new(most_lines: usize, most_bytes: usize) -> Self {
        Self { screen: Screen::default(), most_lines, most_bytes, ended: 0, missed: 0 }
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) {
        self.screen.feed(bytes);
        self.ended += bytes.iter().filter(|byte| **byte == b'\n').count();
        let text = self.screen.text();
        let extra_lines = self.screen.line_feeds().saturating_sub(self.most_lines);
        let extra_bytes: usize = text.split_inclusive('\n').take(extra_lines).map(str::len).sum();
        let dropped = self.screen.scroll_out(extra_bytes.max(text.len().saturating_sub(self.most_bytes)));
        self.missed += dropped.text[dropped.reported..].lines().count();
    }

    pub(super) fn ended(&self) -> usize {
        self.ended
    }

    /// The line that has not ended, which is where a prompt stands.
    pub(super) fn prompt(&self) -> &str {
        self.screen.before_cursor()
    }

    /// What has come since the last report.
    pub(super) fn report(&mut self) -> String {
        let text = printable(self.screen.report());
        match std::mem::take(&mut self.missed) {
            0 => text,
            missed => format!("[{missed} earlier lines are no longer kept]\n{text}"),
        }
    }

    /// Up to `count` lines that end `offset` before the newest, and how many there are.
    pub(super) fn page(&self, offset: usize, count: usize) -> (String, usize) {
        let lines = self.screen.text().split_inclusive('\n');
        let total = lines.clone().count();
        let end = total.saturating_sub(offset);
        (lines.take(end).skip(end.saturating_sub(count)).map(printable).collect(), total)
    }
}

/// Without bells and the like.
fn printable(text: &str) -> String {
    text.replace(|character: char| character.is_control() && !matches!(character, '\n' | '\t'), "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_gives_each_thing_once_and_counts_what_was_dropped() {
        let mut scrollback = Scrollback::new(2, 999);
        let reports = ["a\x07\r\n> ", "b\né", "\rlonger", "\n1\n2\n3\n"].map(|output| {
            scrollback.feed(output.as_bytes());
            scrollback.report()
        });
        assert_eq!(reports, ["a\n> ", "b\né", "longer", "[2 earlier lines are no longer kept]\n2\n3\n"]);
        assert_eq!(scrollback.page(1, 5), ("2\n".into(), 2));
    }

    #[test]
    fn an_endless_line_takes_bounded_memory() {
        let mut scrollback = Scrollback::new(999, 100);
        scrollback.feed("界".repeat(1000).as_bytes());
        assert_eq!(scrollback.page(0, 999), ("界".repeat(33), 1));
    }
}
