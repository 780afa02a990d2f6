//! Where skills are, and finding them there.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entry, Fault, Plugin, Service};
use troupe_messages::agent::Agent;
use troupe_messages::host::Host;
use troupe_messages::policy::{Confinement, SandboxPolicy};

use super::file::{self, Skill};
use crate::project::{self, Notices};

const PROJECT_FOLDERS: [&str; 3] = [".dsh/skills", ".agents/skills", ".claude/skills"];
/// The most entries that are looked at in one folder.
const MAX_ENTRIES: usize = 2000;

/// Says in which folders skills are looked for.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct SkillFolders {
    /// Tells this row from another of its kind. Default: `filesystem`.
    provider_name: Option<String>,
    /// Whether the project's and the user's usual folders count. Default: true.
    include_default_roots: Option<bool>,
    /// Its `skills` folder counts. Default: `DSH_HOME`, or `~/.dsh`.
    dsh_home: Option<PathBuf>,
    /// Its `skills` folder counts. Default: `DSH_AGENTS_HOME`, or `~/.agents`.
    agents_home: Option<PathBuf>,
    /// More folders, after the project's and before the user's.
    custom_skill_dirs: Vec<PathBuf>,
    /// One more, after all others. Default: `DSH_BUNDLED_SKILL_DIR`.
    bundled_skill_dir: Option<PathBuf>,
    /// No effect, like the other `watch` keys: folders are read at the start of each turn.
    #[serde(rename = "watch")]
    _watch: Option<bool>,
    /// No effect.
    #[serde(rename = "watchUsePolling")]
    _watch_use_polling: Option<bool>,
    /// No effect.
    #[serde(rename = "watchStabilityThresholdMs")]
    _watch_stability_threshold_ms: Option<u64>,
    /// No effect.
    #[serde(rename = "watchPollIntervalMs")]
    _watch_poll_interval_ms: Option<u64>,
    /// No effect.
    #[serde(rename = "watchMaxProjects")]
    _watch_max_projects: Option<u64>,
    /// No effect.
    #[serde(rename = "watchFollowSymlinks")]
    _watch_follow_symlinks: Option<bool>,
}

impl Plugin for SkillFolders {
    const NAME: &'static str = "skill-filesystem";
    const INJECT: &'static [&'static str] = &["host"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let (host, usual) = (ctx.service::<Host>()?, self.include_default_roots.unwrap_or(true));
        let mut folders = self.custom_skill_dirs;
        if usual {
            let homes = [
                host.home.clone(),
                self.dsh_home.or(host.dsh_home.clone()).unwrap_or("~/.dsh".into()),
                self.agents_home.unwrap_or(host.setting("AGENTS_HOME").unwrap_or("~/.agents").into()),
                host.var("CLAUDE_CONFIG_DIR").unwrap_or("~/.claude").into(),
            ];
            folders.extend(homes.map(|home| home.join("skills")));
        }
        folders.extend(self.bundled_skill_dir.or(host.setting("BUNDLED_SKILL_DIR").filter(|_| usual).map(Into::into)));
        Ok(ctx.register(Provider {
            name: self.provider_name.unwrap_or("filesystem".to_owned()),
            projects: usual,
            folders: folders.iter().map(|folder| project::resolve(&host, folder)).collect(),
        })?)
    }
}

struct Provider {
    name: String,
    /// Whether it looks in the agent's project too.
    projects: bool,
    folders: Vec<PathBuf>,
}

impl Entry for Provider {
    fn name(&self) -> &str {
        &self.name
    }
}

/// The folders of an agent that exist, each kind in order of precedence.
pub(super) struct Roots {
    project: Vec<PathBuf>,
    user: Vec<PathBuf>,
}

impl Roots {
    /// This is a few `stat`s: a hop to the blocking pool would cost more.
    pub(super) fn of(agent: &Agent) -> Self {
        let (providers, mut project) = (agent.ctx().entries::<Provider>(), Vec::new());
        if providers.iter().any(|provider| provider.projects) {
            let folders = project::folders(&project::workspace(agent));
            project.extend(folders.iter().flat_map(|folder| PROJECT_FOLDERS.map(|below| folder.join(below))));
        }
        project.retain(|folder| folder.is_dir());
        let user = providers.iter().flat_map(|provider| &provider.folders).filter(|folder| folder.is_dir());
        Self { project, user: user.cloned().collect() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.project.is_empty() && self.user.is_empty()
    }
}

/// Finds skills, and remembers what their files said.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SkillRegistry {
    /// No effect: files are remembered one by one.
    #[serde(rename = "collectCacheMaxEntries")]
    _collect_cache_max_entries: Option<u64>,
}

impl Plugin for SkillRegistry {
    const NAME: &'static str = "skill";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide(Arc::new(Library::default()))?)
    }
}

type Stamp = (Option<SystemTime>, u64);
pub(super) type Skills = BTreeMap<String, Arc<Skill>>;

#[derive(Default)]
pub(super) struct Library {
    read: Mutex<HashMap<PathBuf, (Stamp, Arc<Skill>)>>,
    notices: Notices,
}

impl Service for Library {
    const KEY: &'static str = "skills";
}

impl Library {
    const REMEMBERED: usize = 10_000;

    /// The agent's skills as they are now. Without the `skill` row there are none.
    pub(super) async fn find(agent: &Agent) -> Result<Skills, Fault> {
        let (ctx, roots) = (agent.ctx(), Roots::of(agent));
        let Ok(library) = ctx.service::<Self>() else { return Ok(Skills::new()) };
        let limits = ctx.await_service::<dyn SandboxPolicy>().await?.limits(agent).await;
        let limits = limits.map_err(|error| error.message)?;
        let scan = move || {
            let mut skills = Skills::new();
            roots.project.iter().for_each(|root| library.scan(root, Some(&limits), &mut skills));
            roots.user.iter().for_each(|root| library.scan(root, None, &mut skills));
            skills
        };
        Ok(tokio::task::spawn_blocking(scan).await?)
    }

    /// A project's skill could be a link to the user's keys, so it must lie within the agent's `limits`.
    fn scan(&self, root: &Path, limits: Option<&Confinement>, skills: &mut Skills) {
        let mut entries: Vec<_> = match root.read_dir() {
            Ok(entries) => entries.flatten().take(MAX_ENTRIES + 1).map(|entry| entry.path()).collect(),
            Err(error) => return self.notices.warn(format!("cannot list the skills in {}: {error}", root.display())),
        };
        if entries.len() > MAX_ENTRIES {
            return self.notices.warn(format!("skipped {}: it has more than {MAX_ENTRIES} entries", root.display()));
        }
        entries.sort();
        for (name, file) in entries.iter().filter_map(|entry| candidate(entry)) {
            match self.skill(name, &file, limits) {
                Ok(skill) => _ = skills.entry(skill.name.clone()).or_insert(skill),
                Err(why) => self.notices.warn(format!("skipped the skill {}: {why}", file.display())),
            }
        }
    }

    fn skill(&self, name: &str, file: &Path, limits: Option<&Confinement>) -> Result<Arc<Skill>, Fault> {
        let real = file.canonicalize()?;
        if limits.is_some_and(|limits| !limits.may_read(&real)) {
            return Err("it leads to a file that the agent may not read".into());
        }
        let stamp = real.metadata().map(|file| (file.modified().ok(), file.len()))?;
        if let Some((_, skill)) =
            self.read.lock().get(file).filter(|(then, skill)| *then == stamp && skill.file == real)
        {
            return Ok(skill.clone());
        }
        let (skill, mut read) = (Arc::new(file::load(&real, name)?.0), self.read.lock());
        if read.len() == Self::REMEMBERED {
            read.clear();
        }
        read.insert(file.to_owned(), (stamp, skill.clone()));
        Ok(skill)
    }
}

/// The default name and the file of `<name>/SKILL.md` or `<name>.md`.
fn candidate(entry: &Path) -> Option<(&str, PathBuf)> {
    let name = entry.file_name()?.to_str().filter(|name| !name.starts_with('.'))?;
    if entry.is_dir() {
        let spellings = ["SKILL.md", "skill.md", "Skill.md", "SKILL.MD"];
        return Some((name, spellings.iter().map(|file| entry.join(file)).find(|file| file.exists())?));
    }
    let (stem, ending) = name.rsplit_once('.')?;
    (ending.eq_ignore_ascii_case("md") && !stem.eq_ignore_ascii_case("readme")).then(|| (stem, entry.to_owned()))
}
