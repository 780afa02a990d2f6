//! `@path` in Markdown, which asks for a file to be brought in.

use std::ops::Range;

use pulldown_cmark::{Event, Parser, Tag};

const MAX_REFERENCES: usize = 1000;
const MAX_PATH_BYTES: usize = 1024;
/// Ends a path, as white space does.
const ENDS_PATH: &str = "`\"<>|,;#*，。、；：）」";
/// After a path, these belong to the sentence.
const PUNCTUATION: &str = ".:!?)]'";

/// A word that starts with `@`. Only a look at the disk tells a file from a package or a person.
#[derive(Debug, PartialEq, Eq)]
pub struct Reference {
    /// As written: relative, absolute, or starting with `~`.
    pub path: String,
    /// Where it stands in the text, with its `@`.
    pub span: Range<usize>,
}

/// The first 1,000 references in `text`, apart from those in code and in comments.
pub fn references(text: &str) -> Vec<Reference> {
    if !text.contains('@') {
        return Vec::new();
    }
    let is_literal = |event: &Event<'_>, source: &str| match event {
        Event::Code(_) | Event::Start(Tag::CodeBlock(_)) => true,
        Event::InlineHtml(_) | Event::Start(Tag::HtmlBlock) => source.trim_start().starts_with("<!--"),
        _ => false,
    };
    let signs = outside(text, is_literal)
        .into_iter()
        .flat_map(|part| text[part.clone()].match_indices('@').map(move |(at, _)| part.start + at));
    signs.filter_map(|at| reference(text, at)).take(MAX_REFERENCES).collect()
}

/// The parts of `text` that are in no code block.
pub fn outside_code_blocks(text: &str) -> impl Iterator<Item = &str> {
    outside(text, |event, _| matches!(event, Event::Start(Tag::CodeBlock(_)))).into_iter().map(|part| &text[part])
}

fn outside(text: &str, is_left_out: impl Fn(&Event<'_>, &str) -> bool) -> Vec<Range<usize>> {
    let mut parts = Vec::new();
    let mut start = 0;
    for (event, range) in Parser::new(text).into_offset_iter() {
        if range.start >= start && is_left_out(&event, &text[range.clone()]) {
            parts.push(start..range.start);
            start = range.end;
        }
    }
    parts.push(start..text.len());
    parts
}

fn reference(text: &str, at: usize) -> Option<Reference> {
    // This rules out e-mail addresses, `package@1.2`, URLs and an escaped `\@`.
    let starts_word =
        text[..at].chars().next_back().is_none_or(|before| before.is_whitespace() || "([*\"'（「：".contains(before));
    if !starts_word {
        return None;
    }
    let rest = &text[at + 1..text.floor_char_boundary(at + 1 + MAX_PATH_BYTES)];
    let mut escaped = false;
    let ends = |letter: char| {
        let is_escaped_space = std::mem::replace(&mut escaped, letter == '\\') && letter == ' ';
        !is_escaped_space && (letter.is_whitespace() || ENDS_PATH.contains(letter))
    };
    let word = rest.split(ends).next()?;
    // The text of a link, as in `[@guide.md](guide.md)`.
    let word = word.split("](").next()?.trim_end_matches(|letter| PUNCTUATION.contains(letter));
    (!word.is_empty()).then(|| Reference { path: word.replace("\\ ", " "), span: at..at + 1 + word.len() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(text: &str) -> Vec<String> {
        references(text).into_iter().map(|reference| reference.path).collect()
    }

    #[test]
    fn a_path_ends_where_the_sentence_takes_over() {
        for (text, path) in [
            ("@README", "README"),
            ("Follow @docs/style.md.", "docs/style.md"),
            ("- (see @../a_b_c.md), too", "../a_b_c.md"),
            ("**@~/.claude/mine.md**", "~/.claude/mine.md"),
            ("> @/etc/rules.md#naming", "/etc/rules.md"),
            ("[@guide.md](guide.md)", "guide.md"),
            ("@my\\ notes.md and more", "my notes.md"),
            ("@app/[id]/page.md", "app/[id]/page.md"),
            ("<rules>\n@规则.md。\n</rules>", "规则.md"),
        ] {
            assert_eq!(paths(text), [path], "{text}");
        }
    }

    #[test]
    fn a_text_of_nothing_but_references_costs_a_bounded_amount() {
        let paths = paths(&"(@é".repeat(100_000));
        assert!(paths.len() == MAX_REFERENCES && paths.iter().all(|path| path.len() <= MAX_PATH_BYTES));
    }

    #[test]
    fn code_comments_and_addresses_hold_no_reference() {
        for text in [
            "`@a.md` and ``x ` @b.md``",
            "```\n@a.md\n```",
            "- item\n\n  ~~~sh\n  @a.md\n  ~~~",
            "Code:\n\n    @a.md",
            "<!--\n@a.md\n-->\ntext <!-- @b.md -->",
            "me@example.com, left-pad@1.md, https://example.com/@a.md, \\@a.md, @ and @.",
        ] {
            assert_eq!(paths(text), [""; 0], "{text}");
        }
    }
}
