//! Where skills and commands are, and finding them there.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entry, Fault, Plugin, Service};
use troupe_messages::agent::Agent;
use troupe_messages::host::Host;
use troupe_messages::policy::{Confinement, SandboxPolicy};

use super::file::Skill;
use crate::discovery::{self, Category, Folder};
use crate::layout::Layout;
use crate::project::{self, Warnings};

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
}

impl Plugin for SkillFolders {
    const NAME: &'static str = "skill-filesystem";
    const INJECT: &'static [&'static str] = &["host"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let host = ctx.service::<Host>()?;
        let usual = self.include_default_roots.unwrap_or(true);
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

/// Finds skills, and reads their files at the start of each turn.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct SkillRegistry {}

impl Plugin for SkillRegistry {
    const NAME: &'static str = "skill";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide(Arc::new(Library::default()))?)
    }
}

pub(super) type Skills = BTreeMap<String, Skill>;

#[derive(Default)]
pub(super) struct Library {
    warnings: Warnings,
}

impl Service for Library {
    const KEY: &'static str = "skills";
}

impl Library {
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
        let files = discovery::find(ctx, &layout, folders, limits, &library.warnings).await?;
        let read = move || {
            let mut skills = Skills::new();
            for file in files {
                match project::document(&file.real).and_then(|document| Skill::new(&file, &document)) {
                    Ok(skill) => _ = skills.entry(skill.name.clone()).or_insert(skill),
                    Err(why) => library.warnings.warn(file.skipped(why)),
                }
            }
            skills
        };
        Ok(tokio::task::spawn_blocking(read).await?)
    }
}
