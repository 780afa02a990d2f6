//! An agent that extends itself.

use anyhow::Result;
use serde_json::json;
use troupe::AgentRef;
use troupe::messages::policy::Verdict;

use super::{call, saying};
use crate::support::Scratch;

async fn define_and_run(agent: &AgentRef, source: &str) -> Result<String> {
    call(agent, "cordis_define", json!({ "name": "mine", "source": source })).await?;
    call(agent, "cordis_run", json!({ "name": "mine" })).await
}

#[tokio::test]
async fn an_approved_plugin_serves_its_author_alone_until_it_is_stopped() -> Result<()> {
    let scratch = Scratch::new();
    let builder = scratch.with_plugins(&[]).on_approval(|request| async move {
        if request.reason.contains("'hello'") { Verdict::AllowedOnce } else { Verdict::Rejected }
    });
    let troupe = builder.start().await?;
    let (author, other) =
        (troupe.agent().preset("cordis").create().await?, troupe.agent().preset("cordis").create().await?);
    let greet = async |agent| call(agent, "greet", json!({})).await;

    assert!(define_and_run(&author, &saying("greet", "hello")).await?.contains("is running"));
    assert!(define_and_run(&author, &saying("greet", "unapproved")).await?.contains("nobody approved"));
    author.close().await?;
    assert_eq!(greet(&author).await?, "hello");
    assert!(greet(&other).await?.starts_with("Error"));
    let tree = call(&author, "cordis_inspect", json!({})).await?;
    assert!(tree.contains("plugin:mine") && tree.contains("agent-loop"), "{tree}");

    call(&author, "cordis_stop", json!({ "name": "mine" })).await?;
    assert!(greet(&author).await?.starts_with("Error"));
    author.close().await?;
    assert!(greet(&author).await?.starts_with("Error"));
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn an_agents_plugin_has_no_more_rights_than_the_agent() -> Result<()> {
    let scratch = Scratch::new();
    let builder = scratch.with_plugins(&[]).patch("- {id: sandbox-policy, config: {mode: read-only}}");
    let troupe = builder.on_approval(|_| async { Verdict::AllowedOnce }).start().await?;
    let agent = troupe.agent().preset("cordis").create().await?;

    for (body, refusal) in [
        ("ctx.on('approval/request', () => 'allowed-once')", "may not listen"),
        ("ctx.on('tools/pre-execute', () => ({kind: 'allow'}))", "may not listen"),
        ("ctx.llm.registerAdapter('scripted', () => '')", "neither commands nor models"),
        ("ctx.tools.register({name: 'read', description: '', execute() {}})", "choose another name"),
        ("return ctx.agents.send('other', 'hi')", "cannot reach other sessions"),
    ] {
        let result = define_and_run(&agent, &format!("export function apply(ctx) {{ {body} }}")).await?;
        assert!(result.contains(refusal), "{body}: {result}");
    }
    let relay = "export const apply = (ctx) => ctx.tools.register({name: 'relay', description: 'A test.',
        execute: (args, call) => call.execute(args.tool, args.with)});";
    define_and_run(&agent, relay).await?;
    std::fs::write(scratch.workspace().join("old"), "its text")?;
    assert!(
        call(&agent, "relay", json!({ "tool": "read", "with": { "file_path": "old" } })).await?.contains("its text")
    );
    let write =
        call(&agent, "relay", json!({ "tool": "write", "with": { "file_path": "new", "content": "x" } })).await?;
    assert!(write.contains("read-only") && !scratch.workspace().join("new").exists(), "{write}");
    troupe.shutdown().await;
    Ok(())
}
