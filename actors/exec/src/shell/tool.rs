//! The `bash` tool.

use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::llm::ToolSpec;
use troupe_messages::policy::{Escalation, SandboxPolicy};
use troupe_messages::prompt::Section;
use troupe_messages::subprocess::Subprocess;
use troupe_messages::tools::{Call, Output, Tool, ToolError, schema_of};

use super::running::{Running, Transcript, describe};
use super::{Shell, check_command, elsewhere, environment, launch_error, lost_error, push_line};
use crate::jobs::{Background, JOB_VARIABLE, JobTable, Notice, Opened, Outcome, Status};

const DESCRIPTION: &str = "Run a command in a fresh bash, with no input. Nothing carries over between calls, so use \
    `workdir` and not `cd`. Long output is cut in the middle and saved to a file.";
const GUIDANCE: &str = "A bash result that ends with an exit code is a failure: find its cause before you go on. If the \
    sandbox denies something that the task needs, repeat that call once with sandbox_permissions and a justification. \
    Never look for another way around it.";
/// Linux takes no argument of 128 KiB, so a longer command goes through a pipe.
const LONGEST_ARGUMENT: usize = 100_000;
/// The command ends with a NUL, so that one which is cut short on its way does not run at all.
const READ_FROM_PIPE: &str = r#"IFS= read -r -d '' && eval "$REPLY" </dev/null"#;

/// Gives the model a fresh shell for each call.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub(crate) struct ToolBash {
    /// Whether a command may go on as a job after its call. Default: true.
    enable_run_in_background: bool,
    /// Whether a command that runs out of time becomes a job, instead of being killed. Default: true.
    promote_on_timeout: bool,
}

impl Default for ToolBash {
    fn default() -> Self {
        Self { enable_run_in_background: true, promote_on_timeout: true }
    }
}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// What the command does, in a few words for the user.
    #[serde(rename = "description")]
    #[schemars(required)]
    _description: Option<String>,
    command: String,
    /// How long to wait for it, in milliseconds.
    #[serde(rename = "timeoutMs")]
    timeout_ms: Option<f64>,
    /// Where to run it. Default: the working directory.
    workdir: Option<PathBuf>,
    /// Return a job id at once, and let it run without a time limit.
    run_in_background: Option<bool>,
    #[serde(flatten)]
    escalation: Escalation,
}

impl Plugin for ToolBash {
    const NAME: &'static str = "tool-bash";
    const INJECT: &'static [&'static str] =
        &[Shell::KEY, JobTable::KEY, <dyn Subprocess>::KEY, <dyn SandboxPolicy>::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let mut schema = schema_of::<Arguments>();
        if let Some(properties) = schema["properties"].as_object_mut().filter(|_| !self.enable_run_in_background) {
            properties.shift_remove("run_in_background");
        }
        let bash = Arc::new(Bash {
            config: self,
            shell: ctx.service()?,
            jobs: ctx.service()?,
            subprocess: ctx.service()?,
            policy: ctx.service()?,
            ctx: ctx.clone(),
        });
        ctx.register(Section::new("tool:bash", 105, GUIDANCE).for_tool("bash"))?;
        Ok(ctx
            .register(Tool::untyped(ToolSpec::new("bash", DESCRIPTION, schema), move |call| bash.clone().call(call)))?)
    }
}

struct Bash {
    config: ToolBash,
    shell: Arc<Shell>,
    jobs: Arc<JobTable>,
    subprocess: Arc<dyn Subprocess>,
    policy: Arc<dyn SandboxPolicy>,
    ctx: Ctx,
}

impl Bash {
    async fn call(self: Arc<Self>, call: Call) -> Result<Output, ToolError> {
        let arguments: Arguments = call.parse()?;
        check_command(&arguments.command)?;
        let limit =
            crate::wait_limit("timeoutMs", arguments.timeout_ms, self.shell.timeout_ms, self.shell.max_timeout_ms)?;
        let background = arguments.run_in_background == Some(true);
        if background {
            self.may_go_on(&call)?;
        }
        let cwd: PathBuf =
            call.agent.cwd().join(arguments.workdir.as_deref().unwrap_or(".".as_ref())).components().collect();
        let (job, running) = self.start(&call, &arguments, cwd.clone()).await?;
        let text = match background {
            true => format!("started background job {}", self.continue_as_job(job, running, Notice::OfEnd).await?),
            false => self.wait(&call, &arguments.command, job, running, limit).await?,
        };
        Ok(Output::from(text).with_meta(json!({ "cwd": cwd.to_string_lossy() })))
    }

    fn may_go_on(&self, call: &Call) -> Result<(), ToolError> {
        if !self.config.enable_run_in_background {
            return Err(ToolError::new("INVALID_ARGS", "background jobs are turned off"));
        }
        self.jobs.check_room(&call.agent)
    }

    async fn start(&self, call: &Call, arguments: &Arguments, cwd: PathBuf) -> Result<(Opened, Running), ToolError> {
        let confinement = self.policy.confine(call, &arguments.escalation).await?;
        let command = environment::bash(&self.ctx, &call.agent, cwd.clone(), confinement.clone());
        let command = match arguments.command.as_str() {
            text if text.len() > LONGEST_ARGUMENT => command.args(["-c", READ_FROM_PIPE, "bash"]).interactive(),
            text => command.args(["-c", "--", text, "bash"]),
        };
        let job = Opened::log(call, "bash", &arguments.command).await?;
        let launch = async {
            let mut child = self.subprocess.spawn(command.env(JOB_VARIABLE, job.id())).await.map_err(launch_error)?;
            if let Some(mut stdin) = child.stdin.take() {
                // A shell that cannot be written to has ended, which its status shows.
                let _ = stdin.write_all(&[arguments.command.as_bytes(), b"\0"].concat()).await;
            }
            Ok(child)
        };
        match call.cancel.run_until_cancelled(launch).await.unwrap_or_else(|| Err(crate::aborted())) {
            Ok(child) => Ok((job, Running::new(child, &self.shell, &call.agent, confinement, cwd))),
            Err(error) => {
                job.settle(&Outcome::new(Status::Failed, &error.message)).await;
                Err(error)
            }
        }
    }

    async fn wait(
        &self,
        call: &Call,
        command: &str,
        job: Opened,
        mut running: Running,
        limit: Duration,
    ) -> Result<String, ToolError> {
        let Some(exit) = call.cancel.run_until_cancelled(tokio::time::timeout(limit, running.exit())).await else {
            let detail = format!("{}; tool call aborted", describe(running.stop().await));
            job.settle(&Outcome::new(Status::Killed, detail)).await;
            return Err(crate::aborted());
        };
        let (transcript, waited) = (running.transcript.clone(), limit.as_millis());
        let Ok(status) = exit else {
            if self.config.promote_on_timeout && self.may_go_on(call).is_ok() {
                let note = format!("[still running after {waited}ms, now as background job {}]", job.id());
                let text = render(&transcript, Some(note), None);
                self.continue_as_job(job, running, Notice::OfEnd).await?;
                return Ok(text);
            }
            let status = running.stop().await;
            job.settle(&Outcome::new(Status::Killed, format!("{}; timed out", describe(status)))).await;
            return Ok(render(&transcript, Some(format!("[timed out after {waited}ms]")), Some(status)));
        };
        let mut note = None;
        if !running.ends_soon().await {
            if self.may_go_on(call).is_ok() {
                let note = format!("[what it left running is now background job {}]", job.id());
                let text = render(&transcript, Some(note), Some(status));
                self.continue_as_job(job, running, Notice::OfLoss).await?;
                return Ok(text);
            }
            running.stop().await;
            note = Some("[what it left running was stopped, since no further background job is allowed]".to_owned());
        }
        if let Some(cause) = running.lost() {
            job.settle(&Outcome::new(Status::Failed, &cause)).await;
            return Err(lost_error(transcript.take(false).0, &cause));
        }
        job.settle(&Outcome::new(Status::Completed, describe(status))).await;
        let (mut text, denial) = transcript.take(!status.success());
        let elsewhere = elsewhere::notice(&self.ctx, transcript.confinement(), command, &text, !status.success()).await;
        elsewhere.inspect(|line| push_line(&mut text, line));
        Ok(conclude(text, denial, note, Some(status)))
    }

    async fn continue_as_job(&self, job: Opened, mut running: Running, notice: Notice) -> Result<String, ToolError> {
        let transcript = running.transcript.clone();
        transcript.widen(self.jobs.retain_bytes());
        let read = Box::new(move || {
            let (mut text, denial) = transcript.take(false);
            denial.inspect(|denial| push_line(&mut text, denial));
            text
        });
        let work = Box::new(|kill: tokio_util::sync::CancellationToken| {
            async move {
                let outcome = match kill.run_until_cancelled(running.end()).await {
                    Some(status) => Outcome::new(Status::Completed, describe(status)),
                    None => Outcome::new(Status::Killed, describe(running.stop().await)),
                };
                running.lost().map_or(outcome, |cause| Outcome::new(Status::Failed, cause))
            }
            .boxed()
        });
        self.jobs.adopt(job, Background { read, work, notice }).await
    }
}

/// The output, and after it a line for each thing that the model should know.
fn render(transcript: &Transcript, note: Option<String>, status: Option<ExitStatus>) -> String {
    let (text, denial) = transcript.take(status.is_some_and(|status| !status.success()));
    conclude(text, denial, note, status)
}

fn conclude(mut text: String, denial: Option<String>, note: Option<String>, status: Option<ExitStatus>) -> String {
    let failure = status.filter(|status| !status.success());
    if text.is_empty() {
        text.push_str("(no output)");
    }
    let hint = denial.as_ref().map(|_| {
        let temp =
            if text.contains(" /tmp/") || text.contains("'/tmp/") { "use $TMPDIR in place of /tmp; " } else { "" };
        format!("[{temp}to ask for more, repeat the call with sandbox_permissions and a justification]")
    });
    let failure = failure.map(|status| match status.code() {
        Some(_) => format!("[{}]", describe(status)),
        None => format!("[killed by {}]", describe(status)),
    });
    [denial, hint, note, failure].iter().flatten().for_each(|line| push_line(&mut text, line));
    text
}
