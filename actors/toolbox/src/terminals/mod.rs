//! The provider of the `terminals` seam: bash on a pseudo-terminal, in an actor that its agent owns.

mod scrollback;
mod session;
mod tools;

use std::collections::HashMap;
use std::num::{NonZeroU16, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Cell, Ctx, Fault, Plugin, Restart, Spec};
use troupe_messages::agent::Agent;
use troupe_messages::ids::{MessageId, SessionId};
use troupe_messages::policy::{Confinement, SandboxPolicy};
use troupe_messages::subprocess::{Child, Command, Signal, TerminalSize};
use troupe_messages::terminals::{NewTerminal, Opened, Patience, Pause, Reply, Terminals};
use troupe_messages::tools::ToolError;

use self::scrollback::Scrollback;
use self::session::{GRACE, PROMPT, Session};
pub(crate) use self::tools::ToolTerminal;
use crate::{aborted, launch};

/// The kernel silently drops the rest of a longer line.
const LONGEST_LINE: usize = 4095;
const VARIABLES: [(&str, &str); 8] = [
    ("TERM", "dumb"),
    ("NO_COLOR", "1"),
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("PYTHON_BASIC_REPL", "1"),
    ("HISTFILE", ""),
    ("PROMPT_COMMAND", ""),
    ("PS1", PROMPT),
];

/// Runs terminals of the type `shell`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct TerminalBash {
    /// The `type` that `terminal_open` must name.
    backend_type: String,
    /// The shell.
    shell_path: PathBuf,
    /// Its arguments.
    shell_args: Vec<String>,
    /// The terminal's height.
    rows: NonZeroU16,
    /// The terminal's width.
    cols: NonZeroU16,
    /// The most lines kept of one terminal.
    scrollback_lines: NonZeroUsize,
    /// The most bytes kept of one terminal.
    scrollback_max_bytes: NonZeroUsize,
    /// A send returns after this long without output.
    idle_silence_ms: NonZeroU64,
    /// A send returns after this long in any case. The program runs on.
    timeout_ms: NonZeroU64,
    /// The most terminals of one agent.
    max_terminals: usize,
    /// dsh's `maxReadBytes`, `pollIntervalMs` and the like, which have no effect.
    #[serde(flatten)]
    _tuning: Tuning,
}

#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[expect(dead_code, reason = "only the names matter")]
struct Tuning {
    /// Only `bash`.
    shell_dialect: Option<Dialect>,
    /// No effect.
    max_read_bytes: Option<u64>,
    /// No effect.
    poll_interval_ms: Option<u64>,
    /// No effect.
    exact_probe_after_ms: Option<u64>,
    /// No effect.
    handoff_grace_ms: Option<u64>,
    /// No effect.
    dispose_grace_ms: Option<u64>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Dialect {
    Bash,
}

impl Default for TerminalBash {
    fn default() -> Self {
        Self {
            backend_type: "shell".into(),
            shell_path: "bash".into(),
            // Without line editing a tab is a tab, and without history so is `!`.
            shell_args: ["--noprofile", "--norc", "--noediting", "+H", "-i"].map(String::from).into(),
            rows: nonzero!(40),
            cols: nonzero!(160),
            scrollback_lines: nonzero!(10_000),
            scrollback_max_bytes: nonzero!(4 << 20),
            idle_silence_ms: nonzero!(3000),
            timeout_ms: nonzero!(30_000),
            max_terminals: 16,
            _tuning: Tuning::default(),
        }
    }
}

impl Plugin for TerminalBash {
    const NAME: &'static str = "terminal-bash";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let open = Arc::<Open>::default();
        ctx.provide::<dyn Terminals>(Arc::new(Shells { config: self, ctx: ctx.clone(), open: open.clone() }))?;
        ctx.defer(async move {
            let all = std::mem::take(&mut *open.lock());
            futures::future::join_all(all.values().flatten().map(|(_, cell)| cell.stop())).await;
        });
        Ok(())
    }
}

type Open = Mutex<HashMap<SessionId, Vec<(Arc<Session>, Cell)>>>;

struct Shells {
    config: TerminalBash,
    ctx: Ctx,
    open: Arc<Open>,
}

impl Shells {
    fn of(&self, agent: &Agent) -> Vec<(Arc<Session>, Cell)> {
        self.open.lock().get(agent.id()).cloned().unwrap_or_default()
    }

    fn find(&self, agent: &Agent, id: &str) -> Result<(Arc<Session>, Cell), ToolError> {
        self.of(agent).into_iter().find(|(session, _)| session.id == id).ok_or_else(|| {
            ToolError::new(
                "NO_SESSION",
                format!("you have no terminal {id:?}; none outlives a restart. Open a new one"),
            )
        })
    }

    async fn limits(&self, agent: &Agent) -> Result<Confinement, ToolError> {
        self.ctx.await_service::<dyn SandboxPolicy>().await?.limits(agent).await
    }

    /// Hands a running shell to an actor in the agent's scope.
    fn adopt(&self, agent: &Agent, name: Option<String>, limits: &Confinement, child: Child) -> Option<Arc<Session>> {
        let session = Arc::new(Session {
            // Random, so that an id from before a restart never names another terminal.
            id: format!("pty-{:.8}", MessageId::random().as_str()),
            name,
            mode: limits.mode,
            tree: child.tree,
            terminal: child.terminal?,
            keyboard: child.stdin?.into(),
            screen: Scrollback::new(self.config.scrollback_lines.get(), self.config.scrollback_max_bytes.get()).into(),
            exit: Default::default(),
            shell: Default::default(),
        });
        // A subagent's terminals end with its work; a person's must be there at their next prompt.
        let pin = agent.parent().is_none().then(|| agent.pin());
        let listing = Listing { open: self.open.clone(), owner: agent.id().clone(), session: session.clone() };
        let mut parts = Some((listing, child.stdout, pin));
        let cell = agent.ctx().task(Spec::new(session.id.clone()).restart(Restart::Temporary), move |ctx| {
            let parts = parts.take();
            async move {
                let Some((listing, output, pin)) = parts else { return Ok(()) };
                let session = listing.session.clone();
                ctx.defer(async move {
                    listing.session.tree.terminate(GRACE).await;
                    drop(listing);
                });
                session.follow(output).await;
                drop(pin);
                // Its output stays readable until it is closed.
                std::future::pending().await
            }
        });
        self.open.lock().entry(agent.id().clone()).or_default().push((session.clone(), cell));
        Some(session)
    }

    fn waits(&self, patience: Patience) -> (Duration, Duration) {
        let millis = |setting: NonZeroU64| Duration::from_millis(setting.get());
        match patience {
            Patience::Unlimited => (Duration::MAX, Duration::MAX),
            _ => (millis(self.config.idle_silence_ms), millis(self.config.timeout_ms)),
        }
    }
}

/// Takes a terminal off the list when its actor ends, however that happens.
struct Listing {
    open: Arc<Open>,
    owner: SessionId,
    session: Arc<Session>,
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut open = self.open.lock();
        let mut others = open.remove(&self.owner).unwrap_or_default();
        others.retain(|(session, _)| !Arc::ptr_eq(session, &self.session));
        open.extend((!others.is_empty()).then(|| (self.owner.clone(), others)));
    }
}

#[async_trait]
impl Terminals for Shells {
    async fn open(&self, agent: &Agent, new: NewTerminal) -> Result<(Opened, Reply), ToolError> {
        let TerminalBash { backend_type, shell_path, shell_args, rows, cols, max_terminals, .. } = &self.config;
        if new.kind != *backend_type {
            return Err(ToolError::new("NO_BACKEND", format!("the only type of terminal is {backend_type:?}")));
        }
        if self.of(agent).len() >= *max_terminals {
            return Err(ToolError::new("TOO_MANY_SESSIONS", format!("you have {max_terminals} terminals; close one")));
        }
        let command = Command::new(shell_path, new.cwd).args(shell_args);
        let mut command = VARIABLES.into_iter().fold(command, |command, (name, value)| command.env(name, value));
        command.terminal = Some(TerminalSize::new(rows.get(), cols.get()));
        let limits = self.limits(agent).await?;
        let child = launch(&self.ctx, agent, command, limits.clone()).await?;
        let session = self.adopt(agent, new.name, &limits, child);
        let session =
            session.ok_or_else(|| ToolError::new("SPAWN_FAILED", "the subprocess provider has no terminals"))?;
        let (_, limit) = self.waits(Patience::Brief);
        let pause = timeout(limit, session.pause(0, limit)).await.unwrap_or(Pause::Timeout);
        let text = session.screen.lock().report();
        Ok((session.describe(), Reply::new(text, pause)))
    }

    async fn send(
        &self,
        agent: &Agent,
        id: &str,
        text: &str,
        patience: Patience,
        cancel: &CancellationToken,
    ) -> Result<Reply, ToolError> {
        let (session, cell) = self.find(agent, id)?;
        let mode = self.limits(agent).await?.mode;
        if mode < session.mode {
            let message =
                format!("this terminal was opened under {}, and the mode is now {mode}; open a new one", session.mode);
            return Err(ToolError::new("SANDBOX_CHANGED", message));
        }
        if text.split(['\n', '\r']).any(|line| line.len() > LONGEST_LINE) {
            return Err(ToolError::invalid(format!(
                "a terminal takes lines of up to {LONGEST_LINE} bytes; put this in a file"
            )));
        }
        let busy = |_| ToolError::new("SEND_ACTIVE", "an earlier send is still waiting; wait for its job, or kill it");
        let mut keyboard = session.keyboard.try_lock().map_err(busy)?;
        let (silence, limit) = self.waits(patience);
        let lines = session.screen.lock().ended() + usize::from(text.contains(['\n', '\r']));
        let exchange = async {
            // A terminal that takes no input has ended, which the pause shows.
            let _ = keyboard.write_all(text.as_bytes()).await;
            session.pause(lines, silence).await
        };
        let pause = tokio::select! {
            pause = timeout(limit, exchange) => pause.unwrap_or(Pause::Timeout),
            _ = cell.finished() => return Err(ToolError::new("NO_SESSION", "the terminal was closed")),
            () = cancel.cancelled() => {
                let _ = session.terminal.signal(Signal::Interrupt);
                return Err(aborted());
            }
        };
        let text = session.screen.lock().report();
        Ok(Reply::new(text, pause))
    }

    async fn read(&self, agent: &Agent, id: &str, offset: usize, count: usize) -> Result<(String, usize), ToolError> {
        Ok(self.find(agent, id)?.0.screen.lock().page(offset, count))
    }

    async fn signal(&self, agent: &Agent, id: &str, signal: Signal) -> Result<(), ToolError> {
        let (session, _) = self.find(agent, id)?;
        if session.describe().exit.is_some() {
            return Err(ToolError::invalid("its shell has ended, so nothing is there to signal"));
        }
        if signal == Signal::Kill && session.shell_is_in_front() {
            return Err(ToolError::invalid("that would kill the shell itself; use terminal_close"));
        }
        Ok(session.terminal.signal(signal)?)
    }

    async fn list(&self, agent: &Agent) -> Vec<Opened> {
        self.of(agent).iter().map(|(session, _)| session.describe()).collect()
    }

    async fn close(&self, agent: &Agent, id: &str) -> Result<(), ToolError> {
        self.find(agent, id)?.1.stop().await;
        Ok(())
    }
}
