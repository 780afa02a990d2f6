//! The provider of the `lsp` seam: servers on standard streams, each an actor, started by the first question.

mod findings;
mod framing;
mod server;
mod tool;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use troupe_kernel::{Cell, Ctx, Fault, OnLimit, Plugin, Restart, Spec};
use troupe_messages::agent::Agent;
use troupe_messages::fs::{Access, Fs, Walk};
use troupe_messages::lsp::{Findings, Lsp, Position, Query};
use troupe_messages::policy::{Confinement, Escalation, Redirect, SandboxPolicy};
use troupe_messages::subprocess::Command;
use troupe_messages::tools::{Call, ToolError};

use self::server::{Job, Question, Snapshot};
pub(crate) use self::tool::ToolLsp;
use crate::launch;

/// A workspace whose file names take more than this is not watched for changes.
const LONGEST_LISTING: usize = 32 << 20;

/// Runs language servers.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct LspStdio {
    /// By a name of your choice.
    servers: BTreeMap<String, Arc<Settings>>,
}

/// One language server.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Settings {
    /// A path, or a name on `PATH`.
    command: PathBuf,
    /// Its arguments.
    #[serde(default)]
    args: Vec<String>,
    /// Variables for it.
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// The files that it serves, such as `{.py: python}`.
    extension_to_language: BTreeMap<String, String>,
    /// Sent with `initialize`.
    #[serde(default)]
    initialization_options: Value,
    /// The answer to each of its requests for settings.
    #[serde(default)]
    configuration: Value,
    /// It is stopped after this long without a question. Default: 600,000.
    idle_timeout_ms: Option<u32>,
    /// Default: 16,000,000.
    max_message_bytes: Option<usize>,
    /// Default: 4,000,000.
    max_document_bytes: Option<usize>,
    /// Default: 5,000.
    shutdown_timeout_ms: Option<u32>,
    /// The time between SIGTERM and SIGKILL. Default: 2,000.
    kill_grace_ms: Option<u32>,
    /// Has no effect: the last 2,000 bytes are kept.
    #[serde(rename = "maxStderrBytes")]
    _max_stderr_bytes: Option<u64>,
}

impl Settings {
    fn idle_timeout(&self) -> Duration {
        Duration::from_millis(self.idle_timeout_ms.unwrap_or(600_000).into())
    }

    fn shutdown_timeout(&self) -> Duration {
        Duration::from_millis(self.shutdown_timeout_ms.unwrap_or(5000).into())
    }

    fn kill_grace(&self) -> Duration {
        Duration::from_millis(self.kill_grace_ms.unwrap_or(2000).into())
    }

    fn max_message_bytes(&self) -> usize {
        self.max_message_bytes.unwrap_or(16_000_000)
    }

    fn language(&self, path: &Path) -> Option<&String> {
        let extension = path.extension()?;
        let mut served = self.extension_to_language.iter();
        Some(served.find(|(served, _)| extension.eq_ignore_ascii_case(served.trim_start_matches('.')))?.1)
    }
}

impl Plugin for LspStdio {
    const NAME: &'static str = "lsp-stdio";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide::<dyn Lsp>(Arc::new(Servers { config: self, ctx: ctx.clone(), running: Mutex::default() }))?)
    }
}

struct Servers {
    config: LspStdio,
    ctx: Ctx,
    running: Mutex<Vec<(Sharing, Running)>>,
}

/// Agents share a server if they agree on all of this, so none gains rights through another's.
#[derive(Clone, PartialEq)]
struct Sharing {
    name: String,
    workspace: PathBuf,
    limits: Confinement,
}

impl Sharing {
    /// Leaves out what is private to one tree of agents.
    fn new(name: &str, workspace: PathBuf, mut limits: Confinement) -> Self {
        limits.readable.retain(|tree| workspace.starts_with(tree));
        let cache = limits.cache.clone();
        let of_tree = |redirect: &mut Redirect| cache.as_ref().is_none_or(|cache| !redirect.to.starts_with(cache));
        for redirect in limits.redirects.extract_if(.., of_tree) {
            limits.writable.retain(|tree| *tree != redirect.to);
        }
        if let Some(private) = limits.temp.take() {
            let name = format!("{:016x}.lsp", BuildHasherDefault::<DefaultHasher>::default().hash_one(&workspace));
            limits.writable.retain(|tree| *tree != private);
            limits.writable.push(limits.temp.insert(private.with_file_name(name)).clone());
        }
        Self { name: name.to_owned(), workspace, limits }
    }
}

#[derive(Clone)]
struct Running {
    jobs: mpsc::UnboundedSender<Job>,
    cell: Cell,
    failure: Arc<OnceLock<String>>,
}

impl Servers {
    fn running(&self, sharing: &Sharing, settings: &Arc<Settings>, agent: &Agent) -> Running {
        let mut all = self.running.lock();
        all.retain(|(_, running)| !running.jobs.is_closed());
        if let Some((_, running)) = all.iter().find(|(other, _)| other == sharing) {
            return running.clone();
        }
        let ((jobs, queue), failure) = (mpsc::unbounded_channel(), Arc::<OnceLock<_>>::default());
        let mut parts = Some((sharing.clone(), settings.clone(), agent.clone(), queue, failure.clone()));
        // The next question restarts it, so a server that cannot start costs nothing meanwhile.
        let spec = Spec::new(sharing.name.clone()).restart(Restart::Temporary).on_limit(OnLimit::Persist);
        let cell = self.ctx.task(spec, move |ctx| {
            let parts = parts.take();
            async move {
                let Some((sharing, settings, agent, mut queue, failure)) = parts else { return Ok(()) };
                let command = Command::new(&settings.command, &sharing.workspace).args(&settings.args).interactive();
                let command = settings.env.iter().fold(command, |command, (name, value)| command.env(name, value));
                let launched = launch(&ctx, &agent, command, sharing.limits).await;
                drop(agent);
                let outcome = match launched {
                    Ok(child) => server::serve(&settings, &sharing.workspace, child, &mut queue).await,
                    Err(error) => Err(error.message),
                };
                if let Err(cause) = outcome {
                    tracing::debug!("the language server {} failed: {cause}", sharing.name);
                    failure.get_or_init(|| cause);
                }
                Ok(())
            }
        });
        all.push((sharing.clone(), Running { jobs: jobs.clone(), cell: cell.clone(), failure: failure.clone() }));
        Running { jobs, cell, failure }
    }
}

#[async_trait]
impl Lsp for Servers {
    async fn query(&self, call: &Call, file: PathBuf, query: Query) -> Result<Findings, ToolError> {
        let served = self.config.servers.iter().find_map(|(name, it)| Some((name, it, it.language(&file)?.clone())));
        let (name, settings, language) = served.ok_or_else(|| {
            let message =
                format!("no language server is set up for {file:?}; the user can add one to the row lsp-stdio");
            ToolError::new("LSP_UNAVAILABLE", message)
        })?;
        let (fs, policy) =
            (self.ctx.await_service::<dyn Fs>().await?, self.ctx.await_service::<dyn SandboxPolicy>().await?);
        let access =
            Access::new(call.agent.cwd(), policy.confine(call, &Escalation::default()).await?, call.cancel.clone());
        let bytes = fs.bytes(&access, &file, settings.max_document_bytes.unwrap_or(4_000_000)).await?;
        let text = encoding_rs::UTF_8.decode(&bytes).0.into_owned();
        if let Query::Definition(at) | Query::References(at) | Query::Implementation(at) | Query::Hover(at) = query {
            check(&text, at)?;
        }
        let (path, workspace) =
            (fs.resolve(&access, &file).await?, fs.resolve(&access, &call.agent.header().cwd).await?);
        let files = snapshot(&*fs, &access, &workspace).await;
        let question = Arc::new(Question { path, language, text, query, files });
        let sharing = Sharing::new(name, workspace, access.confinement);

        let mut cause = None;
        // A question only looks, so it can be put again to a new server.
        for _ in 0..2 {
            let (running, (reply, answer)) = (self.running(&sharing, settings, &call.agent), oneshot::channel());
            let _ = running.jobs.send((question.clone(), reply));
            if let Ok(answer) = answer.await {
                return Ok(findings::read(query, &answer?));
            }
            running.cell.finished().await;
            cause = running.failure.get().cloned();
        }
        let cause = cause.unwrap_or_else(|| "it was stopped".to_owned());
        Err(ToolError::new("LSP_UNAVAILABLE", format!("the language server {name} failed: {cause}")))
    }
}

/// A server would quietly answer for some other place.
fn check(text: &str, Position { line, character, .. }: Position) -> Result<(), ToolError> {
    let found = (line as usize).checked_sub(1).and_then(|before| text.lines().nth(before));
    let found = found.ok_or_else(|| ToolError::invalid(format!("the file has lines 1 to {}", text.lines().count())))?;
    let end = found.encode_utf16().count() + 1;
    if (1..=end).contains(&(character as usize)) {
        return Ok(());
    }
    Err(ToolError::invalid(format!("line {line} has characters 1 to {end}")))
}

async fn snapshot(fs: &dyn Fs, access: &Access, workspace: &Path) -> Option<Snapshot> {
    let listed = fs.list(access, Walk::new(workspace, LONGEST_LISTING)).await.ok()?.items.into_iter();
    Some(listed.filter(|entry| !entry.is_directory).map(|file| (access.cwd.join(file.path), file.modified)).collect())
}

#[cfg(test)]
mod tests {
    use troupe_messages::policy::Mode;

    use super::*;

    #[test]
    fn trees_share_a_server_only_under_the_same_limits() {
        let sharing = |tree: &str, network| {
            let mut limits = Confinement::new(Mode::WorkspaceWrite);
            let temp = Path::new("/private").join(tree);
            (limits.writable, limits.readable) =
                (vec!["/w".into(), temp.clone()], vec![Path::new("/spill").join(tree)]);
            limits.redirects = vec![Redirect::new("/tmp".into(), temp.clone())];
            (limits.temp, limits.network) = (Some(temp), network);
            Sharing::new("python", "/w".into(), limits)
        };
        assert!(sharing("a", true) == sharing("b", true) && sharing("a", true) != sharing("a", false));
        let limits = sharing("a", true).limits;
        assert_eq!(limits.writable, ["/w".into(), limits.temp.expect("a directory of its own")]);
    }
}
