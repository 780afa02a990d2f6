//! Skills: instructions that the model is told of in a catalogue, and loads when it needs them.
//! Commands in `.claude/commands` are skills too.
//!
//! The history itself says which catalogue the model has, so there is no state to lose.

mod arguments;
mod attachments;
mod file;
mod invocation;
mod library;

use std::path::PathBuf;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use troupe_kernel::{Ctx, Entry, Fault, Next, Plugin};
use troupe_messages::agent::{Agent, PreStep, Setup, StepDecision};
use troupe_messages::command::{self, Listed, Prompts};
use troupe_messages::compaction::Restore;
use troupe_messages::content::{Message, Node, Source};
use troupe_messages::tools::{Call, Effects, Tool, ToolError};
use troupe_text::glimpse;

use self::library::{Library, Skills};
pub(crate) use self::library::{SkillFolders, SkillRegistry};
use crate::layout::Layout;
use crate::project::{description_width, shorten};

const TOOL: &str = "skill";
const CATALOGUE: &str = "skill-catalog";

/// Gives the model the `skill` tool and the catalogue, and people `/name`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct SkillTool {
    /// How many characters of a description the catalogue shows. Default: 500, or down to 80 if there are many.
    catalog_description_max_length: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    name: String,
    args: Option<String>,
}

impl Plugin for SkillTool {
    const NAME: &'static str = "tool-skill";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let description =
            "Load the instructions of a skill from the catalogue, before you start on a task that it fits.";
        ctx.register(Tool::new(TOOL, description, load).effects(Effects::None))?;
        ctx.register(Restore::messages(CATALOGUE, restore))?;
        ctx.register(Prompts::new(Self::NAME, list))?;
        let width = self.catalog_description_max_length;
        ctx.on_parallel(move |setup: Arc<Setup>| {
            let ctx = setup.agent.ctx();
            if !library::folders(&ctx, &Layout::at_load(&setup.agent)).is_empty() && ctx.register(Listening).is_ok() {
                // Innermost, so that it sees the history as compaction has left it.
                ctx.last().around(move |step, next| before_step(step, next, width));
            }
            std::future::ready(Ok(()))
        });
        Ok(())
    }
}

/// Marks an agent that had a folder of skills when it loaded. The steps of others pay nothing.
struct Listening;

impl Entry for Listening {
    fn name(&self) -> &str {
        TOOL
    }
}

/// What a person can start with `/name`.
async fn list(ctx: Ctx, workspace: PathBuf) -> Vec<Listed> {
    let is_loaded = !ctx.entries::<Layout>().is_empty();
    if is_loaded && ctx.entries::<Listening>().is_empty() {
        return Vec::new();
    }
    let skills = Library::find(&ctx, &workspace, None).await.unwrap_or_default();
    let listed = skills.values().filter(|skill| skill.for_user).map(|skill| {
        let usage = skill.hint.as_ref().map(|hint| format!(": /{} {}", skill.name, glimpse(hint)));
        Listed::new(&skill.name, glimpse(&skill.description) + &usage.unwrap_or_default())
    });
    listed.collect()
}

async fn load(Arguments { name, args }: Arguments, call: Call) -> Result<String, ToolError> {
    let refuse = |what| Err(ToolError::new("SKILL_UNAVAILABLE", format!("skill \"{name}\" {what}")));
    match invocation::named(&Library::of(&call.agent).await?, name.trim().trim_start_matches('/')) {
        Some(skill) if skill.for_model => Ok(invocation::instructions(&call.agent, skill, args.as_deref()).await?),
        Some(_) => refuse("is one that only the user can start"),
        None => refuse("is unknown; use a name from the catalogue"),
    }
}

async fn before_step(step: PreStep, next: Next<PreStep>, width: Option<usize>) -> Result<StepDecision, Fault> {
    let agent = step.agent.clone();
    let first = step.at.step == 1;
    let mut decision = next.run(step).await?;
    // A catalogue alone must not open a turn.
    if let StepDecision::Enter(messages) = &mut decision
        && !messages.is_empty()
    {
        let typed = messages.iter().filter(|message| message.source.kind == "user" && agent.parent().is_none());
        let typed: Vec<_> = typed.map(|message| command::typed(message)).collect();
        if first || !typed.is_empty() {
            let skills = Library::of(&agent).await?;
            messages.extend(catalogue(&agent, &skills, width).map(Arc::new));
            for text in typed {
                messages.extend(invocation::invoked(&agent, &text, &skills).await.into_iter().map(Arc::new));
            }
        }
    }
    Ok(decision)
}

/// The catalogue, unless the model has this one already.
fn catalogue(agent: &Agent, skills: &Skills, width: Option<usize>) -> Option<Message> {
    let has_tool = agent.ctx().entries::<Tool>().named(TOOL).is_some();
    let offered = skills.values().filter(|skill| skill.for_model && has_tool);
    let width = width.unwrap_or_else(|| description_width(offered.clone().map(|skill| &skill.description)));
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

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
