//! The provider of the `lsp` seam: servers on standard streams, each an actor, started by the first question.

mod findings;
mod framing;
mod pool;
mod server;
mod tool;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::oneshot;
use troupe_kernel::{Address, Ctx, Fault, Plugin, Spec, Strategy};
use troupe_messages::fs::{Access, Fs, Walk};
use troupe_messages::lsp::{Findings, Lsp, Position, Query};
use troupe_messages::policy::{Escalation, SandboxPolicy};
use troupe_messages::tools::{Call, ToolError};

use self::pool::{Message, Pool, ServerKey};
use self::server::{Job, Question, Snapshot};
pub(crate) use self::tool::ToolLsp;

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
        let pool = ctx.spawn_actor(Spec::new("servers").strategy(Strategy::Pool), |ctx| async { Ok(Pool::new(ctx)) });
        Ok(ctx.provide::<dyn Lsp>(Arc::new(Servers { config: self, ctx: ctx.clone(), pool }))?)
    }
}

struct Servers {
    config: LspStdio,
    ctx: Ctx,
    pool: Address<Pool>,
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
        let fs = self.ctx.await_service::<dyn Fs>().await?;
        let policy = self.ctx.await_service::<dyn SandboxPolicy>().await?;
        let access =
            Access::new(call.agent.cwd(), policy.confine(call, &Escalation::default()).await?, call.cancel.clone());
        let bytes = fs.bytes(&access, &file, settings.max_document_bytes.unwrap_or(4_000_000)).await?;
        let text = encoding_rs::UTF_8.decode(&bytes).0.into_owned();
        if let Query::Definition(at) | Query::References(at) | Query::Implementation(at) | Query::Hover(at) = query {
            check(&text, at)?;
        }
        let path = fs.resolve(&access, &file).await?;
        let workspace = fs.resolve(&access, &call.agent.header().cwd).await?;
        let files = snapshot(&*fs, &access, &workspace).await;
        let question = Arc::new(Question { path, language, text, query, files });
        let key = Box::new(ServerKey::new(name, workspace, access.confinement));

        let mut cause = None;
        // A question only looks, so it can be put again to a new server.
        for _ in 0..2 {
            let acquire = |reply| Message::Acquire {
                key: key.clone(),
                settings: settings.clone(),
                agent: call.agent.clone(),
                reply,
            };
            let Ok(server) = self.pool.ask(acquire).await else { continue };
            let (reply, answer) = oneshot::channel();
            let _ = server.jobs.send(Job { question: question.clone(), reply });
            if let Ok(answer) = answer.await {
                return answer;
            }
            cause = server.cell.finished().await.fault;
        }
        let cause = cause.as_deref().unwrap_or("it was stopped");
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
