//! A policy plugin, configured by a patch: it denies some commands, and has a person approve others.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use troupe::kernel::Next;
use troupe::messages::policy::Verdict;
use troupe::messages::tools::{Permission, PreExecute};
use troupe::testing::{self, Reply, ScriptedModel};
use troupe::{Ctx, Fault, Plugin};

/// House rules for shell commands. Matching text guides a model; only the sandbox confines one.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct HouseRules {
    deny: Vec<String>,
    ask: Vec<String>,
}

impl HouseRules {
    fn judge(&self, command: &str) -> Option<Permission> {
        let mentioned = |words: &[String]| words.iter().find(|word| command.contains(*word)).cloned();
        let denied = mentioned(&self.deny).map(|word| Permission::Deny(format!("`{word}` is against house rules")));
        denied.or_else(|| mentioned(&self.ask).map(|word| Permission::Ask(format!("the command mentions `{word}`"))))
    }
}

impl Plugin for HouseRules {
    const NAME: &'static str = "house-rules";
    // If this plugin is down or slow, calls are denied.
    const POLICY: bool = true;

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.around(move |event: PreExecute, next: Next<PreExecute>| {
            let own = event.call.arguments["command"].as_str().and_then(|command| self.judge(command));
            async move {
                // Later policies still have their say, and a denial by any of them stands.
                Ok(match next.run(event).await? {
                    denial @ Permission::Deny(_) => denial,
                    others => own.unwrap_or(others),
                })
            }
        });
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let bash = |command| Reply::call("bash", json!({"command": command, "description": "Make a file"}));
    let model = ScriptedModel::new([bash("touch production"), bash("touch staging"), Reply::say("Staging only.")]);
    let scratch = tempfile::tempdir()?;
    let troupe = testing::builder(scratch.path(), model)
        .define::<HouseRules>()
        .patch("- insert: [{name: house-rules, config: {deny: [production], ask: [staging]}}]")
        .on_approval(|request| async move {
            println!("approving {}, since {}", request.call.name(), request.reason);
            Verdict::AllowedOnce
        })
        .start()
        .await?;
    println!("{}", troupe.agent().create().await?.ask("Mark both as deployed.").await?);
    troupe.shutdown().await;

    assert!(scratch.path().join("staging").exists() && !scratch.path().join("production").exists());
    Ok(())
}
