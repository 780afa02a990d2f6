//! Putting what follows `/name` in the place of `$ARGUMENTS`, `$1` and their like.

use regex::{Captures, Regex};
use troupe_kernel::Fault;
use troupe_markdown::outside_code_blocks;

/// The most text that arguments may add, however often they are repeated.
const MAX_ADDED_BYTES: usize = 32 << 20;
/// A number takes in the rest of an amount, such as `$0.50` or `$1M`, and is then the number of no word.
const PLACEHOLDER: &str = r"(\\*)\$(ARGUMENTS\[[0-9]+\]|ARGUMENTS|[0-9]+(?:[.,][0-9]|[A-Za-z])?|[A-Za-z0-9_]+)";
/// awk with its options, and then its program.
const AWK: &str = r"(awk(?: +-[Fv] ?(?:'[^']*'|\S+))* +)('[^']*')";
/// Unlike in a shell, `#123`, `it's` and `C:\dir` are ordinary words.
const WORD: &str = r#"'([^']*)'|“([^”]*)”|(?:"[^"]*"|\S)+"#;

/// `template` with its placeholders filled in once. `names` stand for the first words.
pub(super) fn fill_in(template: &str, names: &[String], typed: &str) -> Result<String, Fault> {
    let placeholder = Regex::new(PLACEHOLDER)?;
    let words = words(typed)?;
    let template = escape_awk_fields(template)?;
    let first = first_number(&placeholder, &template, names);
    let word = |index: usize| words.get(index).map(String::as_str);
    // The outer `None` is for what is no placeholder, and the inner for one whose word was not given.
    let value = |key: &str| match key.strip_prefix("ARGUMENTS") {
        Some("") => Some(Some(typed)),
        Some(index) => Some(index.trim_matches(['[', ']']).parse().ok().and_then(word)),
        None if key.starts_with(|letter: char| letter.is_ascii_digit()) => {
            Some(key.parse::<usize>().ok().and_then(|number| number.checked_sub(first?)).and_then(word))
        }
        None => names.iter().position(|name| name == key).map(|index| word(index).or(Some(""))),
    };

    let mut is_used = false;
    let mut added = 0;
    let filled = placeholder.replace_all(&template, |found: &Captures<'_>| match (&found[1], value(&found[2])) {
        ("\\", Some(_)) => found[0][1..].to_owned(),
        (backslashes, Some(Some(value))) if added <= MAX_ADDED_BYTES => {
            is_used = true;
            added += value.len();
            format!("{backslashes}{value}")
        }
        _ => found[0].to_owned(),
    });
    if added > MAX_ADDED_BYTES {
        return Err("its arguments would take more than 32 MiB; save them as a file, and name the file".into());
    }
    Ok(if is_used || typed.is_empty() { filled.into_owned() } else { format!("{filled}\n\nARGUMENTS: {typed}") })
}

/// In `awk '{print $1}'`, the number is that of a field.
fn escape_awk_fields(template: &str) -> Result<String, regex::Error> {
    let field = Regex::new(r"\\?(\$[0-9])")?;
    let escaped = |awk: &Captures<'_>| format!("{}{}", &awk[1], field.replace_all(&awk[2], r"\$1"));
    Ok(Regex::new(AWK)?.replace_all(template, escaped).into_owned())
}

/// The number that stands for the first word, unless the file's numbers are a script's own.
///
/// Claude Code counts from `$0` now, and counted from `$1` before. Files of both ages are in use, and an older one
/// has `$1` and no other way to name the first word.
fn first_number(placeholder: &Regex, template: &str, names: &[String]) -> Option<usize> {
    let keys = |text: &str| -> Vec<String> {
        let unescaped = placeholder.captures_iter(text).filter(|found| &found[1] != "\\");
        unescaped.map(|found| found[2].to_owned()).collect()
    };
    // In a code block, `$0` and `$1` are as likely to be a script's own, so they count only if nothing else does.
    let mut deciding: Vec<_> = outside_code_blocks(template).flat_map(keys).collect();
    if !deciding.iter().any(|key| key.parse::<usize>().is_ok()) {
        if !names.is_empty() || template.contains("$ARGUMENTS") {
            return None;
        }
        deciding = keys(template);
    }
    let has = |wanted: &str| deciding.iter().any(|key| key == wanted);
    let is_newer = has("0") || !names.is_empty() || template.contains("$ARGUMENTS[0]");
    Some(usize::from(has("1") && !is_newer))
}

fn words(typed: &str) -> Result<Vec<String>, regex::Error> {
    let unquoted = |word: Captures<'_>| match word.get(1).or(word.get(2)) {
        Some(inside) => inside.as_str().to_owned(),
        None if word[0].matches('"').count().is_multiple_of(2) => word[0].replace('"', ""),
        None => word[0].to_owned(),
    };
    Ok(Regex::new(WORD)?.captures_iter(typed).map(unquoted).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_of_both_ages_get_their_words() {
        for (template, typed, filled) in [
            ("Fix $ARGUMENTS.", "\"a b\" c", "Fix \"a b\" c."),
            ("$ARGUMENTS[0] to $ARGUMENTS[1], not $ARGUMENTS[2]", "\"a b\" 'c d'", "a b to c d, not $ARGUMENTS[2]"),
            ("Review #$1 as $2", "456 high", "Review #456 as high"),
            ("Move $0 to $1", "a b", "Move a to b"),
            ("Move $ARGUMENTS[0] to $1", "a b", "Move a to b"),
            ("$1|$2|$3|$4|$5", "#12 it's C:\\x --m=\"a b\" “c d”", "#12|it's|C:\\x|--m=a b|c d"),
            ("$1 and $2", "$2 $ARGUMENTS", "$2 and $ARGUMENTS"),
            ("Pay \\$1.00, $15 or $HOME for $ARGUMENTS", "it", "Pay $1.00, $15 or $HOME for it"),
            ("Clean $ARGUMENTS\n```\nawk '{print $1}'\n```", "main", "Clean main\n```\nawk '{print $1}'\n```"),
            ("Lint.", "src only", "Lint.\n\nARGUMENTS: src only"),
            ("Lint $ARGUMENTS.", "", "Lint ."),
        ] {
            assert_eq!(fill_in(template, &[], typed).expect("a text"), filled);
        }
    }

    #[test]
    fn named_arguments_go_by_position() {
        let names = ["issue".to_owned(), "branch".to_owned()];
        assert_eq!(fill_in("$issue on [$branch], $issues", &names, "7").expect("a text"), "7 on [], $issues");
    }

    #[test]
    fn repeated_arguments_have_a_limit() {
        assert!(fill_in(&"$ARGUMENTS ".repeat(1000), &[], &"x".repeat(40_000)).is_err());
    }
}
