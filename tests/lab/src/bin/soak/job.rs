//! One job: two prompts, with commands, nested subagents, two workflows and a goal.

use std::time::Duration;

use serde_json::json;
use troupe_lab::{Call, Reply, Request, Role, script};

pub(crate) const SESSION: &str = "soak";
/// Each is one agent's prompt, and runs one command that notes this name.
pub(crate) const TASKS: [&str; 10] =
    ["first", "second", "goal", "early", "late", "grandchild", "left", "right", "last", "background"];
/// The tasks whose last words must reach the root exactly once.
pub(crate) const REPORTED: [&str; 6] = ["early", "late", "left", "right", "last", "background"];
pub(crate) const EFFECTS: &str = "effects";

/// What the reply at one step says, by which it is found in a log.
pub(crate) fn mark(task: &str, step: impl std::fmt::Display) -> String {
    format!("<{task} {step}>")
}

pub(crate) fn last_words(task: &str) -> String {
    format!("{task} is done")
}

fn task(name: &str, calls: Vec<Vec<Call>>) -> String {
    // The process that it leaves is in a session of its own, and deaf to polite signals.
    let command = format!(
        "(trap '' TERM HUP; exec setsid sleep 600) >/dev/null 2>&1 & echo {name} >> {EFFECTS}; sleep 0.005; kill -9 $!"
    );
    let effect = Call::new("bash", json!({"description": name, "command": command}));
    let steps = [vec![effect]].into_iter().chain(calls).map(|calls| Reply::calls(calls).saying(mark(name, "$STEP")));
    // Each notice that comes later gets one more reply.
    let end = Reply::text(format!("{} {}", mark(name, "$STEP"), last_words(name))).times(100);
    let pace = Duration::from_millis(if ["late", "background"].contains(&name) { 4 } else { 0 });
    script(name, steps.chain([end]).map(|reply| reply.paced(pace)))
}

/// The one reply that no script can hold, since it needs the goal's id.
pub(crate) fn complete_goal(request: &Request) -> Option<Reply> {
    let texts = (request.script == "goal" && request.step == 1).then(|| request.texts(Role::User))?;
    let (id, _) = texts.iter().find_map(|text| text.split_once("(goal_id ")?.1.split_once(','))?;
    let update = json!({"goal_id": id, "revision": 1, "action": "complete"});
    Some(Reply::call("update_goal", update).saying(mark("goal", 1)))
}

pub(crate) fn prompts() -> [String; 2] {
    let leaf = |name| task(name, Vec::new());
    let child = |name, prompt| Call::new("subagent", json!({"description": name, "prompt": prompt}));
    let workflow = |script, args, background| {
        let meta = json!({"name": "soak", "description": "Part of the soak"});
        Call::new("workflow", json!({"script": script, "args": args, "meta": meta, "run_in_background": background}))
    };
    let late = task("late", vec![vec![child("grandchild", leaf("grandchild"))]]);
    let two_waves = "return [await parallel(args.wave.map(task => () => agent(task))), await agent(args.last)]";
    let steps = vec![
        vec![workflow(two_waves, json!({"wave": [leaf("left"), leaf("right")], "last": leaf("last")}), false)],
        vec![child("early", leaf("early")), child("late", late)],
        vec![workflow("return agent(args.task)", json!({"task": leaf("background")}), true)],
        vec![Call::new("create_goal", json!({"objective": leaf("goal"), "max_goal_rounds": 1}))],
    ];
    [task("first", steps), leaf("second")]
}
