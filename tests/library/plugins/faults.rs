//! Plugins that crash, spin and flood.

use std::time::Duration;

use anyhow::Result;
use futures::{FutureExt, StreamExt};
use serde_json::json;
use troupe::Troupe;
use troupe::messages::tools::Tool;

use super::{call, restarted, row};
use crate::support::Scratch;

const PYTHON: &str = r#"
import os, sys
from troupe_plugin import Plugin

plugin = Plugin()

@plugin.tool()
def misbehave(how: str) -> str:
    while how != "not":
        if how == "crash": os._exit(3)
        if how == "log": print("noise" * 100)
        if how == "messages": plugin._send({"id": 0, "result": None})
        if how == "line": plugin._output.write(b"x" * 2**20)
    return "fine"

@plugin.tool(timeout_ms=300)
def spin() -> None:
    while True: pass

plugin.run()
"#;

const SCRIPT: &str = r"
export const apply = (ctx) => ctx.tools.register({name: 'misbehave', description: 'A test.', execute({how}) {
  const hoard = [];
  while (how !== 'not') {
    if (how === 'promise') new Promise(() => { for (;;); });
    if (how === 'memory') hoard.push(new ArrayBuffer(2 ** 20));
  }
  return 'fine';
}});";

/// Makes the row fail in each way, while another session works on.
async fn survives(scratch: &Scratch, troupe: Troupe, id: &str, faults: &[(&str, &str, &str)]) -> Result<()> {
    std::fs::write(scratch.workspace().join("file"), "its text")?;
    let (victim, bystander) = (troupe.agent().create().await?, troupe.agent().create().await?);
    for ((tool, how, cause), times) in faults.iter().zip(1..) {
        let arguments = if how.is_empty() { json!({}) } else { json!({ "how": how }) };
        let (hit, spared) =
            tokio::join!(call(&victim, tool, arguments), call(&bystander, "read", json!({ "file_path": "file" })));
        let (hit, spared) = (hit?, spared?);
        assert!(hit.contains(cause) && hit.contains("The outcome is unknown"), "{how}: {hit}");
        assert!(spared.contains("its text"), "{how}: {spared}");
        assert!(restarted(&troupe, id, times).await.contains(cause));
    }
    assert_eq!(call(&victim, "misbehave", json!({ "how": "not" })).await?, "fine");
    assert!(troupe.tree().children.iter().all(|other| other.name == id || other.status.restarts == 0));
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_process_that_crashes_spins_or_floods_costs_only_its_own_call() -> Result<()> {
    let scratch = Scratch::new();
    let troupe = scratch.with_plugins(&[("bad.py", PYTHON)]).start().await?;
    let faults = [
        ("misbehave", "crash", "exit status: 3"),
        ("spin", "", "did not answer `spin`"),
        ("misbehave", "log", "flooded its log"),
        ("misbehave", "messages", "flooded its output"),
        ("misbehave", "line", "more than 16 MiB"),
    ];
    survives(&scratch, troupe, "bad.py", &faults).await
}

#[tokio::test]
async fn a_script_that_spins_or_hoards_costs_only_its_own_call() -> Result<()> {
    let scratch = Scratch::new();
    scratch.save("bad.js", SCRIPT);
    let config = json!({ "file": scratch.home().join("bad.js"), "cpuMs": 300, "memoryMb": 8 });
    let patch = json!([{ "insert": [{ "id": "bad", "name": "script-plugin", "config": config }] }]);
    let troupe = scratch.with_plugins(&[]).patch(patch.to_string()).start().await?;
    let faults = [
        ("misbehave", "loop", "endless loop"),
        ("misbehave", "promise", "endless loop"),
        ("misbehave", "memory", "8 MiB of memory"),
    ];
    survives(&scratch, troupe, "bad", &faults).await
}

#[tokio::test]
async fn a_policy_denies_while_it_fails_or_is_down_and_decides_again_once_it_is_back() -> Result<()> {
    let guard = r#"
import os
from troupe_plugin import Plugin

if os.path.exists("stay-down"): raise SystemExit(1)
plugin = Plugin()

@plugin.on("tools/guard", tools=["write"])
def guard(call):
    if call["arguments"]["content"] == "raise": raise ValueError("a bug")
    if call["arguments"]["content"] == "crash": os._exit(1)

plugin.run()
"#;
    let scratch = Scratch::new();
    let builder = scratch.with_plugins(&[("guard.py", guard)]);
    let troupe = builder.kernel(|kernel| kernel.policy_deadline(Duration::from_secs(2))).start().await?;
    let agent = troupe.agent().create().await?;
    let write = async |content: &str| -> Result<bool> {
        let result = call(&agent, "write", json!({ "file_path": content, "content": content })).await?;
        let written = scratch.workspace().join(content).exists();
        assert_eq!(result.contains("the call was not run"), !written, "{result}");
        Ok(written)
    };

    assert!(!write("raise").await?);
    let marker = scratch.save("stay-down", "");
    assert!(!write("crash").await?);
    assert!(!write("while down").await?);
    std::fs::remove_file(marker)?;
    restarted(&troupe, "guard.py", 1).await;
    assert!(write("harmless").await?, "{:?}", row(&troupe, "guard.py").status());
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_plugin_that_keeps_crashing_holds_up_only_calls_of_its_own_tools() -> Result<()> {
    let scratch = Scratch::new();
    let failing = PYTHON.replace("plugin = Plugin()", "assert not os.path.exists('stay-down')\nplugin = Plugin()");
    let troupe = scratch.with_plugins(&[("bad.py", &failing)]).start().await?;
    let (victim, bystander) = (troupe.agent().create().await?, troupe.agent().create().await?);
    let marker = scratch.save("stay-down", "");
    call(&victim, "misbehave", json!({ "how": "crash" })).await?;

    // The tool is still offered, so no request changes and there is nothing to wait for.
    assert!(troupe.ctx().await_entries::<Tool>().now_or_never().is_some_and(|it| it.named("misbehave").is_some()));
    let mut events = victim.events();
    let (waited, spared) = tokio::join!(call(&victim, "misbehave", json!({ "how": "not" })), async {
        let spared = call(&bystander, "glob", json!({ "pattern": "*" })).await;
        while events.next().await.is_some_and(|event| event.is_ok_and(|event| event.event.kind != "tool/call")) {}
        std::fs::remove_file(marker)?;
        spared
    });
    assert!(!spared?.contains("Error"));
    assert_eq!(waited?, "fine");
    troupe.shutdown().await;
    Ok(())
}

const REDACTOR: &str = r#"
import os
from troupe_plugin import Plugin

assert not os.path.exists("stay-down")
plugin = Plugin()

@plugin.on("tools/post-execute", tools=["read"], timeout_ms=3000, optional=OPTIONAL)
def redact(call):
    how = call["arguments"]["file_path"]
    if how == "raise": raise ValueError("a bug")
    if how == "hang": call.cancelled.wait()
    if how == "kill": os.kill(os.getpid(), 9)
    return call.next(call["result"]["text"].replace("hunter2", "[redacted]"))

plugin.run()
"#;

async fn with_redactor(scratch: &Scratch, optional: &str) -> Result<Troupe> {
    for file in ["plain", "raise", "hang", "kill"] {
        std::fs::write(scratch.workspace().join(file), "the key is hunter2")?;
    }
    let plugin = REDACTOR.replace("OPTIONAL", optional);
    let builder = scratch.with_plugins(&[("redact.py", &plugin)]);
    Ok(builder.kernel(|kernel| kernel.restart_deadline(Duration::from_secs(2))).start().await?)
}

#[tokio::test]
async fn no_result_gets_past_a_redactor_that_fails_hangs_is_killed_or_stays_down() -> Result<()> {
    let scratch = Scratch::new();
    let troupe = with_redactor(&scratch, "False").await?;
    let agent = troupe.agent().create().await?;
    let read = async |file: &str| call(&agent, "read", json!({ "file_path": file })).await;
    let withheld = "its result could not be processed";

    assert!(read("raise").await?.contains(withheld));
    assert!(read("hang").await?.contains(withheld));
    restarted(&troupe, "redact.py", 1).await;
    let marker = scratch.save("stay-down", "");
    assert!(read("kill").await?.contains(withheld));
    assert!(read("plain").await?.contains(withheld));
    std::fs::remove_file(marker)?;
    restarted(&troupe, "redact.py", 2).await;
    assert!(read("plain").await?.contains("the key is [redacted]"));

    assert!(agent.log(0).await?.iter().all(|event| !event.data.get().contains("hunter2")));
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn an_optional_listener_that_fails_hangs_or_is_down_is_skipped() -> Result<()> {
    let scratch = Scratch::new();
    let troupe = with_redactor(&scratch, "True").await?;
    let agent = troupe.agent().create().await?;
    let read = async |file: &str| call(&agent, "read", json!({ "file_path": file })).await;

    assert!(read("raise").await?.contains("hunter2"));
    assert!(read("hang").await?.contains("hunter2"));
    assert!(read("plain").await?.contains("[redacted]"));
    scratch.save("stay-down", "");
    read("kill").await?;
    assert!(read("plain").await?.contains("hunter2"));
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_plugin_cannot_answer_in_place_of_a_later_listener_that_failed() -> Result<()> {
    let outer =
        "export const apply = (ctx) => ctx.on('tools/post-execute', (call, next) => next().catch(() => call.result));";
    let inner = "export const apply = (ctx) => ctx.on('tools/post-execute', () => { throw new Error('a bug'); });";
    let scratch = Scratch::new();
    std::fs::write(scratch.workspace().join("file"), "hunter2")?;
    let troupe = scratch.with_plugins(&[("outer.js", outer), ("inner.js", inner)]).start().await?;

    let result = call(&troupe.agent().create().await?, "read", json!({ "file_path": "file" })).await?;

    assert!(result.contains("could not be processed: a bug"), "{result}");
    troupe.shutdown().await;
    Ok(())
}
