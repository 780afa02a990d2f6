//! Guessing which name a slip was meant to be.

/// Below this likeness a guess misleads more often than it helps.
const ALIKE: f64 = 0.7;
/// Comparing takes time by the product of the lengths.
const LONGEST_NAME: usize = 128;

/// The one of `names` that `slip` most likely stands for. Letter case and punctuation do not count.
pub fn nearest<'a>(slip: &str, names: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let slip = letters(slip);
    let scored = names.into_iter().map(|name| (strsim::normalized_damerau_levenshtein(&slip, &letters(name)), name));
    let (likeness, name) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (likeness >= ALIKE).then_some(name)
}

fn letters(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).take(LONGEST_NAME).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_finds_its_name_and_another_word_finds_none() {
        let names = ["web_fetch", "web_search"];
        assert_eq!(nearest("WebSerach", names), Some("web_search"));
        assert_eq!(nearest("bash", names), None);
    }
}
