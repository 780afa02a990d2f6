//! The provider of the `terminals` seam: bash on a pseudo-terminal, in an actor below its agent's `terminals`.

mod directory;
mod scrollback;
mod terminal;
mod tools;

use std::num::{NonZeroU16, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{ActorCtx, Ctx, Error, Fault, Plugin, Spec, Strategy};
use troupe_messages::agent::Agent;
use troupe_messages::policy::{Confinement, SandboxPolicy};
use troupe_messages::subprocess::{Command, Signal, TerminalSize};
use troupe_messages::terminals::{NewTerminal, Opened, Patience, Reply, Terminals};
use troupe_messages::tools::ToolError;

use self::directory::{Directory, Launched, TerminalRef};
use self::scrollback::Scrollback;
use self::terminal::{Message, PROMPT, Timeouts};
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

/// The agent's terminals. If their directory fails to answer, they have ended with it.
async fn terminals_of(agent: &Agent) -> Vec<TerminalRef> {
    let Some(directory) = agent.ctx().find::<Directory>() else { return Vec::new() };
    directory.ask(directory::Message::List).await.unwrap_or_default()
}

async fn find(agent: &Agent, id: &str) -> Result<TerminalRef, ToolError> {
    terminals_of(agent).await.into_iter().find(|terminal| terminal.id == id).ok_or_else(|| {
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

    /// Hands a running shell to the agent's directory.
    async fn adopt(&self, agent: &Agent, launched: Launched) -> Result<TerminalRef, Error> {
        let plugin = self.ctx.clone();
        let spec = Spec::new("terminals").strategy(Strategy::Pool);
        let directory = agent.ctx().find_or_spawn(spec, move |ctx: ActorCtx<Directory>| {
            ctx.stop_with(&plugin);
            async { Ok(Directory { ctx, terminals: Vec::new() }) }
        });
        directory.ask(|reply| directory::Message::Add(Box::new(launched), reply)).await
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
        if terminals_of(agent).await.len() >= *max_terminals {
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
        let screen = Scrollback::new(self.config.scrollback_lines.get(), self.config.scrollback_max_bytes.get());
        // A subagent's terminals end with its work; a person's must be there at their next prompt.
        let pin = agent.parent().is_none().then(|| agent.pin());
        let launched = Launched { name: new.name, mode, child, screen, pin };
        let TerminalRef { id, name, address, .. } = self.adopt(agent, launched).await.map_err(closed)?;

        // Typing nothing waits for the first prompt.
        let timeouts = Timeouts { silence: Duration::MAX, ..self.timeouts(Patience::Brief) };
        let reply =
            address.ask(|reply| Message::Send { text: String::new(), timeouts, reply }).await.map_err(closed)??;
        Ok((Opened::new(id, name, address.ask(Message::Status).await.map_err(closed)?), reply))
    }

    async fn send(
        &self,
        agent: &Agent,
        id: &str,
        text: &str,
        patience: Patience,
        cancel: &CancellationToken,
    ) -> Result<Reply, ToolError> {
        let terminal = find(agent, id).await?;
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
        find(agent, id).await?.address.ask(|reply| Message::Read { offset, count, reply }).await.map_err(closed)
    }

    async fn signal(&self, agent: &Agent, id: &str, signal: Signal) -> Result<(), ToolError> {
        find(agent, id).await?.address.ask(|reply| Message::Signal(signal, reply)).await.map_err(closed)?
    }

    async fn list(&self, agent: &Agent) -> Vec<Opened> {
        let mut opened = Vec::new();
        for TerminalRef { id, name, address, .. } in terminals_of(agent).await {
            // One that does not answer has just been closed.
            opened.extend(address.ask(Message::Status).await.map(|exit| Opened::new(id, name, exit)));
        }
        opened
    }

    async fn close(&self, agent: &Agent, id: &str) -> Result<(), ToolError> {
        find(agent, id).await?.address.cell().stop().await;
        Ok(())
    }
}
