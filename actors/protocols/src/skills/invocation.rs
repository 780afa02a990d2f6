//! From a name to the text that the model gets.

use troupe_kernel::Fault;
use troupe_markdown::Document;
use troupe_messages::agent::Agent;
use troupe_messages::command::Prompts;
use troupe_messages::content::{Message, Source};
use troupe_text::plain;

use super::file::Skill;
use super::library::Skills;
use super::{arguments, attachments, escape};
use crate::layout::Layout;
use crate::project;

/// Claude Code runs such commands before the model sees the text. As calls of the model they pass through the
/// sandbox, approvals and hooks, and are logged.
const UNRUN: &str =
    "\n\nThe commands marked with `!` have not been run. Run them first, and use their output in their place.";

/// The skill that a name stands for. A command in a subfolder also answers to its last part, if no other does.
pub(super) fn named<'a>(skills: &'a Skills, name: &str) -> Option<&'a Skill> {
    let name = name.to_lowercase();
    let bare = name.strip_prefix(Prompts::PREFIX).unwrap_or(&name);
    let by_last_part = || {
        let ending = format!(":{bare}");
        let mut fitting = skills.values().filter(|skill| skill.is_command && skill.name.ends_with(&ending));
        fitting.next().filter(|_| fitting.next().is_none())
    };
    skills.get(&name).or_else(|| skills.get(bare)).or_else(by_last_part)
}

/// The skills that a person has named as `/name`, each once. A command counts only as the first word,
/// since many are named like folders: `/build`, `/test`.
pub(super) async fn invoked(agent: &Agent, typed: &str, skills: &Skills) -> Vec<Message> {
    let mut messages = Vec::new();
    let mut done = Vec::new();
    let mut rest = typed;
    for (position, word) in typed.split_whitespace().enumerate() {
        rest = rest.trim_start().strip_prefix(word).unwrap_or_default();
        let Some(skill) = word.strip_prefix('/').and_then(|name| named(skills, name)) else { continue };
        if !skill.for_user || (skill.is_command && position > 0) || done.contains(&&skill.name) {
            continue;
        }
        done.push(&skill.name);
        let text = with_arguments(agent, skill, rest.trim()).await.unwrap_or_else(|why| {
            let notice = format!("{word} could not be used: {why}");
            tracing::warn!("{}", plain(&notice));
            notice
        });
        messages.push(Message::notice(Source::new("skill-invocation").with("name", &*skill.name), text));
    }
    messages
}

async fn with_arguments(agent: &Agent, skill: &Skill, typed: &str) -> Result<String, Fault> {
    let text = filled_in(&load(agent, skill).await?, typed)?;
    let files = attachments::attach(agent, skill, &text).await.map_err(|error| error.message)?;
    Ok(render(skill, &text) + &files)
}

/// A skill's instructions, for the model that asks for them.
pub(super) async fn instructions(agent: &Agent, skill: &Skill, given: Option<&str>) -> Result<String, Fault> {
    let document = load(agent, skill).await?;
    let text = match given {
        Some(given) => filled_in(&document, given.trim())?,
        None => document.body,
    };
    Ok(render(skill, &text))
}

fn filled_in(document: &Document, typed: &str) -> Result<String, Fault> {
    arguments::fill_in(&document.body, &document.words("arguments").unwrap_or_default(), typed)
}

/// The file as it is now, with its folders filled in.
async fn load(agent: &Agent, skill: &Skill) -> Result<Document, Fault> {
    let file = skill.file.clone();
    let loaded = tokio::task::spawn_blocking(move || project::document(&file)).await?;
    let mut document = loaded.map_err(|why| format!("cannot load {}: {why}", skill.file.display()))?;
    document.body = document
        .body
        .replace("${CLAUDE_SKILL_DIR}", &folder(skill))
        .replace("${CLAUDE_PROJECT_DIR}", &Layout::at_load(agent).root.to_string_lossy())
        .replace("${CLAUDE_SESSION_ID}", agent.id().as_str());
    Ok(document)
}

fn folder(skill: &Skill) -> String {
    skill.file.parent().unwrap_or(&skill.file).to_string_lossy().into_owned()
}

fn render(skill: &Skill, text: &str) -> String {
    let name = escape(&skill.name).replace('"', "&quot;");
    let has_commands = text.split_whitespace().any(|word| word.starts_with("!`") || word == "```!");
    let unrun = if has_commands { UNRUN } else { "" };
    if skill.is_command {
        return format!("The command /{name} stands for this:\n<command>\n{text}\n</command>{unrun}");
    }
    format!(
        "<skill_content name=\"{name}\">\n<skill_resources>\nBase directory for this skill: {}\n\
         Its relative paths start there. Read those files only when you need them.\n</skill_resources>\n\n\
         <skill_instructions>\n{text}\n</skill_instructions>\n</skill_content>{unrun}",
        escape(&folder(skill)),
    )
}
