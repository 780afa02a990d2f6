//! Deciding when to look at the instruction files, where they are, and what is news to the model.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use troupe_kernel::Ctx;
use troupe_messages::agent::{Agent, WorkingDirectory};
use troupe_messages::content::{Message, Role, Source};
use troupe_messages::fs::{Access, Fs, Observed};
use troupe_messages::host::Host;
use troupe_messages::machine::Machine;
use troupe_messages::policy::SandboxPolicy;
use troupe_messages::tools::ToolError;
use troupe_text::plain;

use super::reader::{File, FileSource, Kind, Owner, Progress, Reader};
use super::rules::WaitingRules;
use super::{AgentInstructions, SOURCE, UNCHECKED, spellings, told};

const CLAUDE_FOLDER: &str = ".claude";
/// In a message's source: the directory that a project's file is for. It is empty for the user's own.
const DIRECTORY: &str = "directory";

pub(super) struct Loader {
    pub(super) config: AgentInstructions,
    pub(super) max_bytes: usize,
    /// The user's own files in troupe's and dsh's homes.
    pub(super) personal: Vec<PathBuf>,
    pub(super) names: Vec<String>,
    pub(super) host: Arc<Host>,
    pub(super) fs: Arc<dyn Fs>,
    /// Where the user's own files are, if the project is on another host.
    pub(super) personal_fs: Option<Arc<dyn Fs>>,
    pub(super) ctx: Ctx,
}

/// What a step has to look at.
pub(super) struct Due {
    /// Whether any file may have changed. If not, only a directory that is new to the model matters.
    everything: bool,
    /// The files that the last step read or changed.
    touched: Vec<PathBuf>,
    /// Their directories below the working directory.
    nested: BTreeSet<PathBuf>,
}

/// A file or a folder of rules that exists.
type Start = (PathBuf, Owner, Kind);

impl Loader {
    /// Decides from the last step's events alone, so most steps touch no disk.
    pub(super) fn due(&self, agent: &Agent, first: bool) -> Option<Due> {
        let cwd = agent.cwd();
        let session = agent.session();
        let state = session.state();
        let since = state.history.iter().rfind(|node| node.message.role == Role::Assistant).map_or(0, |node| node.seq);
        let moved = state.events::<WorkingDirectory>().last().is_some_and(|event| event.seq > since);
        let before = state.history.iter().rev().skip_while(|node| node.seq >= since);
        let mut last_input = before.take_while(|node| node.message.role != Role::Assistant);
        let unchecked = self.personal_fs.is_some() && last_input.any(|node| node.message.source.kind == UNCHECKED);

        let recent = state.events::<Observed>().iter().rev().take_while(|event| event.seq > since);
        let touched: Vec<PathBuf> = recent.filter_map(|event| Some(event.parse::<Observed>()?.path.into())).collect();
        let mut everything = first || moved || unchecked;
        if !everything && !touched.is_empty() {
            let told = told(&state.history);
            let waiting = state.latest::<WaitingRules>().unwrap_or_default();
            everything = touched.iter().any(|path| self.may_instruct(path) || told.contains_key(&**path))
                || waiting.rules.iter().any(|scope| scope.covers_any(&touched));
        }
        let is_below = |directory: &&Path| directory.parent().is_some_and(|up| up.starts_with(&cwd));
        let nested = touched.iter().flat_map(|path| path.ancestors().skip(1).take_while(is_below));
        let nested: BTreeSet<_> = nested.map(Path::to_owned).collect();
        (everything || !nested.is_empty()).then_some(Due { everything, touched, nested })
    }

    fn may_instruct(&self, path: &Path) -> bool {
        let is_rule = path.ancestors().any(|folder| folder.ends_with(".claude/rules"));
        is_rule || self.names.iter().any(|name| path.ends_with(name))
    }

    /// A message for each file that is new, changed or gone.
    pub(super) async fn news(&self, agent: &Agent, due: Due) -> Result<Vec<Message>, ToolError> {
        let history = agent.session().state().history.clone();
        let told = told(&history);
        let known = told.iter().filter_map(|(path, node)| self.directory_of(path, &node.message.source));
        let mut directories: BTreeSet<_> = known.collect();
        if !due.everything && self.of_project(due.nested.difference(&directories)).await?.is_empty() {
            return Ok(Vec::new());
        }
        let down_to_cwd = self.project(&agent.cwd(), &agent.header().cwd).await?;
        let root = self.boundary(&down_to_cwd, &agent.header().cwd);
        directories.extend(due.nested.into_iter().chain(down_to_cwd));
        let starts = self.starts(&directories).await?;
        if starts.is_empty() && told.is_empty() {
            return Ok(Vec::new());
        }

        let told_paths = told.keys().map(|path| path.to_path_buf()).collect();
        let Progress { files, waiting, .. } = self.read(agent, &root, starts, &told_paths, &due.touched).await?;
        let waiting = WaitingRules { rules: waiting };
        if agent.session().state().latest::<WaitingRules>().unwrap_or_default() != waiting {
            agent.session().append(waiting).await?;
        }
        let gone = told.iter().filter(|(path, _)| files.iter().all(|file| file.path != **path)).map(|(path, node)| {
            let text = format!("The instructions from {} no longer apply.", path.display());
            Message::notice(node.message.source.clone(), text)
        });
        let mut messages: Vec<_> = self.messages(&files).into_iter().chain(gone).collect();
        messages.retain(|message| {
            let earlier = message.source.detail("path").and_then(|path| told.get(Path::new(path)));
            earlier.is_none_or(|node| node.message.text() != message.text())
        });
        Ok(messages)
    }

    /// The directory of the project that a file was loaded for. A log of 0.1.0 has only the file's path.
    fn directory_of(&self, path: &Path, source: &Source) -> Option<PathBuf> {
        match source.detail(DIRECTORY) {
            Some("") => None,
            Some(directory) => Some(directory.into()),
            None => path.parent().filter(|_| self.personal.iter().all(|own| own != path)).map(Path::to_owned),
        }
    }

    /// The directories from `cwd` up to the project's root; outside a project, up to the workspace.
    async fn project(&self, cwd: &Path, workspace: &Path) -> Result<Vec<PathBuf>, ToolError> {
        let markers = &self.config.project_root_markers;
        let marked = cwd.ancestors().flat_map(|directory| markers.iter().map(|marker| directory.join(marker)));
        let marked = self.fs.existing(marked.collect()).await?;
        let outside = if cwd.starts_with(workspace) { workspace } else { cwd };
        let root = marked.first().and_then(|marker| marker.parent()).unwrap_or(outside);
        Ok(cwd.ancestors().take_while(|directory| directory.starts_with(root)).map(Path::to_owned).collect())
    }

    /// The project's root. A repository of dotfiles does not make the whole home a part of each folder in it.
    fn boundary(&self, down_to_cwd: &[PathBuf], workspace: &Path) -> PathBuf {
        let holds_home = |root: &&PathBuf| self.host.var("HOME").is_some_and(|home| Path::new(home).starts_with(root));
        down_to_cwd.last().filter(|root| !holds_home(root)).cloned().unwrap_or_else(|| workspace.to_owned())
    }

    fn user_fs(&self) -> &Arc<dyn Fs> {
        self.personal_fs.as_ref().unwrap_or(&self.fs)
    }

    /// The user's files and then those of the directories, the most general first.
    async fn starts(&self, directories: &BTreeSet<PathBuf>) -> Result<Vec<Start>, ToolError> {
        let claude = self.host.claude_home().filter(|_| self.config.include_claude_folders);
        let own = self.user_fs().existing(claude.iter().chain(&self.personal).cloned().collect()).await?;
        let mut starts = Vec::new();
        for path in own {
            if Some(&path) == claude.as_ref() {
                starts.extend(in_claude_folder(&**self.user_fs(), &path, Owner::User).await?)
            } else {
                starts.push((path, Owner::User, Kind::Hidden))
            }
        }
        // One of Claude Code's may be a link to one of these, and is then only a copy.
        starts.sort_by_key(|(_, _, kind)| *kind != Kind::Hidden);
        starts.extend(self.of_project(directories.iter()).await?);
        Ok(starts)
    }

    /// One look at the disk, and one more for each `.claude` that it finds.
    async fn of_project(&self, directories: impl Iterator<Item = &PathBuf>) -> Result<Vec<Start>, ToolError> {
        let mut candidates = Vec::new();
        for directory in directories {
            candidates.extend(self.names.iter().map(|name| (directory.join(name), directory)));
        }
        if candidates.is_empty() {
            return Ok(Vec::new());
        }
        let present = self.fs.existing(candidates.iter().map(|(path, _)| path.clone()).collect()).await?;
        let mut starts = Vec::new();
        for (path, directory) in candidates.into_iter().filter(|(path, _)| present.contains(path)) {
            let owner = Owner::Project(directory.clone());
            if path.ends_with(CLAUDE_FOLDER) {
                starts.extend(in_claude_folder(&*self.fs, &path, owner).await?)
            } else {
                starts.push((path, owner, Kind::Plain))
            }
        }
        Ok(starts)
    }

    /// Any file could be a link to the user's keys, or import them, so it is read as the agent would read it.
    async fn read(
        &self,
        agent: &Agent,
        root: &Path,
        starts: Vec<Start>,
        told: &BTreeSet<PathBuf>,
        touched: &[PathBuf],
    ) -> Result<Progress, ToolError> {
        let limits = self.ctx.await_service::<dyn SandboxPolicy>().await?.limits(agent).await?;
        let access = Access::new(agent.cwd(), limits, CancellationToken::new());
        let mut user = FileSource { fs: self.user_fs().clone(), host: self.host.clone(), access: access.clone() };
        // The agent's limits speak of the other host.
        for home in self.personal.iter().filter_map(|file| file.parent()).filter(|_| self.personal_fs.is_some()) {
            user.access.confinement.hidden.push(user.fs.resolve(&access, home).await?);
        }
        let mut reader = Reader {
            ctx: &self.ctx,
            root: self.fs.resolve(&access, root).await?,
            user,
            project: FileSource { fs: self.fs.clone(), host: Machine::of(&self.ctx)?.host.clone(), access },
            max_bytes: self.config.max_source_bytes.map_or(self.max_bytes, |limit| limit.min(self.max_bytes)),
            told,
            touched,
            progress: Progress::default(),
        };
        for (path, owner, kind) in starts {
            reader.add(path, owner, kind).await;
        }
        Ok(reader.progress)
    }

    /// What to say of each file. The nearest get the room first, and imports after all others.
    fn messages(&self, files: &[File]) -> Vec<Message> {
        let mut by_claim: Vec<_> = files.iter().enumerate().rev().collect();
        by_claim.sort_by_key(|(_, file)| matches!(file.kind, Kind::Import(_)));
        let mut room = self.max_bytes;
        let mut messages: Vec<_> =
            by_claim.into_iter().map(|(place, file)| (place, message(file, &mut room))).collect();
        messages.sort_by_key(|(place, _)| *place);
        messages.into_iter().map(|(_, message)| message).collect()
    }
}

/// The names to look for in each directory, in the order in which they are loaded.
pub(super) fn names(config: &AgentInstructions) -> Vec<String> {
    let spelt = |names: &[String]| names.iter().flat_map(|name| spellings(name)).collect::<Vec<_>>();
    let claude = Vec::from_iter(config.include_claude_folders.then(|| CLAUDE_FOLDER.to_owned()));
    [spelt(&config.instruction_file_candidates), claude, spelt(&config.local_instruction_file_candidates)].concat()
}

async fn in_claude_folder(fs: &dyn Fs, folder: &Path, owner: Owner) -> Result<Vec<Start>, ToolError> {
    let names = [spellings("CLAUDE.md"), vec!["rules".to_owned()], spellings("CLAUDE.local.md")].concat();
    let present = fs.existing(names.iter().map(|name| folder.join(name)).collect()).await?;
    let kind = |path: &Path| if path.ends_with("rules") { Kind::RuleFolder } else { Kind::Plain };
    Ok(present.iter().map(|path| (path.clone(), owner.clone(), kind(path))).collect())
}

fn message(file: &File, room: &mut usize) -> Message {
    let text = match &file.body {
        Ok(body) => {
            let shown = &body.text[..body.text.floor_char_boundary(*room)];
            *room -= shown.len();
            render(&file.path, shown, body.is_whole && shown.len() == body.text.len())
        }
        Err(error) => {
            tracing::warn!("an instruction file was not loaded: {}", plain(&error.message));
            format!("An instruction file was not loaded: {}", error.message)
        }
    };
    let directory = match &file.owner {
        Owner::User => Path::new(""),
        Owner::Project(directory) => directory,
    };
    let source = Source::new(SOURCE).with("path", file.path.to_string_lossy());
    Message::notice(source.with(DIRECTORY, directory.to_string_lossy()), text)
}

fn render(path: &Path, text: &str, whole: bool) -> String {
    let cut = if whole { "" } else { "\nThe file goes on; read it for the rest." };
    format!(
        "Instructions from {}, in place of any earlier version. Follow them, unless the user or a file nearer to \
         your work says otherwise.\n<instructions>\n{text}\n</instructions>{cut}",
        path.display()
    )
}
