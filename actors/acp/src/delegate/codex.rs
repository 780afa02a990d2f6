//! The Codex CLI, through `codex exec --json`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::host::Host;
use troupe_messages::llm::{FinishKind, Usage};

use super::link::{Link, text};
use super::{Program, Protocol, Sandbox, grace, state_directory};

/// Delegates to Codex.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Codex {
    /// The name that tools ask for. Default: `codex`.
    provider_name: Option<String>,
    /// A path, or a name on `PATH`. Default: `codex`.
    command: Option<PathBuf>,
    /// Arguments before troupe's own, such as `--model NAME`.
    #[serde(default)]
    args: Vec<String>,
    /// Variables for it. It inherits no key.
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    permission_mode: PermissionMode,
    /// How long it gets between SIGTERM and SIGKILL. Default: 3000.
    dispose_grace_ms: Option<u64>,
}

/// What Codex may do when its parent has full access.
#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum PermissionMode {
    #[default]
    Never,
    ApproveForMe,
    DangerouslyBypassApprovalsAndSandbox,
}

impl Plugin for Codex {
    const NAME: &'static str = "subagent-codex";
    const INJECT: &'static [&'static str] = &[Host::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Program {
            name: self.provider_name.unwrap_or_else(|| "codex".into()),
            command: self.command.unwrap_or_else(|| "codex".into()),
            args: self.args,
            state: state_directory(&*ctx.service::<Host>()?, &self.env, "CODEX_HOME", ".codex").into_iter().collect(),
            env: self.env,
            cwd: None,
            grace: grace(None, self.dispose_grace_ms),
            protocol: Box::new(Exec(self.permission_mode)),
        }
        .register(&ctx)
    }
}

struct Exec(PermissionMode);

#[async_trait]
impl Protocol for Exec {
    fn arguments(&self, sandbox: Sandbox) -> Vec<&'static str> {
        let permission = match (sandbox, self.0) {
            // Its sandbox cannot start inside ours, which holds it and all of its commands.
            (Sandbox::Ours, _) => Some("--sandbox=danger-full-access"),
            (_, PermissionMode::Never) => None,
            (_, PermissionMode::ApproveForMe) => Some("--approve-for-me"),
            (_, PermissionMode::DangerouslyBypassApprovalsAndSandbox) => {
                Some("--dangerously-bypass-approvals-and-sandbox")
            }
        };
        ["exec", "--json", "--ephemeral", "--skip-git-repo-check"].into_iter().chain(permission).chain(["-"]).collect()
    }

    async fn converse(&self, link: &mut Link, task: &str) -> Result<FinishKind, Fault> {
        link.feed(task).await;
        loop {
            let event = link.receive().await?;
            let item = &event["item"];
            match (text(&event["type"]), text(&item["type"])) {
                ("item.completed", "agent_message") => link.say_whole(text(&item["text"])).await,
                ("item.started", "command_execution") => link.did(text(&item["command"])).await?,
                ("item.completed", kind @ ("file_change" | "mcp_tool_call" | "web_search")) => link.did(kind).await?,
                ("turn.failed", _) => return Err(text(&event["error"]["message"]).into()),
                ("turn.completed", _) => {
                    let count = |name: &str| event["usage"][name].as_u64().unwrap_or_default();
                    let cached = count("cached_input_tokens");
                    link.used(Usage::new(
                        count("input_tokens").saturating_sub(cached),
                        count("output_tokens"),
                        cached,
                        0,
                    ))
                    .await;
                    return Ok(FinishKind::Stop);
                }
                _ => {}
            }
        }
    }
}
