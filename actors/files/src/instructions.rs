//! AGENTS.md and CLAUDE.md. Each file enters the conversation as a logged message, and again when it changes.
//!
//! The history itself says what the model has been told, so there is no state to lose.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault, Next, Plugin};
use troupe_messages::agent::{Agent, PreStep, StepDecision, WorkingDirectory};
use troupe_messages::compaction::Restore;
use troupe_messages::content::{Message, Node, Role, Source};
use troupe_messages::fs::{Access, Fs, Observed, Window};
use troupe_messages::host::Host;
use troupe_messages::policy::{Confinement, Mode, SandboxPolicy};
use troupe_messages::remote::Remote;
use troupe_messages::tools::ToolError;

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
        let names = self.instruction_file_candidates.iter().chain(&self.local_instruction_file_candidates);
        let loader = Arc::new(Loader {
            personal: homes.into_iter().flatten().map(|home| host.cwd.join(home).join("AGENTS.md")).collect(),
            names: names.flat_map(|name| spellings(name)).collect(),
            max_bytes,
            config: self,
            fs: ctx.service()?,
            personal_fs: Remote::current(&ctx).map(|_| crate::local::here()),
            ctx: ctx.clone(),
        });
        ctx.register(Restore::messages(SOURCE, restore))?;
        // Innermost, so that it sees the history as compaction has left it.
        ctx.last().around(move |step: PreStep, next: Next<PreStep>| {
            let (loader, agent, first) = (loader.clone(), step.agent.clone(), step.at.step == 1);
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
    let (lower, upper) = (name.to_ascii_lowercase(), name.to_ascii_uppercase());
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

struct Loader {
    config: AgentInstructions,
    max_bytes: usize,
    /// The user's own files, for every project.
    personal: Vec<PathBuf>,
    names: Vec<String>,
    fs: Arc<dyn Fs>,
    /// Where the user's own files are, if the project is on another host.
    personal_fs: Option<Arc<dyn Fs>>,
    ctx: Ctx,
}

/// What a step has to look at.
struct Due {
    /// The project's directories down to the working directory, and every file loaded so far.
    everything: bool,
    /// Directories below the working directory in which the last step touched a file.
    nested: BTreeSet<PathBuf>,
}

impl Loader {
    /// Decides from the last step's events alone, so most steps touch no disk.
    fn due(&self, agent: &Agent, first: bool) -> Option<Due> {
        let (cwd, session) = (agent.cwd(), agent.session());
        let state = session.state();
        let since = state.history.iter().rfind(|node| node.message.role == Role::Assistant).map_or(0, |node| node.seq);
        let moved = state.events::<WorkingDirectory>().last().is_some_and(|event| event.seq > since);
        let before = state.history.iter().rev().skip_while(|node| node.seq >= since);
        let mut last_input = before.take_while(|node| node.message.role != Role::Assistant);
        let unchecked = self.personal_fs.is_some() && last_input.any(|node| node.message.source.kind == UNCHECKED);
        let mut due = Due { everything: first || moved || unchecked, nested: BTreeSet::new() };
        let recent = state.events::<Observed>().iter().rev().take_while(|event| event.seq > since);
        for seen in recent.filter_map(|event| event.parse::<Observed>()) {
            let path = Path::new(&seen.path);
            due.everything |= path.file_name().is_some_and(|name| self.names.iter().any(|own| name == own.as_str()));
            let below = path
                .ancestors()
                .skip(1)
                .take_while(|directory| directory.parent().is_some_and(|up| up.starts_with(&cwd)));
            due.nested.extend(below.map(Path::to_owned));
        }
        (due.everything || !due.nested.is_empty()).then_some(due)
    }

    /// The directories from the project's root to `cwd`; outside a project, from the workspace.
    async fn project(&self, cwd: &Path, workspace: &Path) -> Result<Vec<PathBuf>, ToolError> {
        let markers = &self.config.project_root_markers;
        let marked = cwd.ancestors().flat_map(|directory| markers.iter().map(|marker| directory.join(marker)));
        let marked = self.fs.existing(marked.collect()).await?;
        let outside = if cwd.starts_with(workspace) { workspace } else { cwd };
        let root = marked.first().and_then(|marker| marker.parent()).unwrap_or(outside);
        Ok(cwd.ancestors().take_while(|directory| directory.starts_with(root)).map(Path::to_owned).collect())
    }

    /// A message for each file that is new, changed or gone.
    async fn news(&self, agent: &Agent, due: Due) -> Result<Vec<Message>, ToolError> {
        let cwd = agent.cwd();
        let (mut directories, mut candidates, mut known) = (due.nested, Vec::new(), Vec::new());
        if due.everything {
            directories.extend(self.project(&cwd, &agent.header().cwd).await?);
            known.extend(told(&agent.session().state().history).into_keys().map(Path::to_owned));
            let project = known.iter().filter(|path| !self.personal.contains(path));
            directories.extend(project.filter_map(|path| path.parent()).map(Path::to_owned));
            candidates.extend(self.personal.iter().cloned());
        }
        let mut present = match &self.personal_fs {
            Some(fs) => fs.existing(std::mem::take(&mut candidates)).await?,
            None => Vec::new(),
        };
        candidates.extend(directories.iter().flat_map(|directory| self.names.iter().map(|name| directory.join(name))));
        present.extend(self.fs.existing(candidates).await?);
        if present.is_empty() && known.is_empty() {
            return Ok(Vec::new());
        }

        let mut texts = self.load(agent, present).await?;
        known.retain(|path| texts.iter().all(|(loaded, _)| loaded != path));
        texts.extend(known.into_iter().map(|path| {
            let text = format!("The instructions from {} no longer apply.", path.display());
            (path, text)
        }));
        let history = agent.session().state().history.clone();
        let told = told(&history);
        texts.retain(|(path, text)| told.get(path.as_path()).is_none_or(|node| node.message.text() != *text));
        let source = |path: &Path| Source::new(SOURCE).with("path", path.to_string_lossy());
        Ok(texts.into_iter().map(|(path, text)| Message::notice(source(&path), text)).collect())
    }

    /// What to say of each file, the most general first. Empty files and copies are left out.
    async fn load(&self, agent: &Agent, paths: Vec<PathBuf>) -> Result<Vec<(PathBuf, String)>, ToolError> {
        let access = |confinement| Access::new(agent.cwd(), confinement, CancellationToken::new());
        // A project's file could be a link to the user's keys, so it is read as the agent would read it.
        let project = access(self.ctx.await_service::<dyn SandboxPolicy>().await?.limits(agent).await?);
        let personal = access(Confinement::new(Mode::DangerFullAccess));
        let limit = self.config.max_source_bytes.map_or(self.max_bytes, |limit| limit.min(self.max_bytes));

        let (mut loaded, mut seen) = (Vec::new(), HashSet::new());
        for path in paths {
            let (fs, access) = match self.personal.contains(&path) {
                true => (self.personal_fs.as_ref().unwrap_or(&self.fs), &personal),
                false => (&self.fs, &project),
            };
            let body = fs.read(access, &path, Window::new(1, usize::MAX, limit, limit)).await.map(|page| {
                let whole = page.lines.len() == page.total_lines && page.lines.iter().all(|line| !line.cut);
                let lines: Vec<_> = page.lines.into_iter().map(|line| line.text).collect();
                (lines.join("\n").trim().to_owned(), whole)
            });
            let is_new =
                |text: &String| !text.is_empty() && seen.insert((path.parent().map(Path::to_owned), text.clone()));
            if body.as_ref().map(|(text, _)| text).map_or(true, is_new) {
                loaded.push((path, body));
            }
        }
        let mut room = self.max_bytes;
        let nearest_first = loaded.into_iter().rev().map(|(path, body)| {
            let text = match body {
                Ok((text, whole)) => {
                    let shown = &text[..text.floor_char_boundary(room)];
                    room -= shown.len();
                    render(&path, shown, whole && shown.len() == text.len())
                }
                Err(error) => {
                    tracing::warn!("an instruction file was not loaded: {}", error.message);
                    format!("An instruction file was not loaded: {}", error.message)
                }
            };
            (path, text)
        });
        let mut texts: Vec<_> = nearest_first.collect();
        texts.reverse();
        Ok(texts)
    }
}

fn render(path: &Path, text: &str, whole: bool) -> String {
    let cut = if whole { "" } else { "\nThe file goes on; read it for the rest." };
    format!(
        "Instructions from {}, in place of any earlier version. Follow them, unless the user or a file nearer to \
         your work says otherwise.\n<instructions>\n{text}\n</instructions>{cut}",
        path.display()
    )
}
