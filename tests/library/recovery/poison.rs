//! A crash that comes back at every restart.

use anyhow::Result;
use serde_json::json;
use troupe::kernel::Next;
use troupe::messages::agent::PreStep;
use troupe::messages::content::Role;
use troupe::testing::{Reply, ScriptedModel};

use crate::support::Scratch;

#[tokio::test]
async fn a_child_that_always_crashes_is_reported_with_the_cause_and_its_sibling_goes_on() -> Result<()> {
    let model = ScriptedModel::from_fn(|request| {
        let child = |task| json!({"description": task, "prompt": task});
        let has_spoken = request.history.iter().any(|node| node.message.role == Role::Assistant);
        match &*request.history[0].message.text() {
            "go" if !has_spoken => Reply::call("subagent", child("poison")).and_call("subagent", child("sound")),
            task => Reply::say(format!("done {task}")),
        }
    });
    let scratch = Scratch::new();
    let builder = scratch.builder().scripted(model).setup("touchy", |ctx| {
        ctx.around(|step: PreStep, next: Next<PreStep>| async move {
            assert!(step.messages.iter().all(|message| message.text() != "poison"), "boom");
            next.run(step).await
        });
        Ok(())
    });
    let troupe = builder.start().await?;
    let root = troupe.agent().create().await?;
    assert_eq!(root.ask("go").await?, "done go");

    let history = root.load().await?.session().state().history.clone();
    let notices = history.iter().filter(|node| node.message.source.kind == "subagent-settled");
    let mut notices: Vec<_> = notices.map(|node| node.message.text()).collect();
    notices.sort_by_key(|notice| notice.contains("(sound)"));
    let [failed, finished] = &notices[..] else { panic!("{notices:?}") };
    assert!(failed.contains("(poison) failed") && failed.contains("boom"), "{failed}");
    assert!(finished.contains("done sound"), "{finished}");
    troupe.shutdown().await;
    Ok(())
}
