//! The Codex CLI, through `codex exec --json`.

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::host::Host;
use troupe_messages::llm::{FinishKind, Usage};

use super::link::{Link, text};
use super::{Product, Protocol, Sandbox};

pub(crate) type Codex = Product<PermissionMode>;

/// What Codex may do when its parent has full access.
#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum PermissionMode {
    #[default]
    Never,
    ApproveForMe,
    DangerouslyBypassApprovalsAndSandbox,
}

impl Plugin for Codex {
    const NAME: &'static str = "subagent-codex";
    const INJECT: &'static [&'static str] = &[Host::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        self.register(&ctx, "codex", "codex", ("CODEX_HOME", ".codex"))
    }
}

#[async_trait]
impl Protocol for PermissionMode {
    fn arguments(&self, sandbox: Sandbox) -> Vec<&'static str> {
        let permission = match (sandbox, self) {
            // Its sandbox cannot start inside ours, which holds it and all of its commands.
            (Sandbox::Ours, _) => Some("--sandbox=danger-full-access"),
            (_, Self::Never) => None,
            (_, Self::ApproveForMe) => Some("--approve-for-me"),
            (_, Self::DangerouslyBypassApprovalsAndSandbox) => Some("--dangerously-bypass-approvals-and-sandbox"),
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
