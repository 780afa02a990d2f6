//! A little of each usual kind of work, in processes that end in order. `scripts/link/record` watches it.

use anyhow::{Result, ensure};
use serde_json::json;
use troupe_lab::{Reply, script};

use crate::Figures;
use crate::subject::{Subject, finish, names, provider, reader, reading_step, server};

const STEPS: usize = 20;

pub(crate) fn take(subject: &Subject) -> Result<Figures> {
    let provider = provider();
    let world = subject.world(&provider, STEPS);
    let edit = Reply::call("edit", json!({"file_path": "0.txt", "old_string": "row 00", "new_string": "first row"}));
    // Its arguments are refused: under valgrind no command can start.
    let command = Reply::call("bash", json!({}));
    for steps in [vec![reading_step().reasoning("hm"), edit, command], vec![]] {
        let output = world.headless([script("tour", steps.into_iter().chain([Reply::text("the end")]))]);
        ensure!(output.stdout.contains("the end"), "the headless run failed: {}", output.stderr);
    }

    let (sdk, sessions) = (server(&world), names("tour", 4));
    sessions.iter().for_each(|session| _ = sdk.send_prompt(session, &reader("tour", STEPS)));
    finish(&sdk, &sessions, "row 29")?;
    sdk.shutdown();

    let sdk = server(&world);
    let source = "return (await parallel([() => agent(args.task), () => agent(args.task)])).join()";
    let meta = json!({"name": "tour", "description": "Read side by side"});
    let run = json!({"script": source, "meta": meta, "args": {"task": reader("child", 2)}});
    sdk.call("session/resume", json!({"sessionId": sessions[0]}));
    sdk.prompt(&sessions[0], &script("again", [Reply::call("workflow", run), Reply::text("$RESULT")]));
    finish(&sdk, &sessions[..1], "row 29")?;
    sdk.shutdown();
    Ok(Vec::new())
}
