//! What the methods share, and which function each one is.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::Semaphore;
use troupe_kernel::Ctx;
use troupe_messages::agent::{Agent, Agents, Resume};
use troupe_messages::ids::SessionId;
use troupe_messages::llm::{CallConfig, Llm};
use troupe_messages::remote;
use troupe_messages::session::Sessions;
use troupe_messages::subagent::Budget;

use super::asks::Asks;
use super::error::{Code, Result, RpcError, refused};
use super::feed::{Feed, Hold};
use super::settings::take_preset;
use super::wire::Params;
use super::{Unfinished, inspect, sessions, turns, workflow};
use crate::work::{check_budget, unfinished_roots};

/// How many prompts make a session at once. A start takes more memory than a stream, so a flood waits its turn.
const STARTING: usize = 64;

/// A method's answer.
pub(super) enum Answer {
    Now(Box<RawValue>),
    /// It goes out just before the notifications that are held.
    Before(Box<RawValue>, Hold),
    /// It takes time, during which the session's other requests go on.
    Later(BoxFuture<'static, Result<Box<RawValue>>>),
}

impl Answer {
    pub(super) fn of(result: impl Serialize) -> Result<Self> {
        encode(result).map(Self::Now)
    }

    pub(super) fn done() -> Result<Self> {
        Self::of(json!({}))
    }
}

pub(super) fn encode(result: impl Serialize) -> Result<Box<RawValue>> {
    serde_json::value::to_raw_value(&result).map_err(|error| Code::Internal.because(error.to_string()))
}

/// What `initialize` chose for the sessions to come.
pub(super) struct Defaults {
    pub(super) cwd: PathBuf,
    pub(super) model: CallConfig,
    pub(super) preset: Option<String>,
    pub(super) budget: Option<Budget>,
}

pub(super) struct Server {
    pub(super) ctx: Ctx,
    pub(super) feed: Arc<Feed>,
    pub(super) asks: Arc<Asks>,
    pub(super) open: OpenSessions,
    /// The sessions whose lane a command holds.
    pub(super) commanding: Mutex<HashSet<SessionId>>,
    /// A place for each session that a prompt is making.
    pub(super) starting: Semaphore,
    defaults: Mutex<Option<Arc<Defaults>>>,
    /// What the first `initialize` continues if it does not say.
    unfinished: Mutex<Option<Unfinished>>,
}

/// The sessions that the client has made or resumed, loaded or not. Clients seldom close one, so
/// only a keyed hash of each id is kept: 100,000 take about a megabyte.
#[derive(Default)]
pub(super) struct OpenSessions {
    hasher: RandomState,
    hashes: Mutex<HashSet<u64>>,
}

impl OpenSessions {
    pub(super) fn contains(&self, id: &SessionId) -> bool {
        self.hashes.lock().contains(&self.hasher.hash_one(id))
    }

    pub(super) fn insert(&self, id: &SessionId) {
        self.hashes.lock().insert(self.hasher.hash_one(id));
    }

    pub(super) fn remove(&self, id: &SessionId) -> bool {
        self.hashes.lock().remove(&self.hasher.hash_one(id))
    }
}

impl Server {
    pub(super) fn new(ctx: Ctx, feed: Arc<Feed>, unfinished: Option<Unfinished>) -> Arc<Self> {
        Arc::new(Self {
            asks: Asks::start(&ctx, feed.clone()),
            ctx,
            feed,
            open: OpenSessions::default(),
            commanding: Mutex::default(),
            starting: Semaphore::new(STARTING),
            defaults: Mutex::default(),
            unfinished: Mutex::new(unfinished),
        })
    }

    /// Starts a method. Each is boxed by itself, so a queued request is no larger than it needs to be.
    pub(super) fn call(&self, method: &str, params: Params) -> Result<BoxFuture<'_, Result<Answer>>> {
        let call = match method {
            "initialize" => return Ok(self.initialize(params).boxed()),
            "session/prompt" => turns::prompt(self, params).boxed(),
            "session/steer" => turns::steer(self, params).boxed(),
            "session/inject" => turns::inject(self, params).boxed(),
            "session/cancel" => turns::cancel(self, params).boxed(),
            "session/wait" => turns::wait(self, params).boxed(),
            "session/command" => turns::command(self, params).boxed(),
            "session/create" => sessions::create(self, params).boxed(),
            "session/configure" => sessions::configure(self, params).boxed(),
            "session/resume" => sessions::resume(self, params).boxed(),
            "session/fork" => sessions::fork(self, params).boxed(),
            "session/close" => sessions::close(self, params).boxed(),
            "session/working-directory/get" => sessions::get_directory(self, params).boxed(),
            "session/working-directory/set" => sessions::set_directory(self, params).boxed(),
            "session/list" => inspect::list(self, params).boxed(),
            "session/events" => inspect::events(self, params).boxed(),
            "session/commands" => inspect::commands(self, params).boxed(),
            "workflow/run" => workflow::run(self, params).boxed(),
            "actors/tree" => inspect::tree(self, params).boxed(),
            _ => return Err(Code::UnknownMethod.because(format!("there is no method `{method}`"))),
        };
        self.defaults().map(|_| call)
    }

    pub(super) fn defaults(&self) -> Result<Arc<Defaults>> {
        self.defaults.lock().clone().ok_or_else(|| Code::NotInitialized.because("send `initialize` first"))
    }

    pub(super) async fn agents(&self) -> Result<Arc<dyn Agents>> {
        Ok(self.ctx.await_service().await?)
    }

    pub(super) async fn sessions(&self) -> Result<Arc<dyn Sessions>> {
        Ok(self.ctx.await_service().await?)
    }

    /// An open session's agent, or a subagent that is loaded.
    pub(super) async fn agent(&self, id: &SessionId) -> Result<Agent> {
        let agents = self.agents().await?;
        if self.open.contains(id) {
            return Ok(agents.wake(id).await?);
        }
        agents.get(id).ok_or_else(|| not_open(id))
    }

    /// Refuses a model that no route takes, before any session depends on it.
    pub(super) async fn check_model(&self, model: &CallConfig) -> Result<()> {
        if model.model.is_empty() {
            return Err(Code::InvalidParams.because("`model` is empty"));
        }
        let resolved = self.ctx.await_service::<dyn Llm>().await?.resolve(&self.ctx, &mut model.clone());
        resolved.map(drop).map_err(|failure| Code::InvalidParams.because(failure.message))
    }

    pub(super) fn check_budget(&self, budget: Option<&Budget>, model: Option<&CallConfig>) -> Result<()> {
        budget.map_or(Ok(()), |budget| check_budget(&self.ctx, budget, model).map_err(refused))
    }

    async fn initialize(&self, mut params: Params) -> Result<Answer> {
        let mut model = CallConfig::new(params.required::<String>("provider")?, params.required::<String>("model")?);
        model.reasoning_effort = params.optional("reasoningEffort")?;
        model.max_tokens = params.optional("maxTokens")?.map(NonZeroU64::get);
        self.check_model(&model).await?;
        let host = remote::host(&self.ctx)?;
        let cwd = directory(self, &host.cwd, &params.required::<PathBuf>("cwd")?).await?;
        let (preset, budget) = (take_preset(self, &mut params).await?, params.optional("budget")?);
        self.check_budget(budget.as_ref(), Some(&model))?;
        let unfinished = params.optional::<Unfinished>("continueUnfinished")?;
        self.asks.offer(params.optional("capabilities")?.unwrap_or_default());
        *self.defaults.lock() = Some(Arc::new(Defaults { cwd: cwd.clone(), model, preset, budget }));

        // Clients check for dsh's name, so ours stands beside it.
        let mut result = json!({
            "serverInfo": {"name": "deepseek-harness-sdk-runtime", "version": "0.0.1"},
            "implementation": {"name": "troupe", "version": env!("CARGO_PKG_VERSION")},
        });
        let configured = self.unfinished.lock().take();
        if let Some(which) = unfinished.or(configured) {
            result["continued"] = json!(self.continue_all((which == Unfinished::Workspace).then_some(&cwd)).await?);
        }
        Answer::of(result)
    }

    /// Continues each unfinished tree that no other process holds. One that fails does not stop the rest.
    async fn continue_all(&self, workspace: Option<&PathBuf>) -> Result<Vec<SessionId>> {
        const AT_ONCE: usize = 32;

        let agents = &self.agents().await?;
        let roots = unfinished_roots(&*self.sessions().await?, workspace.map(PathBuf::as_path)).await?;
        let attempts = futures::stream::iter(roots).map(|id| async move {
            let resumed = agents.resume(&id, Resume::Continue, Vec::new()).await;
            resumed.inspect_err(|error| tracing::warn!("session {id} was not continued: {error}")).ok()?;
            self.open.insert(&id);
            Some(id)
        });
        Ok(attempts.buffered(AT_ONCE).filter_map(std::future::ready).collect().await)
    }
}

pub(super) fn not_open(id: &SessionId) -> RpcError {
    Code::NotOpen.because(format!("session {id} is not open; use `session/resume`, or `session/prompt` to make it"))
}

/// The directory at `path`, from `base` if it is relative, with links resolved.
pub(super) async fn directory(server: &Server, base: &Path, path: &Path) -> Result<PathBuf> {
    let path = base.join(path);
    // The trailing dot makes anything but a directory fail.
    let resolved = remote::disk(&server.ctx).await.canonicalize(&path.join(".")).await;
    resolved.map_err(|error| Code::InvalidParams.because(format!("{} is not a directory: {error}", path.display())))
}

/// Runs work that reads files, or grows with a log or with the number of agents.
pub(super) async fn off_arbiter<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Code::Internal.because(error.to_string()))?
}
