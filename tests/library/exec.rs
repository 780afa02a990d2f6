//! Commands, ceilings and jobs in an embedded runtime, where the executable is not troupe's.

use std::path::Path;

use serde_json::{Value, json};
use troupe::{Builder, Troupe};
use troupe_kernel::Cell;
use troupe_lab::{Provider, Reply, eventually, script};
use troupe_messages::agent::NewAgent;
use troupe_messages::ids::SessionId;
use troupe_messages::jobs::Jobs;
use troupe_messages::policy::{Ceiling, Mode, Verdict};
use troupe_messages::tools::{Call, Tool};

use crate::support::Scratch;

fn builder(scratch: &Scratch, provider: &Provider) -> Builder {
    scratch.builder().env("DEEPSEEK_API_KEY", "key").env("DEEPSEEK_BASE_URL", provider.url())
}

/// A prompt that makes one call and answers with its result.
fn echo(tool: &str, arguments: Value) -> String {
    script("echo", [Reply::call(tool, arguments), Reply::text("$RESULT")])
}

/// Starts a background command, and gives a test of whether it is still there.
async fn sleeper(troupe: &Troupe, scratch: &Scratch) -> anyhow::Result<impl Fn() -> bool + use<>> {
    let command = json!({"command": "echo $$ >pid; exec sleep 600", "run_in_background": true});
    troupe.agent().create().await?.ask(echo("bash", command)).await?;
    let pid = || std::fs::read_to_string(scratch.workspace().join("pid")).unwrap_or_default();
    eventually("the command to start", || pid().ends_with('\n'));
    let process = Path::new("/proc").join(pid().trim());
    assert!(process.exists());
    Ok(move || process.exists())
}

fn job_actor(cell: Cell) -> Option<Cell> {
    if cell.name().starts_with("job:") { Some(cell) } else { cell.children().into_iter().find_map(job_actor) }
}

#[tokio::test]
async fn shutdown_returns_only_once_commands_are_gone() -> anyhow::Result<()> {
    let (scratch, provider) = (Scratch::new(), Provider::start());
    let troupe = builder(&scratch, &provider).start().await?;
    let alive = sleeper(&troupe, &scratch).await?;

    troupe.shutdown().await;

    assert!(!alive());
    Ok(())
}

#[tokio::test]
async fn a_crashed_job_actor_takes_its_command_along_and_the_agent_is_told() -> anyhow::Result<()> {
    let (scratch, provider) = (Scratch::new(), Provider::start());
    let troupe = builder(&scratch, &provider).start().await?;
    let alive = sleeper(&troupe, &scratch).await?;

    let root = std::iter::successors(Some(troupe.ctx().cell().clone()), Cell::parent).last();
    root.and_then(job_actor).expect("the job has an actor").crash("a test did it");

    eventually("the command to die", || !alive());
    let told = || provider.last_request().texts(troupe_lab::Role::User).concat();
    eventually("the notice", || told().contains("[status: failed") && told().contains("a test did it"));
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn no_approval_lifts_a_ceiling() -> anyhow::Result<()> {
    let (scratch, provider) = (Scratch::new(), Provider::start());
    let ceiling = || Ceiling::new("review", |_| Some(Mode::ReadOnly));
    let held = builder(&scratch, &provider).setup("review", move |ctx| Ok(ctx.register(ceiling())?));
    let troupe = held.on_approval(|_| async { Verdict::AllowedOnce }).start().await?;
    let command = json!({"command": "touch made", "sandbox_permissions": "workspace-write", "justification": "Please"});

    let result = troupe.agent().create().await?.ask(echo("bash", command)).await?;

    assert!(result.contains("review allows no more than read-only"), "{result}");
    assert!(!scratch.workspace().join("made").exists());
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn a_child_placed_outside_its_parents_workspace_cannot_write_there() -> anyhow::Result<()> {
    let (scratch, elsewhere, provider) = (Scratch::new(), Scratch::new(), Provider::start());
    let troupe = builder(&scratch, &provider).start().await?;
    let mut child = NewAgent::new(SessionId::random(), elsewhere.workspace());
    child.parent = Some(troupe.agent().create().await?.load().await?);
    let child = troupe.service::<dyn troupe_messages::agent::Agents>().await?.create(child).await?;

    child.followup(echo("bash", json!({"command": "touch made"}))).await?;
    child.quiet().await;

    assert!(provider.request("echo", 1).results()[0].contains("[sandbox: file access denied"));
    assert!(!elsewhere.workspace().join("made").exists());
    troupe.shutdown().await;
    Ok(())
}

#[tokio::test]
async fn any_tool_can_start_a_job_whose_result_job_output_reads() -> anyhow::Result<()> {
    let (scratch, provider) = (Scratch::new(), Provider::start());
    let later = Tool::new("later", "Answers later.", |_: Value, call: Call| async move {
        let jobs = call.ctx.service::<dyn Jobs>()?;
        jobs.follow(&call, "sum", "six times seven", Box::new(|_| Box::pin(async { Ok((6 * 7).to_string()) }))).await
    });
    let troupe = builder(&scratch, &provider).tool(later).start().await?;
    let agent = troupe.agent().create().await?;

    let id = agent.ask(echo("later", json!({}))).await?;

    assert_eq!(agent.ask(echo("job_output", json!({"job_id": id, "wait": true}))).await?, "42\n[status: completed]");
    troupe.shutdown().await;
    Ok(())
}
