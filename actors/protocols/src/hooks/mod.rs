//! Claude Code's command hooks, from its own settings files.

mod answer;
mod events;
mod process;
mod settings;
mod source;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entry, Fault, Plugin};
use troupe_messages::agent::{Agent, Setup};
use troupe_messages::host::Host;
use troupe_messages::log;
use troupe_messages::trust::Untrusted;

use self::events::Listeners;
use self::settings::Settings;
pub(crate) use self::settings::events_in;
use self::source::{Hooks, Source};
use crate::layout::Layout;
use crate::project::{self, MAX_FILE_BYTES, Notices};
use crate::settings::PROJECT_FILES;

/// Runs the command hooks in Claude Code's settings: the user's, and those of a trusted project.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct ClaudeCodeHooks {
    /// Use this file alone. It counts as the user's own, so it needs no trust.
    config_path: Option<PathBuf>,
    /// `CLAUDE_PLUGIN_ROOT` for the hooks.
    plugin_root: Option<PathBuf>,
    /// `CLAUDE_PROJECT_DIR` for the user's hooks. Default: the workspace.
    project_dir: Option<PathBuf>,
    /// For a hook that has no `timeout` of its own. Default: 600000.
    default_timeout_ms: u64,
    /// How much of a hook's standard error is logged. Default: 500.
    stderr_summary_max_chars: usize,
    /// Run hooks inside the agent's sandbox.
    sandbox: bool,
}

impl Default for ClaudeCodeHooks {
    fn default() -> Self {
        Self {
            config_path: None,
            plugin_root: None,
            project_dir: None,
            default_timeout_ms: 600_000,
            stderr_summary_max_chars: 500,
            sandbox: false,
        }
    }
}

impl Plugin for ClaudeCodeHooks {
    const NAME: &'static str = "hooks-claude-code";
    const INJECT: &'static [&'static str] = &["host"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let host = ctx.service::<Host>()?;
        let resolve = |path: &Option<PathBuf>| path.as_ref().map(|path| project::resolve(&host, path));
        let usual = || host.claude_home().map(|home| home.join("settings.json")).unwrap_or_default();
        let file = resolve(&self.config_path).unwrap_or_else(usual);
        let mut shared = Shared {
            ctx: ctx.clone(),
            plugin_root: resolve(&self.plugin_root),
            project_dir: resolve(&self.project_dir),
            config: self,
            file,
            own: Arc::default(),
            booted: log::now(),
            notices: Notices::default(),
        };
        // Read once, so that no edit changes what a running process executes. It blocks, as no agent
        // may be set up before the listener is there.
        if shared.config.config_path.is_some() || shared.file.exists() {
            let read = project::read(&shared.file, MAX_FILE_BYTES).map_err(|error| unusable(&shared.file, &error));
            shared.own = Arc::new(shared.parse(&shared.file, &read?)?);
        }
        let shared = Arc::new(shared);
        if shared.config.config_path.is_some() {
            let _ = ctx.register(Named(shared.file.to_string_lossy().into()));
        }
        ctx.on_parallel(move |setup: Arc<Setup>| shared.clone().set_up(setup.agent.clone()));
        Ok(())
    }
}

/// What one row's agents have in common.
struct Shared {
    ctx: Ctx,
    config: ClaudeCodeHooks,
    plugin_root: Option<PathBuf>,
    project_dir: Option<PathBuf>,
    /// The user's file, and what it says.
    file: PathBuf,
    own: Arc<Settings>,
    booted: u64,
    notices: Notices,
}

/// A file that a row names, which is then not also picked up as one of the usual ones.
struct Named(String);

impl Entry for Named {
    fn name(&self) -> &str {
        &self.0
    }
}

/// An agent's hooks from one row, for its children to take over.
struct Installed(String, Arc<Hooks>);

impl Entry for Installed {
    fn name(&self) -> &str {
        &self.0
    }
}

fn unusable(file: &Path, why: &dyn std::fmt::Display) -> String {
    format!("cannot use the hooks in {}: {why}", file.display())
}

/// Whether a file could hold hooks, also when it is broken or in another encoding.
fn mentions_hooks(bytes: &[u8]) -> bool {
    String::from_utf8_lossy(bytes).replace('\0', "").contains("\"hooks\"")
}

impl Shared {
    fn parse(&self, file: &Path, bytes: &[u8]) -> Result<Settings, String> {
        let settings = match Settings::parse(bytes) {
            Ok(settings) => settings,
            Err(why) if mentions_hooks(bytes) => return Err(unusable(file, &why)),
            Err(_) => Settings::default(),
        };
        if !settings.remarks.is_empty() && !settings.disabled {
            self.notices.warn(format!("in {}, {}", file.display(), settings.remarks.join("; ")));
        }
        Ok(settings)
    }

    async fn set_up(self: Arc<Self>, agent: Agent) -> Result<(), Fault> {
        let key = self.ctx.cell().path();
        let inherited = |parent: &Agent| Some(parent.ctx().entries::<Installed>().named(&key)?.1.clone());
        let hooks = match agent.parent().and_then(inherited) {
            Some(hooks) => hooks,
            None => {
                let sources = self.sources(&agent).await?;
                if sources.is_empty() {
                    return Ok(());
                }
                let project_dir = self.project_dir.clone().unwrap_or_else(|| project::workspace(&agent));
                Arc::new(Hooks { shared: self, sources, project_dir })
            }
        };
        agent.ctx().register(Installed(key, hooks.clone()))?;
        Listeners::install(hooks, &agent);
        Ok(())
    }

    /// Only `stat`s happen here unless a file exists: a hop to the blocking pool would cost more.
    async fn sources(&self, agent: &Agent) -> Result<Vec<Source>, Fault> {
        let (named, explicit) = (agent.ctx().entries::<Named>(), self.config.config_path.is_some());
        let is_free = |file: &Path| !named.iter().any(|named| Path::new(&named.0) == file);
        let mut sources = Vec::new();
        if self.own.disabled {
            return Ok(sources);
        }
        if !self.own.hooks.is_empty() && (explicit || is_free(&self.file)) {
            sources.push(Source { file: self.file.clone(), project: None, settings: Mutex::new(self.own.clone()) });
        }
        if explicit || agent.parent().is_some() {
            return Ok(sources);
        }
        for folder in &Layout::at_load(agent).with_claude {
            let files = PROJECT_FILES.map(|file| folder.join(file));
            for file in files.into_iter().filter(|file| *file != self.file && is_free(file) && file.exists()) {
                let path = file.clone();
                let bytes = tokio::task::spawn_blocking(move || project::read(&path, MAX_FILE_BYTES)).await?;
                if bytes.is_ok_and(|bytes| !mentions_hooks(&bytes)) {
                    continue;
                }
                let source = Source { file, project: Some(folder.clone()), settings: Mutex::default() };
                if let Err(fault) = source.refresh(self).await {
                    // A trusted file that is malformed fails the agent: it may hold guards.
                    self.notices.skipped(agent, "hooks", &source.file, &*fault.downcast::<Untrusted>()?);
                }
                sources.push(source);
            }
        }
        Ok(sources)
    }
}
