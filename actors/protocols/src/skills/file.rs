//! What one `SKILL.md` or command file says of itself.

use std::path::PathBuf;

use troupe_markdown::Document;

use crate::discovery::{Category, Found};
use crate::project;

/// A skill, or a command, which is a skill that is named by its path.
pub(super) struct Skill {
    pub(super) name: String,
    pub(super) description: String,
    /// What to type after its name.
    pub(super) hint: Option<String>,
    pub(super) file: PathBuf,
    pub(super) is_command: bool,
    pub(super) in_project: bool,
    /// Whether the model may load it by itself.
    pub(super) for_model: bool,
    /// Whether a person may, with `/name`.
    pub(super) for_user: bool,
}

impl Skill {
    pub(super) fn new(found: &Found, document: &Document) -> Result<Self, String> {
        let is_command = found.category == Category::Command;
        let can_be_typed =
            |name: &String| name.chars().all(|letter| letter.is_alphanumeric() || "-_.:".contains(letter));
        let own_name = document.text("name").filter(|name| !is_command && can_be_typed(name));
        let mut description = project::description(document).ok_or("it is empty")?;
        if let Some(occasion) = document.text("when_to_use") {
            description = format!("{description} {occasion}");
        }
        // A command's first line is too little for a model to choose it by.
        let is_described = !is_command || document.text("description").is_some();
        Ok(Self {
            name: project::typable(own_name.as_ref().unwrap_or(&found.name)),
            description,
            hint: document.text("argument-hint"),
            file: found.real.clone(),
            is_command,
            in_project: found.in_project,
            for_model: !document.flag("disable-model-invocation")?.unwrap_or(false) && is_described,
            for_user: document.flag("user-invocable")?.unwrap_or(true),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(category: Category, text: &str) -> Result<(String, String, bool), String> {
        let found = Found { name: "My Folder".into(), path: "a".into(), real: "a".into(), category, in_project: true };
        Skill::new(&found, &Document::parse(text)?).map(|skill| (skill.name, skill.description, skill.for_model))
    }

    #[test]
    fn what_is_missing_comes_from_the_path_and_the_text() {
        for (category, text, (name, description, for_model)) in [
            (Category::Skill, "# Deploy\nGo", ("my-folder", "Deploy", true)),
            (Category::Skill, "---\nName: PDF\ndisableModelInvocation: Yes\n---\nGo", ("pdf", "Go", false)),
            (
                Category::Skill,
                "---\nname: PDF tools\nwhen_to_use: When asked.\n---\nGo.",
                ("my-folder", "Go. When asked.", true),
            ),
            (Category::Command, "Go", ("my-folder", "Go", false)),
            (Category::Command, "---\nname: other\ndescription: Ships\n---\nGo", ("my-folder", "Ships", true)),
        ] {
            assert_eq!(read(category, text), Ok((name.into(), description.into(), for_model)), "{text:?}");
        }
    }

    #[test]
    fn what_is_ambiguous_is_refused_with_the_cause() {
        for (text, cause) in [
            ("", "empty"),
            ("---\nname: a\nGo", "closing"),
            ("---\ndisable-model-invocation: perhaps\n---\nGo", "true or false"),
        ] {
            assert!(read(Category::Skill, text).is_err_and(|why| why.contains(cause)), "{text:?}");
        }
    }
}
