//! Starting, swapping, supervising and stopping plugins.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use troupe::kernel::{Cell, State};
use troupe::messages::agent::{Loop, Turn};
use troupe::messages::host::App;
use troupe::messages::llm::Llm;
use troupe::messages::records::{Ending, InboxSpliced, Queue};
use troupe::messages::session::Sessions;
use troupe::testing::{Reply, ScriptedModel};
use troupe::{Builder, Ctx, Error, Fault, Plugin, Troupe};

use crate::support::Scratch;

/// Calls one tool, whether or not the profile has it, and then stops.
fn calling(tool: &'static str, arguments: serde_json::Value) -> ScriptedModel {
    ScriptedModel::from_fn(move |request| {
        match request.history.iter().any(|node| node.message.tool_call_id.is_some()) {
            true => Reply::say("done"),
            false => Reply::call(tool, arguments.clone()),
        }
    })
}

fn row(troupe: &Troupe, id: &str) -> Cell {
    troupe.rows().iter().map(|row| row.cell()).find(|cell| cell.name() == id).expect("such a row").clone()
}

async fn unload_each_row_first(builder: Builder, presets: &[&str]) {
    let builder = builder.scripted(calling("working_directory", json!({})));
    for first in 0.. {
        let troupe = builder.clone().start().await.expect("it boots");
        let Some(row) = troupe.rows().get(first) else { return troupe.shutdown().await };
        // Some plugins only make their actors on first use.
        for preset in presets {
            troupe.agent().preset(*preset).create().await.expect("an agent").ask("go").await.expect("a turn");
        }
        let id = row.cell().name();
        row.unload().await;
        assert!(
            troupe.tree().children.iter().all(|child| child.name != id) && row.cell().children().is_empty(),
            "{id}"
        );

        // No row takes back another's effects, so whatever one has leaked is still here at the end.
        for row in troupe.rows().iter().rev() {
            row.unload().await;
        }
        let root = troupe.ctx();
        // The runtime itself has one entry, the local machine, and one actor.
        let actors: Vec<_> = troupe.tree().children.into_iter().map(|actor| actor.name).collect();
        assert_eq!((root.scope().registrations(), actors), (1, vec!["loader".to_owned()]), "after `{id}` went first");
        let services = [
            root.service::<dyn Sessions>().is_ok(),
            root.service::<dyn Llm>().is_ok(),
            root.service::<dyn App>().is_ok(),
        ];
        assert_eq!(services, [false; 3], "after `{id}` went first");
        troupe.shutdown().await;
    }
}

#[tokio::test]
async fn unloading_any_plugin_of_headless_leaves_no_registration_or_actor_behind() {
    let scratch = Scratch::new();
    let editor = "- insert: [{name: tool-str-replace-editor}]";
    unload_each_row_first(scratch.builder().profile("headless").patch(editor), &["standard", "minimal"]).await;
}

#[tokio::test]
async fn unloading_any_plugin_of_the_minimal_sdk_leaves_no_registration_or_actor_behind() {
    unload_each_row_first(Scratch::new().builder().profile("sdk-minimal"), &["standard"]).await;
}

/// Turns every prompt down.
#[derive(Clone, Deserialize, JsonSchema)]
struct Refuser {}

impl Plugin for Refuser {
    const NAME: &'static str = "refuser";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide::<dyn Loop>(Arc::new(self))?)
    }
}

#[async_trait]
impl Loop for Refuser {
    async fn run(&self, turn: Turn) -> Result<Ending, Fault> {
        turn.agent.session().append(InboxSpliced::new(Queue::NextTurn, 0, 1, Vec::new())).await?;
        Ok(Ending::Blocked)
    }
}

#[tokio::test]
async fn a_patch_swaps_the_loop_for_another() {
    let (scratch, model) = (Scratch::new(), ScriptedModel::new([]).recording());
    let builder = scratch.builder().scripted(model.clone()).define::<Refuser>().patch("- insert: [{name: refuser}]");
    let both = builder.clone().start().await.unwrap_err().to_string();
    assert!(both.contains("`agentLoop` is registered twice"), "{both}");

    let troupe = builder.disable("agent-loop").start().await.unwrap();
    let result = troupe.agent().create().await.unwrap().ask("go").await;
    assert!(matches!(result, Err(Error::Unfinished { ending: Ending::Blocked, .. })), "{result:?}");
    assert!(model.requests().is_empty());
    troupe.shutdown().await;
}

#[tokio::test]
async fn a_service_that_a_group_isolates_does_not_clash_with_the_outer_one() {
    let scratch = Scratch::new();
    let patch = "- insert: [{id: own, group: true, isolate: {agentLoop: true}, config: [{name: refuser}]}]";
    let builder = scratch.builder().scripted(ScriptedModel::new([Reply::say("outer")])).define::<Refuser>();
    let troupe = builder.patch(patch).start().await.unwrap();
    assert_eq!(troupe.agent().create().await.unwrap().ask("go").await.unwrap(), "outer");
    troupe.shutdown().await;
}

#[tokio::test]
async fn a_profile_sets_restart_limits_and_strategies() {
    let scratch = Scratch::new();
    let patch = "
- {id: tool-todo, supervision: {maxRestarts: 1, windowMs: 600000, onLimit: fail}}
- insert:
    - id: pair
      group: true
      supervision: {strategy: one-for-all}
      config: [{id: a, name: refuser, isolate: {agentLoop: true}}, {id: b, name: counter}]
";
    /// Owns one child, which is a new one after each restart.
    #[derive(Clone, Deserialize, JsonSchema)]
    struct Counter {}
    impl Plugin for Counter {
        const NAME: &'static str = "counter";
        async fn start(self, ctx: Ctx) -> Result<(), Fault> {
            ctx.supervisor("witness", |_| async { Ok(()) });
            Ok(())
        }
    }
    let troupe = scratch.builder().define::<Refuser>().define::<Counter>().patch(patch).start().await.unwrap();

    let todo = row(&troupe, "tool-todo");
    todo.crash("once");
    todo.wait_for(|status| status.restarts == 1 && status.state == State::Running).await;
    todo.crash("twice");
    assert_eq!(todo.finished().await.state, State::Failed);
    assert_eq!(troupe.tree().status.state, State::Running);

    let pair = row(&troupe, "pair").children();
    let witness = pair[1].children().remove(0);
    pair[0].crash("takes its sibling along");
    assert_eq!(witness.finished().await.state, State::Stopped);
    troupe.shutdown().await;
}

#[cfg(target_os = "linux")]
#[test]
fn shutdown_leaves_no_thread_process_or_file_open() {
    use std::fs;

    // The counts are the whole process's, so the test runs again in one of its own.
    const ALONE: &str = "TROUPE_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        let name = "lifecycle::shutdown_leaves_no_thread_process_or_file_open";
        let output = again.args(["--exact", name]).env(ALONE, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(output.status.success() && report.contains("1 passed"), "{report}");
    }
    let list = |path: &str| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>();
    let held = || {
        let read =
            |file| list("/proc/self/task").into_iter().filter_map(move |task| fs::read_to_string(task.join(file)).ok());
        let files = list("/proc/self/fd").into_iter().filter_map(|descriptor| fs::read_link(descriptor).ok());
        // Threads are only counted, since a new one may not have named itself yet.
        (read("comm").count(), read("children").collect::<String>(), files.collect::<Vec<_>>())
    };
    let (scratch, provider) = (Scratch::new(), troupe_lab::Provider::start());
    let host = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let url = provider.url();
    let job = json!({"description": "wait", "command": "exec sleep 600", "run_in_background": true});
    let script = json!({"script": "return await agent('hi')", "meta": {"name": "w", "description": "w"}});
    let replies = [troupe_lab::Reply::call("bash", job), troupe_lab::Reply::call("workflow", script)];
    let task = troupe_lab::script("task", replies.into_iter().chain([troupe_lab::Reply::text("done")]));

    let before = held();
    host.block_on(async {
        let builder = scratch.builder().env("DEEPSEEK_API_KEY", "key").env("DEEPSEEK_BASE_URL", url);
        let troupe = builder.start().await.unwrap();
        let agent = troupe.agent().create().await.unwrap();
        assert_eq!(agent.ask(task).await.unwrap(), "done");
        assert_ne!(held().1, "", "the job should be running");
        troupe.shutdown().await;
        assert_eq!(held().1, "");
        // The provider's side of each connection closes a moment after ours. The handles are still alive.
        troupe_lab::eventually("all to be released", || held() == before);
    });
}
