//! Where skills and commands are, and finding them there.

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

use super::file::Skill;
use crate::discovery::{self, Category, Folder, Found};
use crate::layout::Layout;
use crate::project::{self, Notices};

/// Says in which folders skills and commands are looked for.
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
            ];
            folders.extend(homes.into_iter().chain(host.claude_home()).map(|home| home.join("skills")));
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
    /// Whether it looks in the agent's project too, and for commands.
    projects: bool,
    folders: Vec<PathBuf>,
}

impl Entry for Provider {
    fn name(&self) -> &str {
        &self.name
    }
}

/// The folders that exist, in order of precedence.
pub(super) fn folders(ctx: &Ctx, layout: &Layout) -> Vec<Folder> {
    let providers = ctx.entries::<Provider>();
    let usual = providers.iter().any(|provider| provider.projects);
    let mut folders = Vec::new();
    for folder in layout.folders.iter().filter(|_| usual) {
        let claude = layout.with_claude.contains(folder).then_some(".claude/skills");
        let paths = [".dsh/skills", ".agents/skills"].into_iter().chain(claude).map(|below| folder.join(below));
        folders.extend(paths.filter_map(|path| Folder::of_project(path, Category::Skill)));
    }
    let user = providers.iter().flat_map(|provider| &provider.folders);
    folders.extend(user.filter_map(|path| Folder::of_user(path.clone(), Category::Skill)));
    if usual {
        folders.extend(Folder::in_claude(layout, "commands", Category::Command));
    }
    folders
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

    /// The agent's skills as they are now.
    pub(super) async fn of(agent: &Agent) -> Result<Skills, Fault> {
        let ctx = agent.ctx();
        let limits = ctx.await_service::<dyn SandboxPolicy>().await?.limits(agent).await;
        Self::find(&ctx, &agent.header().cwd, Some(&limits.map_err(|error| error.message)?)).await
    }

    /// Without the `skill` row there are none. Without `limits` the result is only fit to show to a person.
    pub(super) async fn find(ctx: &Ctx, cwd: &Path, limits: Option<&Confinement>) -> Result<Skills, Fault> {
        let Ok(library) = ctx.service::<Self>() else { return Ok(Skills::new()) };
        let layout = Layout::look(ctx, cwd);
        let folders = folders(ctx, &layout);
        if folders.is_empty() {
            return Ok(Skills::new());
        }
        let files = discovery::find(ctx, &layout, folders, limits, &library.notices).await?;
        let read = move || {
            let mut skills = Skills::new();
            for file in files {
                match library.skill(&file) {
                    Ok(skill) => _ = skills.entry(skill.name.clone()).or_insert(skill),
                    Err(why) => library.notices.warn(file.skipped(why)),
                }
            }
            skills
        };
        Ok(tokio::task::spawn_blocking(read).await?)
    }

    fn skill(&self, found: &Found) -> Result<Arc<Skill>, Fault> {
        let stamp = found.real.metadata().map(|file| (file.modified().ok(), file.len()))?;
        let is_current = |(then, skill): &&(Stamp, Arc<Skill>)| {
            *then == stamp && skill.file == found.real && skill.in_project == found.in_project
        };
        if let Some((_, skill)) = self.read.lock().get(&found.path).filter(is_current) {
            return Ok(skill.clone());
        }
        let (skill, mut read) = (Arc::new(Skill::new(found, &project::document(&found.real)?)?), self.read.lock());
        if read.len() == Self::REMEMBERED {
            read.clear();
        }
        read.insert(found.path.clone(), (stamp, skill.clone()));
        Ok(skill)
    }
}
