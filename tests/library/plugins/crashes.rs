//! Each actor that holds state for plugins, MCP servers and hooks, crashed in the middle of its work.

use std::sync::Arc;

use anyhow::{Context, Result};
use serde_json::json;
use tokio::sync::{Notify, mpsc};
use troupe::kernel::{Cell, Next, State};
use troupe::messages::agent::PreStep;
use troupe::messages::host::Reloaded;
use troupe::messages::policy::Verdict;
use troupe::messages::tools::PreExecute;
use troupe::{Builder, Troupe};
use troupe_protocols::TrustStore;

use super::{call, eventually, restarted, saying};
use crate::support::Scratch;

const MCP_SERVER: &str = include_str!("../../cli/protocols/server.py");

fn actor(troupe: &Troupe, path: &str) -> Result<Cell> {
    troupe.ctx().cell().find(path).with_context(|| format!("no actor `{path}`"))
}

/// Crashes the actor as each turn begins: the step has been assembled, and its calls are still to come.
fn crashing_in_each_turn(builder: Builder, path: &'static str) -> Builder {
    builder.setup("crash", move |ctx| {
        let root = ctx.cell().root();
        ctx.around(move |step: PreStep, next: Next<PreStep>| {
            if let Some(cell) = root.find(path).filter(|_| step.at.step == 1) {
                cell.crash("a test");
            }
            async move { next.run(step).await }
        });
        Ok(())
    })
}

impl Scratch {
    fn with_mcp_server(&self, idle_ms: u32) -> Builder {
        let server = self.save("server.py", MCP_SERVER);
        self.save("mcp.json", &json!({ "s": { "command": "python3", "args": [server] } }).to_string());
        self.with_plugins(&[]).patch(format!("- {{id: mcp, config: {{startupWaitMs: 60000, idleMs: {idle_ms}}}}}"))
    }

    fn server_events(&self, event: &str) -> usize {
        let events = std::fs::read_to_string(self.workspace().join("events")).unwrap_or_default();
        events.lines().filter(|line| *line == event).count()
    }

    /// A trusted project whose hook denies every `write`.
    fn with_project_guard(&self) -> Result<Builder> {
        let hooks = json!({ "PreToolUse": [{ "matcher": "Write", "hooks": [{ "command": "exit 2" }] }] });
        std::fs::create_dir(self.workspace().join(".claude"))?;
        std::fs::write(self.workspace().join(".claude/settings.json"), json!({ "hooks": hooks }).to_string())?;
        TrustStore::new(self.home()).grant(&self.workspace()).map_err(anyhow::Error::from_boxed)?;
        Ok(self.with_plugins(&[]))
    }
}

#[tokio::test]
async fn an_agent_without_servers_or_hooks_starts_no_actor_for_them() -> Result<()> {
    let scratch = Scratch::new();
    let troupe = scratch.with_plugins(&[]).start().await?;
    troupe.agent().create().await?.ask("hello").await?;

    for path in ["mcp-tools", "project-hooks"] {
        assert!(actor(&troupe, path).is_err(), "{path}");
    }
    assert!(actor(&troupe, "mcp/pool")?.children().is_empty());
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_crash_of_the_mcp_pool_or_a_connection_fails_the_call_and_the_next_one_reconnects() -> Result<()> {
    let scratch = Scratch::new();
    let troupe = scratch.with_mcp_server(600_000).start().await?;
    let agent = troupe.agent().create().await?;

    for (path, round) in ["mcp/pool", "mcp/pool/mcp:s", "mcp"].into_iter().zip(1..) {
        let (result, crashed) = tokio::join!(call(&agent, "mcp__s__hang", json!({})), async {
            eventually("the call reaches the server", || scratch.server_events("call hang") == round).await;
            actor(&troupe, path).map(|cell| cell.crash("a test"))
        });
        crashed?;
        let result = result?;
        assert!(result.contains("the outcome is unknown"), "{path}: {result}");
        assert_eq!(call(&agent, "mcp__s__echo", json!({})).await?, "echo {}", "{path}");
        assert_eq!((scratch.server_events("initialize"), scratch.server_events("call hang")), (round + 1, round));
    }
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn mcp_tools_come_back_within_the_step_and_their_server_ends_after_its_last_agent() -> Result<()> {
    let scratch = Scratch::new();
    let troupe = crashing_in_each_turn(scratch.with_mcp_server(0), "mcp-tools").start().await?;
    let agent = troupe.agent().create().await?;
    let other = troupe.agent().create().await?;
    let loaded = other.load().await?.pin();

    assert_eq!(call(&agent, "mcp__s__echo", json!({})).await?, "echo {}");
    assert_eq!(actor(&troupe, "mcp-tools")?.status().restarts, 1);

    let connection = actor(&troupe, "mcp:s")?;
    agent.close().await?;
    assert_eq!(call(&other, "mcp__s__echo", json!({})).await?, "echo {}");
    assert_eq!(scratch.server_events("initialize"), 1);
    drop(loaded);
    other.close().await?;
    assert_eq!(connection.finished().await.state, State::Stopped);
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_crash_of_a_plugins_connection_fails_its_calls_and_restarts_the_plugin() -> Result<()> {
    let python = "import pathlib, time\nfrom troupe_plugin import Plugin\nplugin = Plugin()\n@plugin.tool()\n\
        def wait(seconds: int):\n  pathlib.Path('called').touch()\n  time.sleep(seconds)\n  return 'done'\nplugin.run()\n";
    let scratch = Scratch::new();
    let troupe = scratch.with_plugins(&[("slow.py", python)]).start().await?;
    let agent = troupe.agent().create().await?;
    let connection = actor(&troupe, "slow.py/connection")?;

    let (result, ()) = tokio::join!(call(&agent, "wait", json!({ "seconds": 600 })), async {
        eventually("the call reaches the plugin", || scratch.home().join("called").exists()).await;
        connection.crash("a test");
    });

    assert!(result?.contains("a test. The outcome is unknown"));
    assert_eq!(restarted(&troupe, "slow.py", 1).await, "its connection ended: a test");
    assert_eq!(call(&agent, "wait", json!({ "seconds": 0 })).await?, "done");
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_crash_of_the_loader_fails_that_reload_and_the_next_one_works() -> Result<()> {
    let scratch = Scratch::new();
    let (reloading, mut reloads) = mpsc::unbounded_channel();
    let resume = Arc::new(Notify::new());
    let gate = resume.clone();
    let builder = scratch.with_plugins(&[("a.js", &saying("a", "one"))]).setup("hold", move |ctx| {
        let reloading = reloading.clone();
        let gate = gate.clone();
        ctx.on_parallel(move |_: Arc<Reloaded>| {
            let _ = reloading.send(());
            let gate = gate.clone();
            let finished = reloading.clone();
            async move {
                gate.notified().await;
                let _ = finished.send(());
                Ok(())
            }
        });
        Ok(())
    });
    let troupe = builder.start().await?;
    let loader = actor(&troupe, "loader")?;

    scratch.save("a.js", &saying("a", "two"));
    let (interrupted, ()) = tokio::join!(troupe.reload(), async {
        reloads.recv().await;
        loader.crash("a test");
    });
    assert!(interrupted.is_err_and(|error| error.to_string().contains("`loader` stopped before it replied")));
    // What had begun is finished all the same.
    resume.notify_one();
    tokio::time::timeout(std::time::Duration::from_secs(30), reloads.recv()).await?;

    scratch.save("a.js", &saying("a", "three"));
    let (changed, ()) = tokio::join!(troupe.reload(), async {
        reloads.recv().await;
        resume.notify_one();
    });
    assert_eq!(changed?, ["a.js"]);
    assert_eq!(call(&troupe.agent().create().await?, "a", json!({})).await?, "three");
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn an_agents_own_guard_holds_through_a_crash_and_goes_when_it_is_stopped() -> Result<()> {
    let scratch = Scratch::new();
    let troupe = scratch.with_plugins(&[]).on_approval(|_| async { Verdict::AllowedOnce }).start().await?;
    let agent = troupe.agent().preset("cordis").create().await?;
    let source = "export const apply = (ctx) => ctx.tools.guard(() => 'no globs', {tools: ['glob']});";
    call(&agent, "cordis_define", json!({ "name": "mine", "source": source })).await?;
    call(&agent, "cordis_run", json!({ "name": "mine" })).await?;
    let plugin = actor(&troupe, "plugin:mine")?;
    crash_at_the_next_call(&troupe, plugin.clone());

    assert!(call(&agent, "glob", json!({ "pattern": "*" })).await?.starts_with("Error"));
    assert_eq!(call(&agent, "glob", json!({ "pattern": "*" })).await?, "Error: no globs");
    assert_eq!(plugin.status().restarts, 1);
    assert_eq!(call(&agent, "cordis_stop", json!({ "name": "mine" })).await?, "Stopped `mine`.");
    assert!(!call(&agent, "glob", json!({ "pattern": "*" })).await?.starts_with("Error"));
    troupe.shutdown().await;
    Ok(())
}

/// Crashes `cell` once a call has passed `tools/pre-execute`, and lets the call go on while the cell is down.
fn crash_at_the_next_call(troupe: &Troupe, cell: Cell) {
    troupe.ctx().first().around(move |call: PreExecute, next: Next<PreExecute>| {
        let cell = cell.clone();
        async move {
            let permission = next.run(call).await;
            if cell.status().fault.is_none() {
                cell.crash("a test");
                cell.wait_for(|status| status.fault.is_some()).await;
            }
            permission
        }
    });
}

#[tokio::test]
async fn no_call_gets_past_a_hook_while_its_actors_or_the_agents_scope_restarts() -> Result<()> {
    for path in ["hooks", "trust", "project-hooks", "scope"] {
        let scratch = Scratch::new();
        let troupe = scratch.with_project_guard()?.start().await?;
        let agent = troupe.agent().create().await?;
        crash_at_the_next_call(&troupe, actor(&troupe, path)?);
        let write = json!({ "file_path": "file", "content": "x" });

        assert!(call(&agent, "write", write.clone()).await?.starts_with("Error"), "{path}");
        assert_eq!(call(&agent, "write", write).await?, "Error: blocked by a PreToolUse hook", "{path}");
        assert!(!scratch.workspace().join("file").exists(), "{path}");
        assert_eq!(actor(&troupe, path)?.status().restarts, 1, "{path}");
        troupe.shutdown().await;
    }
    Ok(())
}

#[tokio::test]
async fn a_guard_whose_file_was_emptied_still_denies_after_a_restart_or_a_reload() -> Result<()> {
    for path in ["project-hooks", "hooks", "scope"] {
        let scratch = Scratch::new();
        let troupe = scratch.with_project_guard()?.start().await?;
        let agent = troupe.agent().create().await?;
        std::fs::write(scratch.workspace().join(".claude/settings.json"), "{}")?;
        crash_at_the_next_call(&troupe, actor(&troupe, path)?);
        let write = async || call(&agent, "write", json!({ "file_path": "file", "content": "x" })).await;

        assert!(write().await?.starts_with("Error"), "{path}");
        assert!(write().await?.contains("has changed since the folder was trusted"), "{path}");
        agent.close().await?;
        assert!(write().await?.contains("has changed since the folder was trusted"), "{path}");
        assert!(!scratch.workspace().join("file").exists(), "{path}");
        troupe.shutdown().await;
    }
    Ok(())
}
