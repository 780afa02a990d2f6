//! Characters that look like others, or like nothing, which models often fail to copy.

use std::fmt::Write;

/// The ASCII that `character` passes for, if it is a look-alike.
fn passes_for(character: char) -> Option<&'static str> {
    match character {
        _ if character.is_ascii() => None,
        '\u{2018}'..='\u{201b}' | '\u{2032}' => Some("'"),
        '\u{201c}'..='\u{201f}' | '\u{2033}' => Some("\""),
        '\u{2010}'..='\u{2015}' | '\u{2212}' => Some("-"),
        '\u{2026}' => Some("..."),
        // Combining accents, which macOS keeps apart from their letters, and marks of no width.
        '\u{300}'..='\u{36f}' | '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{fe0f}' | '\u{feff}' => Some(""),
        _ => character.is_whitespace().then_some(" "),
    }
}

/// `text` with each look-alike as the ASCII that it passes for.
pub(crate) fn plain(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    for character in text.chars() {
        match passes_for(character) {
            Some(ascii) => plain.push_str(ascii),
            None => plain.push(character),
        }
    }
    plain
}

/// `text` with each look-alike as its JSON escape, such as `\u202f`.
pub(crate) fn escaped(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match passes_for(character) {
            Some(_) => drop(write!(escaped, "\\u{:04x}", u32::from(character))),
            None => escaped.push(character),
        }
    }
    escaped
}
