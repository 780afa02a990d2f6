//! The provider of the `terminals` seam: bash on a pseudo-terminal, in an actor that its agent owns.

mod scrollback;
mod terminal;
mod tools;

use std::num::{NonZeroU16, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{ActorCtx, Address, Ctx, Entry, Error, Fault, Plugin, Restart, Spec};
use troupe_messages::agent::Agent;
use troupe_messages::ids::MessageId;
use troupe_messages::policy::{Confinement, Mode, SandboxPolicy};
use troupe_messages::subprocess::{Child, Command, Signal, TerminalSize};
use troupe_messages::terminals::{NewTerminal, Opened, Patience, Reply, Terminals};
use troupe_messages::tools::ToolError;

use self::scrollback::Scrollback;
use self::terminal::{Message, PROMPT, Terminal, Timeouts};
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
        }
    }
}

impl Plugin for TerminalBash {
    const NAME: &'static str = "terminal-bash";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide::<dyn Terminals>(Arc::new(Service { config: self, ctx: ctx.clone() }))?)
    }
}

/// Takes each call to its agent's actors.
struct Service {
    config: TerminalBash,
    ctx: Ctx,
}

/// A terminal's actor registers this in its agent's scope, so it is listed for exactly as long as it lives.
struct TerminalRef {
    id: String,
    label: Option<String>,
    /// What it was opened under.
    mode: Mode,
    opened: Instant,
    address: Address<Terminal>,
}

impl Entry for TerminalRef {
    fn name(&self) -> &str {
        &self.id
    }
}

fn find(agent: &Agent, id: &str) -> Result<Arc<TerminalRef>, ToolError> {
    agent.ctx().entries::<TerminalRef>().named(id).cloned().ok_or_else(|| {
        ToolError::new("NO_SESSION", format!("you have no terminal {id:?}; none outlives a restart. Open a new one"))
    })
}

fn closed(_: Error) -> ToolError {
    ToolError::new("NO_SESSION", "the terminal was closed, with all that ran in it")
}

impl Service {
    async fn limits(&self, agent: &Agent) -> Result<Confinement, ToolError> {
        self.ctx.await_service::<dyn SandboxPolicy>().await?.limits(agent).await
    }

    /// Hands a running shell to an actor in the agent's scope.
    fn adopt(&self, agent: &Agent, id: &str, label: Option<String>, mode: Mode, child: Child) -> Address<Terminal> {
        let screen = Scrollback::new(self.config.scrollback_lines.get(), self.config.scrollback_max_bytes.get());
        // A subagent's terminals end with its work; a person's must be there at their next prompt.
        let pin = agent.parent().is_none().then(|| agent.pin());
        let mut once = Some((id.to_owned(), label, self.ctx.clone(), child, screen, pin));
        agent.ctx().spawn_actor(Spec::new(id.to_owned()).restart(Restart::Temporary), move |ctx: ActorCtx<Terminal>| {
            let once = once.take();
            async move {
                let (id, label, plugin, child, screen, pin) = once.ok_or("a terminal runs only once")?;
                ctx.stop_with(&plugin);
                ctx.register(TerminalRef { id, label, mode, opened: Instant::now(), address: ctx.address().clone() })?;
                Ok(Terminal::start(ctx, child, screen, pin).ok_or("it has no terminal")?)
            }
        })
    }

    fn timeouts(&self, patience: Patience) -> Timeouts {
        let millis = |setting: NonZeroU64| Duration::from_millis(setting.get());
        match patience {
            Patience::Unlimited => Timeouts { silence: Duration::MAX, total: Duration::MAX },
            _ => Timeouts { silence: millis(self.config.idle_silence_ms), total: millis(self.config.timeout_ms) },
        }
    }
}

#[async_trait]
impl Terminals for Service {
    async fn open(&self, agent: &Agent, new: NewTerminal) -> Result<(Opened, Reply), ToolError> {
        let TerminalBash { backend_type, shell_path, shell_args, rows, cols, max_terminals, .. } = &self.config;
        if new.kind != *backend_type {
            return Err(ToolError::new("NO_BACKEND", format!("the only type of terminal is {backend_type:?}")));
        }
        if agent.ctx().entries::<TerminalRef>().len() >= *max_terminals {
            return Err(ToolError::new("TOO_MANY_SESSIONS", format!("you have {max_terminals} terminals; close one")));
        }
        let command = Command::new(shell_path, new.cwd).args(shell_args);
        let mut command = VARIABLES.into_iter().fold(command, |command, (name, value)| command.env(name, value));
        command.terminal = Some(TerminalSize::new(rows.get(), cols.get()));
        let limits = self.limits(agent).await?;
        let mode = limits.mode;
        let child = launch(&self.ctx, agent, command, limits).await?;
        if child.terminal.is_none() {
            return Err(ToolError::new("SPAWN_FAILED", "the subprocess provider has no terminals"));
        }
        // Random, so that an id from before a restart never names another terminal.
        let id = format!("pty-{:.8}", MessageId::random().as_str());
        let address = self.adopt(agent, &id, new.name.clone(), mode, child);

        // Typing nothing waits for the first prompt.
        let timeouts = Timeouts { silence: Duration::MAX, ..self.timeouts(Patience::Brief) };
        let reply =
            address.ask(|reply| Message::Send { text: String::new(), timeouts, reply }).await.map_err(closed)??;
        Ok((Opened::new(id, new.name, address.ask(Message::Status).await.map_err(closed)?), reply))
    }

    async fn send(
        &self,
        agent: &Agent,
        id: &str,
        text: &str,
        patience: Patience,
        cancel: &CancellationToken,
    ) -> Result<Reply, ToolError> {
        let terminal = find(agent, id)?;
        let mode = self.limits(agent).await?.mode;
        if mode < terminal.mode {
            let message =
                format!("this terminal was opened under {}, and the mode is now {mode}; open a new one", terminal.mode);
            return Err(ToolError::new("SANDBOX_CHANGED", message));
        }
        if text.split(['\n', '\r']).any(|line| line.len() > LONGEST_LINE) {
            return Err(ToolError::invalid(format!(
                "a terminal takes lines of up to {LONGEST_LINE} bytes; put this in a file"
            )));
        }
        let timeouts = self.timeouts(patience);
        let sent = terminal.address.ask(|reply| Message::Send { text: text.to_owned(), timeouts, reply });
        let Some(answer) = cancel.run_until_cancelled(sent).await else {
            // It fails only if nothing is left to interrupt.
            let _ = self.signal(agent, id, Signal::Interrupt).await;
            return Err(aborted());
        };
        answer.map_err(closed)?
    }

    async fn read(&self, agent: &Agent, id: &str, offset: usize, count: usize) -> Result<(String, usize), ToolError> {
        find(agent, id)?.address.ask(|reply| Message::Read { offset, count, reply }).await.map_err(closed)
    }

    async fn signal(&self, agent: &Agent, id: &str, signal: Signal) -> Result<(), ToolError> {
        find(agent, id)?.address.ask(|reply| Message::Signal(signal, reply)).await.map_err(closed)?
    }

    async fn list(&self, agent: &Agent) -> Vec<Opened> {
        let mut terminals = agent.ctx().entries::<TerminalRef>().to_vec();
        terminals.sort_by_key(|terminal| terminal.opened);
        let mut opened = Vec::new();
        for terminal in terminals {
            // One that does not answer has just been closed.
            let exit = terminal.address.ask(Message::Status).await;
            opened.extend(exit.map(|exit| Opened::new(terminal.id.clone(), terminal.label.clone(), exit)));
        }
        opened
    }

    async fn close(&self, agent: &Agent, id: &str) -> Result<(), ToolError> {
        find(agent, id)?.address.cell().stop().await;
        Ok(())
    }
}
