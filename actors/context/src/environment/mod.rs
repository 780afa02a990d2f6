//! The date, the platform and the state of git, at the end of the runtime context.
//!
//! There a change is appended to the conversation, and so costs the provider's cache nothing.

mod git;

use std::env::consts::{ARCH, OS};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_kernel::{Address, Ctx, Fault, Next, Plugin};
use troupe_messages::agent::Agent;
use troupe_messages::log::Record;
use troupe_messages::prompt::{Assembly, ENVIRONMENT_HEADING};
use troupe_messages::tools::Tool;

use self::git::Git;

/// Tells the model the date, the platform and the state of git.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Environment {
    /// Whether to run `git status` at the start of each turn. Default: true.
    git: Option<bool>,
}

/// What git said when a turn started, if that is not what it said before.
#[derive(Serialize, Deserialize)]
struct GitStatus {
    /// Absent outside a repository.
    text: Option<String>,
}

impl Record for GitStatus {
    const TYPE: &'static str = "git/status";
}

impl Plugin for Environment {
    const NAME: &'static str = "environment";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let git = (self.git != Some(false)).then(|| Git::start(&ctx));
        // Outermost, so that it sees whether a persona has done away with the context.
        ctx.first().optional().around(move |assembly: Assembly, next: Next<Assembly>| {
            let git = git.clone();
            async move {
                let mut assembly = next.run(assembly).await?;
                if assembly.context.is_empty() {
                    return Ok(assembly);
                }
                let today = chrono::Local::now().date_naive();
                assembly.context += &format!("{ENVIRONMENT_HEADING}{today}. Platform: {OS}, {ARCH}.");
                if let Some(git) = git
                    && let Some(status) = git_status(&git, &assembly.agent).await?
                {
                    assembly.context += &format!("\n\n`git status --short --branch` before this turn:\n{status}");
                }
                Ok(assembly)
            }
        });
        Ok(())
    }
}

/// It holds for a whole turn, since the agent's own changes are no news to it.
async fn git_status(git: &Address<Git>, agent: &Agent) -> Result<Option<String>, Fault> {
    let session = agent.session();
    let logged = session.state().latest::<GitStatus>().and_then(|status| status.text);
    if session.state().at.step > 0 {
        return Ok(logged);
    }
    // Without a shell an agent cannot use git, and is meant to start no process.
    let has_shell = agent.ctx().entries::<Tool>().named("bash").is_some();
    let text = if has_shell { Box::pin(git::status(git, agent)).await } else { None };
    if text != logged {
        session.append(GitStatus { text: text.clone() }).await?;
    }
    Ok(text)
}
