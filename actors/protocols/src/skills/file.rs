//! One `SKILL.md`: front matter, then instructions.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::project::{self, MAX_FILE_BYTES};

#[derive(Debug, PartialEq)]
pub(super) struct Skill {
    pub(super) name: String,
    pub(super) description: String,
    pub(super) file: PathBuf,
    /// Whether the model may load it by itself.
    pub(super) for_model: bool,
    /// Whether a person may, with `/name`.
    pub(super) for_user: bool,
}

/// A skill and its instructions. `name` is its folder's or file's, for when it gives none that can be typed.
pub(super) fn load(file: &Path, name: &str) -> Result<(Skill, String), String> {
    parse(file, name, &project::read(file, MAX_FILE_BYTES).map_err(|error| error.to_string())?)
}

fn parse(file: &Path, name: &str, bytes: &[u8]) -> Result<(Skill, String), String> {
    let whole = project::text(bytes)?.replace("\r\n", "\n").replace('\r', "\n");
    let mut lines = whole.trim_start().lines().peekable();
    let is_fence = |line: &&str| line.trim_end() == "---";
    let mut fields = Map::new();
    if lines.next_if(is_fence).is_some() {
        let head: Vec<_> = std::iter::from_fn(|| lines.next_if(|line| !is_fence(line))).collect();
        lines.next().ok_or("its front matter has no closing `---`")?;
        fields = front_matter(&head)?;
    }
    let body = lines.collect::<Vec<_>>().join("\n").trim().to_owned();
    let text = |key: &str| fields.get(key).and_then(Value::as_str).map(str::trim).filter(|text| !text.is_empty());
    let can_be_typed = |name: &&str| name.chars().all(|letter| letter.is_alphanumeric() || "-_.:".contains(letter));
    let opening = body.lines().map(|line| line.trim_start_matches('#').trim()).find(|line| !line.is_empty());
    let description = text("description").or(opening).ok_or("it is empty")?;
    let skill = Skill {
        name: text("name").filter(can_be_typed).unwrap_or(name).to_lowercase().replace(char::is_whitespace, "-"),
        description: description.split_whitespace().collect::<Vec<_>>().join(" "),
        file: file.to_owned(),
        for_model: !flag(&fields, "disable-model-invocation")?.unwrap_or(false),
        for_user: flag(&fields, "user-invocable")?.unwrap_or(true),
    };
    Ok((skill, body))
}

/// The fields, under keys in lower case and without `-` or `_`.
fn front_matter(lines: &[&str]) -> Result<Map<String, Value>, String> {
    let read = |yaml: String| serde_saphyr::from_str::<Option<Map<String, Value>>>(&yaml);
    // Text pasted from a web page has no-break spaces, which YAML does not take for spaces.
    let lines: Vec<_> = lines.iter().map(|line| line.replace('\u{a0}', " ")).collect();
    // Other tools take prose such as `description: Use when: asked`, which is not YAML.
    let quoted = lines.iter().map(|line| match line.split_once(": ") {
        Some((key @ ("description" | "argument-hint"), text)) if !text.trim_start().starts_with(['|', '>']) => {
            format!("{key}: {}", Value::from(text))
        }
        _ => line.clone(),
    });
    let fields = read(lines.join("\n")).or_else(|error| read(quoted.collect::<Vec<_>>().join("\n")).map_err(|_| error));
    let fields = fields.map_err(|error| {
        format!("its front matter is not YAML: {}", error.to_string().lines().next().unwrap_or_default())
    })?;
    Ok(fields.into_iter().flatten().map(|(key, value)| (plain_key(&key), value)).collect())
}

fn plain_key(key: &str) -> String {
    key.to_lowercase().replace(['-', '_'], "")
}

/// A guess here could offer the model a skill that was meant for people only.
fn flag(fields: &Map<String, Value>, key: &str) -> Result<Option<bool>, String> {
    let Some(value) = fields.get(&plain_key(key)) else { return Ok(None) };
    match value.to_string().to_lowercase().trim_matches('"') {
        "true" | "yes" | "on" | "1" => Ok(Some(true)),
        "false" | "no" | "off" | "0" => Ok(Some(false)),
        _ => Err(format!("`{key}` must be true or false")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<(String, String, bool, String), String> {
        let (skill, body) = parse(Path::new("SKILL.md"), "Folder", text.as_bytes())?;
        Ok((skill.name, skill.description, skill.for_model, body))
    }

    #[test]
    fn a_file_as_people_save_it_reads_like_a_clean_one() {
        let clean = "---\nname: pdf\ndescription: 'Use when: asked'\n---\nOne\n\n---\nTwo\n";
        assert_eq!(read(clean), Ok(("pdf".into(), "Use when: asked".into(), true, "One\n\n---\nTwo".into())));
        for variant in [
            format!("\u{feff}{}", clean.replace('\n', "\r\n")),
            format!("\n{}", clean.replace("---\nname: pdf", "--- \nName: PDF")),
            clean.replace('\n', "\r"),
            clean.replace('\'', ""),
            clean.replace(' ', "\u{a0}"),
            clean.replace("'Use when: asked'", ">\n  Use when:\n  asked"),
        ] {
            assert_eq!(read(&variant), read(clean), "{variant:?}");
        }
    }

    #[test]
    fn what_is_missing_comes_from_the_folder_and_the_text() {
        assert_eq!(read("# Deploy\nGo"), Ok(("folder".into(), "Deploy".into(), true, "# Deploy\nGo".into())));
        assert_eq!(
            read("---\ndisableModelInvocation: Yes\n---\nGo"),
            Ok(("folder".into(), "Go".into(), false, "Go".into()))
        );
    }

    #[test]
    fn what_is_ambiguous_is_refused_with_the_cause() {
        for (text, cause) in [
            ("", "empty"),
            ("---\nname: a\nGo", "closing"),
            ("---\ndisable-model-invocation: perhaps\n---\nGo", "true or false"),
            ("-\0-\0-\0", "UTF-8"),
        ] {
            assert!(read(text).is_err_and(|why| why.contains(cause)), "{text:?}");
        }
    }
}
