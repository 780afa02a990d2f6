//! Text on its way to a person's terminal or shell.

use std::borrow::Cow;

/// `text` with every character that could command a terminal written out, such as `\u{1b}`.
/// It goes character by character, so a sequence that is split across calls is harmless too.
pub fn plain(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.replace("\r\n", "\n").chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || (character.is_control() && !matches!(character, '\n' | '\t')) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// The start of `text`, on one line.
pub fn glimpse(text: &str) -> String {
    const WIDTH: usize = 100;
    let mut characters = text.split_whitespace().flat_map(|word| std::iter::once(' ').chain(word.chars())).skip(1);
    let mut line: String = characters.by_ref().take(WIDTH).collect();
    line.extend(characters.next().map(|_| '…'));
    line
}

/// `word` as one argument of a shell command.
pub fn quoted(word: &str) -> Cow<'_, str> {
    // With NUL allowed, nothing is refused. A shell cannot be handed one, so that fails where it is run.
    shlex::Quoter::new().allow_nul(true).quote(word).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_become_text() {
        assert_eq!(plain("a\x1b[2J\u{9b}\rb\u{202e}\r\n\té"), "a\\u{1b}[2J\\u{9b}\\rb\\u{202e}\n\té");
    }

    #[test]
    fn a_glimpse_is_one_short_line() {
        assert_eq!(glimpse("  one\n\ttwo "), "one two");
        assert_eq!(glimpse(&"é".repeat(101)), "é".repeat(100) + "…");
    }

    #[test]
    fn only_unsafe_words_are_quoted() {
        assert_eq!([quoted("a/b-1"), quoted("it's $x"), quoted("")], ["a/b-1", r#""it's "'$x'"#, "''"]);
    }
}
