//! AGENTS.md, CLAUDE.md, rules and their imports. Each file enters the conversation as a logged message, and again
//! when it changes.
//!
//! The history itself says what the model has been told, so there is no state to lose.

mod loader;
mod reader;
mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Next, Plugin};
use troupe_messages::agent::{Agent, PreStep, StepDecision};
use troupe_messages::compaction::Restore;
use troupe_messages::content::{Message, Node, Source};
use troupe_messages::host::Host;
use troupe_messages::machine::Machine;

use self::loader::Loader;

const SOURCE: &str = "agent-instructions";
/// The source of the notice that the files could not be looked for.
const UNCHECKED: &str = "agent-instructions-unchecked";

/// Tells the model what the user's and the project's instruction files say.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct AgentInstructions {
    /// The most that the files found at one time add; the nearest are served first. 0 turns this off.
    max_bytes: i64,
    /// The most that one file adds.
    max_source_bytes: Option<usize>,
    /// Where dsh's own `AGENTS.md` is. Default: dsh's home, if one is set.
    dsh_home: Option<PathBuf>,
    /// Entries that mark a project's root.
    project_root_markers: Vec<String>,
    /// The names to look for in each directory.
    instruction_file_candidates: Vec<String>,
    /// More names, which are loaded after those.
    local_instruction_file_candidates: Vec<String>,
    /// Whether `CLAUDE.md` and `rules` in the project's and the user's `.claude` count.
    include_claude_folders: bool,
}

impl Default for AgentInstructions {
    fn default() -> Self {
        Self {
            max_bytes: 64 << 10,
            max_source_bytes: None,
            dsh_home: None,
            project_root_markers: vec![".git".into()],
            instruction_file_candidates: vec!["AGENTS.md".into(), "CLAUDE.md".into()],
            local_instruction_file_candidates: vec!["AGENTS.local.md".into(), "CLAUDE.local.md".into()],
            include_claude_folders: true,
        }
    }
}

impl Plugin for AgentInstructions {
    const NAME: &'static str = "agent-instructions";
    const INJECT: &'static [&'static str] = &["host", "fs"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let Ok(max_bytes @ 1..) = usize::try_from(self.max_bytes) else { return Ok(()) };
        let host = ctx.service::<Host>()?;
        let homes = [self.dsh_home.as_ref().or(host.dsh_home.as_ref()), Some(&host.home)];
        let loader = Arc::new(Loader {
            personal: homes.into_iter().flatten().map(|home| host.cwd.join(home).join("AGENTS.md")).collect(),
            names: loader::names(&self),
            max_bytes,
            config: self,
            host,
            fs: ctx.service()?,
            personal_fs: (!Machine::of(&ctx)?.is_local).then(crate::local::here),
            ctx: ctx.clone(),
        });
        ctx.register(Restore::messages(SOURCE, restore))?;
        // Innermost, so that it sees the history as compaction has left it.
        ctx.last().around(move |step: PreStep, next: Next<PreStep>| {
            let loader = loader.clone();
            let agent = step.agent.clone();
            let first = step.at.step == 1;
            async move {
                let mut decision = next.run(step).await?;
                // Instructions alone must not open a turn.
                if let StepDecision::Enter(messages) = &mut decision
                    && !(first && messages.is_empty())
                    && let Some(due) = loader.due(&agent, first)
                {
                    let news = match Box::pin(loader.news(&agent, due)).await {
                        // Failing the step would cost the user their prompt, for as little as a lost link.
                        Err(error) if loader.personal_fs.is_some() => {
                            let text = format!("The instruction files could not be checked: {}", error.message);
                            vec![Message::notice(Source::new(UNCHECKED), text)]
                        }
                        news => news.map_err(|error| error.message)?,
                    };
                    messages.extend(news.into_iter().map(Arc::new));
                }
                Ok(decision)
            }
        });
        Ok(())
    }
}

/// A name as given, and as people also type it.
fn spellings(name: &str) -> Vec<String> {
    let lower = name.to_ascii_lowercase();
    let upper = name.to_ascii_uppercase();
    let first = name.ceil_char_boundary(1);
    let others = BTreeSet::from([[&upper[..first], &lower[first..]].concat(), lower, upper]);
    std::iter::once(name.to_owned()).chain(others.into_iter().filter(|other| other != name)).collect()
}

/// The latest message about each file.
fn told(history: &[Node]) -> BTreeMap<&Path, &Node> {
    let ours = history.iter().filter(|node| node.message.source.kind == SOURCE);
    ours.filter_map(|node| Some((Path::new(node.message.source.detail("path")?), node))).collect()
}

fn restore(agent: &Agent, lost: &[Node]) -> Vec<Message> {
    let history = agent.session().state().history.clone();
    let kept = told(history.get(lost.len()..).unwrap_or_default());
    let mut gone: Vec<_> = told(lost).into_iter().filter(|(path, _)| !kept.contains_key(path)).collect();
    gone.sort_by_key(|(_, node)| node.seq);
    gone.into_iter().map(|(_, node)| Message::notice(node.message.source.clone(), node.message.text())).collect()
}
