//! Skills: instructions that the model is told of in a catalogue, and loads when it needs them.
//!
//! The history itself says which catalogue the model has, so there is no state to lose.

mod file;
mod library;

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use troupe_kernel::{Ctx, Fault, Next, Plugin};
use troupe_messages::agent::{Agent, PreStep, Setup, StepDecision};
use troupe_messages::compaction::Restore;
use troupe_messages::content::{Message, Node, Source};
use troupe_messages::tools::{Call, Effects, Tool, ToolError};

use self::file::Skill;
use self::library::{Library, Roots, Skills};
pub(crate) use self::library::{SkillFolders, SkillRegistry};
use crate::project::shorten;

const TOOL: &str = "skill";
const CATALOGUE: &str = "skill-catalog";

/// Gives the model the `skill` tool and the catalogue, and people `/name`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct SkillTool {
    /// How many characters of a description the catalogue shows. Default: 500.
    catalog_description_max_length: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// The skill's name, as the catalogue gives it.
    name: String,
}

impl Plugin for SkillTool {
    const NAME: &'static str = "tool-skill";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let description =
            "Load the instructions of a skill from the catalogue, before you start on a task that it fits.";
        ctx.register(Tool::new(TOOL, description, load).effects(Effects::None))?;
        ctx.register(Restore::messages(CATALOGUE, restore))?;
        let width = self.catalog_description_max_length.unwrap_or(500);
        ctx.on_parallel(move |setup: Arc<Setup>| {
            if !Roots::of(&setup.agent).is_empty() {
                // Innermost, so that it sees the history as compaction has left it.
                setup.agent.ctx().last().around(move |step, next| before_step(step, next, width));
            }
            std::future::ready(Ok(()))
        });
        Ok(())
    }
}

async fn load(Arguments { name }: Arguments, call: Call) -> Result<String, ToolError> {
    let refuse = |what| Err(ToolError::new("SKILL_UNAVAILABLE", format!("skill \"{name}\" {what}")));
    match Library::find(&call.agent).await?.get(&name.trim().trim_start_matches('/').to_lowercase()) {
        Some(skill) if skill.for_model => Ok(content(skill).await?),
        Some(_) => refuse("is one that only the user can start"),
        None => refuse("is unknown; use a name from the catalogue"),
    }
}

async fn before_step(step: PreStep, next: Next<PreStep>, width: usize) -> Result<StepDecision, Fault> {
    let (agent, first) = (step.agent.clone(), step.at.step == 1);
    let mut decision = next.run(step).await?;
    // A catalogue alone must not open a turn.
    if let StepDecision::Enter(messages) = &mut decision
        && !messages.is_empty()
    {
        let typed = messages.iter().filter(|message| message.source.kind == "user" && agent.parent().is_none());
        let typed: Vec<_> = typed.map(|message| message.text()).collect();
        if first || !typed.is_empty() {
            let skills = Library::find(&agent).await?;
            messages.extend(catalogue(&agent, &skills, width).map(Arc::new));
            messages.extend(invoked(&typed, skills).await.into_iter().map(Arc::new));
        }
    }
    Ok(decision)
}

/// The catalogue, unless the model has this one already.
fn catalogue(agent: &Agent, skills: &Skills, width: usize) -> Option<Message> {
    let has_tool = agent.ctx().entries::<Tool>().named(TOOL).is_some();
    let offered = skills.values().filter(|skill| skill.for_model && has_tool);
    let offered: Vec<_> = offered.map(|skill| (&skill.name, shorten(&skill.description, width))).collect();
    let lines: String =
        offered.iter().map(|(name, about)| format!("- `{}`: {}\n", escape(name), escape(about))).collect();
    let text = format!(
        "These are your skills, in place of any earlier list. When one fits the task or the user names it, load it \
         with the `skill` tool first and follow it, unless its text is in this conversation already.\n\
         <available_skills>\n{lines}</available_skills>"
    );
    let told = latest(&agent.session().state().history).map(Message::text);
    if told.map_or(offered.is_empty(), |told| told == text) {
        return None;
    }
    let entries: Vec<_> = offered.iter().map(|(name, about)| json!({"name": name, "description": about})).collect();
    Some(Message::notice(Source::new(CATALOGUE).with("entries", entries), text))
}

fn latest(history: &[Node]) -> Option<&Message> {
    history.iter().map(|node| &*node.message).rfind(|message| message.source.kind == CATALOGUE)
}

fn restore(agent: &Agent, lost: &[Node]) -> Vec<Message> {
    let is_kept = latest(agent.session().state().history.get(lost.len()..).unwrap_or_default()).is_some();
    Vec::from_iter(latest(lost).filter(|_| !is_kept).map(|told| Message::notice(told.source.clone(), told.text())))
}

/// The skills that a person has named as `/name`, each once.
async fn invoked(typed: &[String], mut skills: Skills) -> Vec<Message> {
    let mut messages = Vec::new();
    for text in typed {
        let named = text
            .split_whitespace()
            .filter_map(|word| Some((word, skills.remove(&word.strip_prefix('/')?.to_lowercase())?)));
        for (word, skill) in named.filter(|(_, skill)| skill.for_user).collect::<Vec<_>>() {
            let arguments = text.split_once(word).map_or("", |(_, rest)| rest.trim());
            let content =
                content(&skill).await.map_or_else(|why| why.to_string(), |text| text.replace("$ARGUMENTS", arguments));
            messages.push(Message::notice(Source::new("skill-invocation").with("name", &*skill.name), content));
        }
    }
    messages
}

/// A skill's instructions as its file has them now.
async fn content(skill: &Arc<Skill>) -> Result<String, Fault> {
    let own = skill.clone();
    let loaded = tokio::task::spawn_blocking(move || file::load(&own.file, &own.name)).await?;
    let (_, body) = loaded.map_err(|why| format!("cannot load the skill {}: {why}", skill.file.display()))?;
    let folder = skill.file.parent().unwrap_or(&skill.file).to_string_lossy();
    Ok(format!(
        "<skill_content name=\"{}\">\n<skill_resources>\nBase directory for this skill: {}\n\
         Its relative paths start there. Read those files only when you need them.\n</skill_resources>\n\n\
         <skill_instructions>\n{}\n</skill_instructions>\n</skill_content>",
        escape(&skill.name).replace('"', "&quot;"),
        escape(&folder),
        body.replace("${CLAUDE_SKILL_DIR}", &folder),
    ))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
