//! Where an agent's relative paths start: a line of runtime context, and a tool that changes it.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::agent::WorkingDirectory;
use troupe_messages::content::{Message, Source};
use troupe_messages::machine::Machine;
use troupe_messages::policy::SandboxPolicy;
use troupe_messages::prompt::Context;
use troupe_messages::tools::{Call, Output, Tool, ToolError};

/// Tells the model its working directory.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct DirectoryContext {}

impl Plugin for DirectoryContext {
    const NAME: &'static str = "working-directory";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.register(Context::new("working-directory:current", |agent| {
            Some(format!("Working directory: {:?}.", agent.cwd()))
        }))?)
    }
}

/// The `working_directory` tool.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ToolWorkingDirectory {}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// The directory to change to. Leave it out to only look.
    cd: Option<PathBuf>,
}

impl Plugin for ToolWorkingDirectory {
    const NAME: &'static str = "tool-working-directory";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let description =
            "Show or change the directory where relative paths and new shells start. The sandbox does not move.";
        Ok(ctx.register(Tool::new("working_directory", description, change))?)
    }
}

async fn change(Arguments { cd }: Arguments, call: Call) -> Result<Output, ToolError> {
    let before = call.agent.cwd();
    let Some(target) = cd.map(|cd| before.join(cd)) else { return Ok(before.display().to_string().into()) };
    let limits = call.ctx.await_service::<dyn SandboxPolicy>().await?.limits(&call.agent).await?;
    let cwd = limits.find_directory(&*Machine::of(&call.ctx)?.disk, &target).await;
    let cwd =
        cwd.map_err(|error| ToolError::new("FS_NOT_FOUND", format!("cannot enter {}: {error}", target.display())))?;
    if !limits.may_read(&cwd) {
        return Err(ToolError::new("FS_SANDBOX_DENIED", format!("{} is hidden from agents", cwd.display())));
    }
    let output = Output::from(cwd.display().to_string());
    if cwd == before {
        return Ok(output);
    }
    let notice = Message::notice(Source::new("working-directory"), format!("The working directory is now {cwd:?}."));
    call.agent.session().append(WorkingDirectory::new(cwd)).await?;
    Ok(output.with_context(notice))
}
