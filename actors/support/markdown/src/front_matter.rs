//! Front matter as people write it, which is often not quite YAML.

use serde_json::{Map, Value};

/// A file's front matter and the text below it.
///
/// Keys match in any letter case, and with or without `-` and `_`.
#[derive(Debug, Default, PartialEq)]
pub struct Document {
    fields: Map<String, Value>,
    /// The text, trimmed, with `\n` between its lines.
    pub body: String,
}

impl Document {
    /// Splits `text`, which has no byte order mark. It fails only if the front matter never ends.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let lines: Vec<_> = text.trim().lines().collect();
        let is_fence = |line: &&str| line.trim_end() == "---";
        if !lines.first().is_some_and(is_fence) {
            return Ok(Self { fields: Map::new(), body: lines.join("\n") });
        }
        let length = lines[1..].iter().position(is_fence).ok_or("its front matter has no closing `---`")?;
        let head = &lines[1..=length];
        let body = &lines[length + 2..];
        // Text pasted from a web page has no-break spaces, which YAML does not take for spaces.
        let head = head.join("\n").replace('\u{a0}', " ");
        let mut fields = Map::new();
        for (key, value) in yaml(&head).map_or_else(|| loosely(&head), Vec::from_iter) {
            fields.entry(plain_key(&key)).or_insert(value);
        }
        Ok(Self { fields, body: body.join("\n").trim().to_owned() })
    }

    /// Whether any key is set.
    pub fn has_front_matter(&self) -> bool {
        !self.fields.is_empty()
    }

    /// A value as one line of text, unless it is empty.
    pub fn text(&self, key: &str) -> Option<String> {
        let line = prose(self.get(key)?).split_whitespace().collect::<Vec<_>>().join(" ");
        Some(line).filter(|line| !line.is_empty())
    }

    /// A value that is true or false. Anything else is an error, as a guess could lift a restriction.
    pub fn flag(&self, key: &str) -> Result<Option<bool>, String> {
        match self.text(key).map(|text| text.to_lowercase()).as_deref() {
            None => Ok(None),
            Some("true" | "yes" | "on" | "1") => Ok(Some(true)),
            Some("false" | "no" | "off" | "0") => Ok(Some(false)),
            Some(_) => Err(format!("`{key}` must be true or false")),
        }
    }

    /// A list, or text with commas between its items.
    pub fn list(&self, key: &str) -> Option<Vec<String>> {
        self.items(key, |letter| letter == ',')
    }

    /// As [`Document::list`], but spaces also separate items.
    pub fn words(&self, key: &str) -> Option<Vec<String>> {
        self.items(key, |letter| letter == ',' || letter.is_whitespace())
    }

    fn get(&self, key: &str) -> Option<&Value> {
        self.fields.get(&plain_key(key)).filter(|value| !value.is_null())
    }

    fn items(&self, key: &str, separates: fn(char) -> bool) -> Option<Vec<String>> {
        Some(match self.get(key)? {
            Value::Array(items) => items.iter().flat_map(|item| split(&prose(item), separates)).collect(),
            value => {
                let text = prose(value);
                split(text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(&text), separates)
            }
        })
    }
}

fn plain_key(key: &str) -> String {
    key.to_lowercase().replace(['-', '_'], "")
}

fn yaml(text: &str) -> Option<Map<String, Value>> {
    serde_saphyr::from_str::<Option<Map<String, Value>>>(text).ok().map(Option::unwrap_or_default)
}

/// Reads each key by itself, so that one which is not YAML costs no other its meaning.
fn loosely(head: &str) -> Vec<(String, Value)> {
    let first = head.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
    let margin = &first[..first.len() - first.trim_start().len()];
    let mut entries: Vec<(&str, String)> = Vec::new();
    for line in head.lines().map(|line| line.strip_prefix(margin).unwrap_or(line)) {
        match (key_of(line), entries.last_mut()) {
            (Some((key, rest)), _) => entries.push((key, rest.to_owned())),
            (None, Some((_, text))) if !line.starts_with('#') => text.extend(["\n", line]),
            (None, _) => {}
        }
    }
    let value = |text: &str| {
        let parsed = yaml(&format!("key: {text}")).and_then(|mut entry| entry.remove("key"));
        parsed.unwrap_or_else(|| as_written(text.trim()))
    };
    entries.into_iter().map(|(key, text)| (key.to_owned(), value(&text))).collect()
}

/// The key that a line starts with, and the rest of the line.
fn key_of(line: &str) -> Option<(&str, &str)> {
    let (key, rest) = line.split_once(':').map(|(key, rest)| (key.trim_end(), rest))?;
    let fits = |letter: char| letter.is_ascii_alphanumeric() || matches!(letter, '-' | '_');
    let is_key = key.starts_with(|letter: char| letter.is_ascii_alphabetic()) && key.chars().all(fits);
    is_key.then_some((key, rest))
}

/// A value that is not YAML, such as `Use when: asked` or a list with the item `**/*.ts`.
fn as_written(text: &str) -> Value {
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let items: Option<Vec<_>> = lines.map(|line| line.strip_prefix('-').map(without_comment)).collect();
    items.map_or_else(|| unquoted(text).into(), Value::from)
}

fn without_comment(item: &str) -> &str {
    item.split_once(" #").map_or(item, |(item, _)| item).trim()
}

fn unquoted(text: &str) -> &str {
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(text)
}

/// Any value as text. YAML takes `[draft]` for a list, and an indented `Use when: asked` for a mapping.
fn prose(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(prose).collect::<Vec<_>>().join(", "),
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| format!("{key}: {}", prose(value))).collect::<Vec<_>>().join(" ")
        }
        other => other.to_string(),
    }
}

/// Splits outside brackets, which keeps `*.{ts,tsx}` and `Bash(git add *)` whole.
fn split(text: &str, separates: fn(char) -> bool) -> Vec<String> {
    let mut depth = 0_usize;
    let items = text.split(|letter| {
        match letter {
            '(' | '{' => depth += 1,
            ')' | '}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth == 0 && separates(letter)
    });
    let items = items.map(|item| item.trim().trim_matches(['"', '\'']));
    items.filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head(lines: &str) -> Document {
        Document::parse(&format!("---\n{lines}\n---\nBody")).expect("closed front matter")
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let clean = "---\nname: pdf\ndescription: 'Use when: asked'\n---\nOne\n\n---\nTwo\n";
        for variant in [
            clean.to_owned(),
            clean.replace('\n', "\r\n"),
            format!("\n{}", clean.replace("---\nname", "--- \nName")),
            clean.replace('\n', "\r"),
            clean.replace('\'', ""),
            clean.replace(' ', "\u{a0}"),
            clean.replace("name: pdf", "name:pdf"),
            clean.replace("'Use when: asked'", ">\n  Use when:\n  asked"),
            clean.replace("'Use when: asked'", "\n  Use when: asked"),
            clean.replace("'Use when: asked'", "Use when:\n\tasked"),
            clean.replace("name: pdf\ndescription: 'Use when: asked'", "  name: pdf\n  description: Use when: asked"),
            clean.replace("name: pdf", "# a comment\nname: pdf\nglobs: **/*.pdf\nname: again"),
        ] {
            let read = Document::parse(&variant).expect("a document");
            let fields = [read.text("name"), read.text("description")].map(Option::unwrap_or_default);
            assert_eq!(fields, ["pdf", "Use when: asked"], "{variant:?}");
            assert_eq!(read.body, "One\n\n---\nTwo", "{variant:?}");
        }
    }

    #[test]
    fn a_list_may_be_written_in_any_of_the_usual_ways() {
        for lines in [
            "paths: **/*.{ts,tsx}, my docs/**",
            "paths: \"**/*.{ts,tsx}\", \"my docs/**\"",
            "paths: [**/*.{ts,tsx}, my docs/**]",
            "paths: ['**/*.{ts,tsx}', my docs/**]",
            "paths:\n  - **/*.{ts,tsx} # code\n  # prose\n  - \"my docs/**\"",
            "paths:\n- '**/*.{ts,tsx}'\n- my docs/**\nhint: [a] [b]",
        ] {
            assert_eq!(head(lines).list("paths").unwrap_or_default(), ["**/*.{ts,tsx}", "my docs/**"], "{lines}");
        }
        let tools = head("tools: Read Bash(git add *, ls),Grep").words("tools");
        assert_eq!(tools.unwrap_or_default(), ["Read", "Bash(git add *, ls)", "Grep"]);
        assert_eq!((head("tools: []").words("tools"), head("tools:").words("tools")), (Some(Vec::new()), None));
    }

    #[test]
    fn a_restriction_survives_loose_prose_and_is_never_guessed() {
        let loose = head("description: Examples: <x>\nuser: \"go\" now\n</x>\ndisableModelInvocation: Yes");
        assert_eq!(loose.flag("disable-model-invocation"), Ok(Some(true)));
        assert_eq!(head("hidden: perhaps").flag("hidden"), Err("`hidden` must be true or false".into()));
        assert!(Document::parse("---\ntools: Read\nBody").is_err());
    }
}
