//! A `bash` tool whose directory, variables and background processes last from call to call.

use std::num::{NonZeroU64, NonZeroUsize};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use memchr::memmem;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::Mutex;
use tokio::time::timeout;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::agent::Guard;
use troupe_messages::ids::MessageId;
use troupe_messages::policy::{Confinement, Escalation, SandboxPolicy};
use troupe_messages::subprocess::{Child, Subprocess};
use troupe_messages::tools::{Call, Tool, ToolError};

use super::capture::{Capture, READ_BYTES};
use super::running::describe;
use super::{Shell, check_command, denial, elsewhere, environment, launch_error, lost_error, push_line};
use crate::per_agent::PerAgent;

/// The time between SIGTERM and SIGKILL when a shell is closed.
const GRACE: Duration = Duration::from_secs(1);
const FRESH: &str = "[The next command starts in a new shell]";

/// Gives each agent one shell that lasts.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub(crate) struct ToolBashPersistent {
    /// How long a command may take before its shell is closed. Default: 300,000.
    timeout_ms: NonZeroU64,
    /// How many bytes of output the model sees. Default: 16,000.
    max_output_chars: NonZeroUsize,
    /// What the model is told about the tool.
    description: String,
    /// Has no effect: the shell runs on pipes.
    #[serde(rename = "backendType")]
    _backend_type: Option<String>,
}

impl Default for ToolBashPersistent {
    fn default() -> Self {
        Self {
            timeout_ms: const { NonZeroU64::new(300_000).unwrap() },
            max_output_chars: const { NonZeroUsize::new(16_000).unwrap() },
            description:
                "Run a command in a bash shell that lasts: its directory and variables carry over to the next \
                call. Commands get no input. Put long-running ones in the background with `&`."
                    .to_owned(),
            _backend_type: None,
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    command: String,
}

impl Plugin for ToolBashPersistent {
    const NAME: &'static str = "tool-bash-persistent";
    const INJECT: &'static [&'static str] = &[<dyn Subprocess>::KEY, <dyn SandboxPolicy>::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let description = self.description.clone();
        let shells = Arc::new(Shells {
            config: self,
            subprocess: ctx.service()?,
            policy: ctx.service()?,
            ctx: ctx.clone(),
            idle: PerAgent::default(),
        });
        let tool =
            Tool::new("bash", &description, move |Arguments { command }, call| shells.clone().call(command, call));
        Ok(ctx.register(tool)?)
    }
}

struct Shells {
    config: ToolBashPersistent,
    subprocess: Arc<dyn Subprocess>,
    policy: Arc<dyn SandboxPolicy>,
    ctx: Ctx,
    /// A call takes its shell out, so that however the call ends, none is left in mid-command.
    idle: PerAgent<Mutex<Option<Session>>>,
}

impl Shells {
    async fn call(self: Arc<Self>, command: String, call: Call) -> Result<String, ToolError> {
        check_command(&command)?;
        let confinement = self.policy.confine(&call, &Escalation::default()).await?;
        let slot = self.idle.get_or_default(&call.agent);
        let mut slot = slot.lock().await;
        let mut text = String::new();
        let mut session = match slot.take() {
            Some(session) if session.child.tree.lost().is_some() => {
                text.push_str("[The link to the remote host was lost, so this is a new shell]\n");
                self.open(&call, confinement.clone()).await?
            }
            // A running shell cannot be confined anew.
            Some(session) if session.confinement == confinement => session,
            outdated => {
                if outdated.is_some() {
                    text.push_str("[The sandbox mode has changed, so this is a new shell]\n");
                }
                drop(outdated);
                call.cancel
                    .run_until_cancelled(self.open(&call, confinement.clone()))
                    .await
                    .ok_or_else(crate::aborted)??
            }
        };

        let mut capture =
            Capture::new(&call.agent, "bash", self.config.max_output_chars.get(), Shell::default().max_spill_bytes);
        let limit = Duration::from_millis(self.config.timeout_ms.get());
        let ending = call.cancel.run_until_cancelled(timeout(limit, session.run(&command, &mut capture))).await;
        let failed = !matches!(ending, Some(Ok(Ending::Finished(0))));
        let lost = session.child.tree.lost().filter(|_| !matches!(ending, Some(Ok(Ending::Finished(_)))));
        let last_line = if let Some(Ok(Ending::Finished(code))) = ending {
            *slot = Some(session);
            format!("[Command finished with exit code {code}]")
        } else {
            session.close(&mut capture).await;
            match ending.ok_or_else(crate::aborted)? {
                Ok(Ending::ShellExited(status)) => format!("[The shell ended with {}]\n{FRESH}", describe(status)),
                _ => format!("[timed out after {}ms]\n{FRESH}", limit.as_millis()),
            }
        };
        capture.end().await;
        text += &capture.captured.lock().take();
        if let Some(cause) = lost {
            return Err(lost_error(text, &cause));
        }
        if let Some(denial) = failed.then(|| denial::notice(&text, &confinement, &call.agent.cwd())).flatten() {
            push_line(&mut text, &denial);
        }
        if let Some(elsewhere) = elsewhere::notice(&self.ctx, &confinement, &command, &text, failed).await {
            push_line(&mut text, &elsewhere);
        }
        push_line(&mut text, &last_line);
        Ok(text)
    }

    async fn open(&self, call: &Call, confinement: Confinement) -> Result<Session, ToolError> {
        let command = environment::bash(&self.ctx, &call.agent, call.agent.cwd(), confinement.clone());
        let child = self.subprocess.spawn(command.args(["--noprofile", "--norc", "-s"]).interactive()).await;
        let mut session = Session {
            child: child.map_err(launch_error)?,
            confinement,
            marker: format!("\n{}:", MessageId::random()),
            unread: Vec::new(),
            // A subagent's shell ends with its work; a person's must be there at their next prompt.
            _pin: call.agent.parent().is_none().then(|| call.agent.pin()),
        };
        // Descriptor 113 is our way out, whatever a command does to 1 and 2.
        session.send("exec 113>&1 2>/dev/null\n").await;
        Ok(session)
    }
}

enum Ending {
    Finished(u8),
    ShellExited(ExitStatus),
}

/// One running shell.
struct Session {
    child: Child,
    confinement: Confinement,
    /// Ends each command's output, followed by three digits: the exit code.
    marker: String,
    /// Output that may be the start of a marker, or that came after one.
    unread: Vec<u8>,
    _pin: Option<Guard>,
}

impl Session {
    /// A shell that cannot be written to has ended, which the next read shows.
    async fn send(&mut self, text: &str) {
        if let Some(stdin) = &mut self.child.stdin {
            let _ = stdin.write_all(text.as_bytes()).await;
        }
    }

    async fn run(&mut self, command: &str, capture: &mut Capture) -> Ending {
        // Inside quotes and `eval`, an unclosed quote or here-document cannot swallow the marker.
        let (quoted, marker) = (command.replace('\'', r"'\''"), &self.marker);
        let line = format!(
            "builtin eval -- '{quoted}' </dev/null >&113 2>&1 113>&-; builtin printf '{marker}%03d' $? >&113\n"
        );
        self.send(&line).await;
        loop {
            if let Some(code) = self.scan(capture).await {
                return Ending::Finished(code);
            }
            self.unread.reserve(READ_BYTES);
            tokio::select! {
                Ok(1..) = self.child.stdout.read_buf(&mut self.unread) => {}
                status = self.child.tree.exit() => return Ending::ShellExited(status),
            }
        }
    }

    /// Passes on the output up to the marker, and gives the exit code if the marker has come.
    async fn scan(&mut self, capture: &mut Capture) -> Option<u8> {
        let length = self.marker.len() + 3;
        let found = memmem::find(&self.unread, self.marker.as_bytes()).filter(|at| at + length <= self.unread.len());
        let output: Vec<_> = self.unread.drain(..found.unwrap_or(self.unread.len().saturating_sub(length))).collect();
        capture.push(&output).await;
        found?;
        let digits: String = self.unread.drain(..length).skip(self.marker.len()).map(char::from).collect();
        self.unread.shrink_to_fit();
        digits.parse().ok()
    }

    /// Ends the shell and all that it started, and collects what they last printed.
    async fn close(mut self, capture: &mut Capture) {
        self.child.tree.terminate(GRACE).await;
        let _ = timeout(GRACE, self.child.stdout.read_to_end(&mut self.unread)).await;
        if self.scan(capture).await.is_none() {
            capture.push(&self.unread).await;
        }
    }
}
