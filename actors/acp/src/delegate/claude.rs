//! Claude Code, through `claude --print` with a stream of JSON.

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

/// Delegates to Claude Code.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct ClaudeCode {
    /// The name that tools ask for. Default: `claude-code`.
    provider_name: Option<String>,
    /// A path, or a name on `PATH`. Default: `claude`.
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

/// What Claude Code does without asking. Nobody is there to ask, so the rest is denied.
#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
enum PermissionMode {
    #[default]
    DontAsk,
    AcceptEdits,
    Auto,
    Plan,
    BypassPermissions,
}

impl Plugin for ClaudeCode {
    const NAME: &'static str = "subagent-claude-code";
    const INJECT: &'static [&'static str] = &[Host::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let state = state_directory(&*ctx.service::<Host>()?, &self.env, "CLAUDE_CONFIG_DIR", ".claude");
        Program {
            name: self.provider_name.unwrap_or_else(|| "claude-code".into()),
            command: self.command.unwrap_or_else(|| "claude".into()),
            args: self.args,
            env: self.env,
            cwd: None,
            state: state.into_iter().collect(),
            grace: grace(None, self.dispose_grace_ms),
            protocol: Box::new(Print(self.permission_mode)),
        }
        .register(&ctx)
    }
}

struct Print(PermissionMode);

#[async_trait]
impl Protocol for Print {
    fn arguments(&self, _: Sandbox) -> Vec<&'static str> {
        let mode = match self.0 {
            PermissionMode::DontAsk => "dontAsk",
            PermissionMode::AcceptEdits => "acceptEdits",
            PermissionMode::Auto => "auto",
            PermissionMode::Plan => "plan",
            PermissionMode::BypassPermissions => "bypassPermissions",
        };
        vec![
            "--print",
            "--output-format=stream-json",
            "--verbose",
            "--no-session-persistence",
            "--permission-mode",
            mode,
        ]
    }

    async fn converse(&self, link: &mut Link, task: &str) -> Result<FinishKind, Fault> {
        link.feed(task).await;
        loop {
            let event = link.receive().await?;
            match text(&event["type"]) {
                // The others come from subagents of its own.
                "assistant" if event["parent_tool_use_id"].is_null() => {
                    for block in event["message"]["content"].as_array().into_iter().flatten() {
                        match text(&block["type"]) {
                            "text" => link.say_whole(text(&block["text"])).await,
                            "tool_use" => link.did(text(&block["name"])).await?,
                            _ => {}
                        }
                    }
                }
                "result" => {
                    let kinds = ["input", "output", "cache_read_input", "cache_creation_input"];
                    let [input, output, read, written] =
                        kinds.map(|kind| event["usage"][format!("{kind}_tokens")].as_u64().unwrap_or_default());
                    link.used(Usage::new(input, output, read, written)).await;
                    return match (text(&event["subtype"]), event["is_error"] == true) {
                        ("success", false) if event["stop_reason"] == "max_tokens" => Ok(FinishKind::MaxTokens),
                        ("success", false) => Ok(FinishKind::Stop),
                        ("success", true) => Err(text(&event["result"]).into()),
                        (other, _) => Err(format!("it stopped with `{other}`: {}", event["errors"]).into()),
                    };
                }
                _ => {}
            }
        }
    }
}
