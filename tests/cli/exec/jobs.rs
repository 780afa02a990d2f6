//! Background jobs.

use serde_json::json;
use troupe_lab::{Call, Role, eventually};

use super::{Desk, SESSION, STUBBORN, assert_has, commands, job_id, text};

const UNTIL_GO: &str = "echo early; echo yes >started; until [ -e go ]; do sleep 0.02; done; echo late; exit 2";

fn start(desk: &Desk, command: &str) -> String {
    let result = desk.text("bash", json!({"command": command, "run_in_background": true}));
    assert_eq!(result, format!("started background job {}", job_id(&result)));
    job_id(&result).to_owned()
}

fn notices(desk: &Desk) -> usize {
    desk.data("user/message").iter().filter(|message| message["source"]["kind"] == "tool-jobs").count()
}

#[test]
fn output_is_read_once_and_an_awaited_end_needs_no_notice() {
    let desk = Desk::new();
    assert_eq!(desk.text("job_list", json!({})), "(no background jobs)");
    let id = start(&desk, UNTIL_GO);
    let read = || desk.text("job_output", json!({"job_id": id, "wait": true, "timeout_ms": 10}));

    eventually("the first output", || read() == "early\n[status: running]");
    assert_eq!(read(), "(no new output)\n[status: running]");
    assert_eq!(desk.text("job_list", json!({})), format!("{id} [bash] running — {UNTIL_GO}"));
    let calls = desk.data("tool/call").len();
    desk.begin(Call::new("job_output", json!({"job_id": id, "wait": true})));
    desk.sdk.wait_events(SESSION, "tool/call", calls + 1);
    desk.world.write("go", "");

    assert_eq!(text(&desk.finish()), "late\n[status: completed, exit code: 2]");
    assert_eq!(desk.call("job_output", json!({"job_id": "bash-0"}))["error"]["code"], "JOB_NOT_FOUND");
}

#[test]
fn a_job_keeps_its_agent_loaded_and_its_end_wakes_it_once() {
    let desk = Desk::patched("- id: agent\n  config: {idleUnloadMs: 1}\n");
    let id = start(&desk, UNTIL_GO);
    desk.world.wait_file("started");

    desk.world.write("go", "");

    assert_eq!(desk.sdk.wait_turns(SESSION, 2), ["completed", "completed"]);
    assert_has(desk.provider.last_request().texts(Role::User).last().unwrap(), &id);
    assert_eq!((notices(&desk), &desk.data("job/settled")[0]["detail"]), (1, &json!("exit code: 2")));
}

#[test]
fn a_quiet_notice_waits_for_the_next_prompt() {
    let desk = Desk::patched("- id: tool-jobs\n  config: {completionDelivery: quiet}\n");
    start(&desk, UNTIL_GO);
    let splices = desk.data("agent/inbox/spliced").len();

    desk.world.write("go", "");
    desk.sdk.wait_events(SESSION, "agent/inbox/spliced", splices + 1);
    desk.bash("true");

    assert_eq!((notices(&desk), desk.data("turn/start").len()), (1, 2));
}

#[test]
fn a_kill_ends_the_tree_makes_room_and_sends_no_notice() {
    let desk = Desk::patched(
        "- id: jobs\n  config: {maxConcurrentJobsPerOwner: 1}\n- id: bash-sandbox\n  config: {graceMs: 50}\n",
    );
    let id = start(&desk, STUBBORN);
    desk.world.wait_file("started");
    let refused = desk.call("bash", json!({"command": "true", "run_in_background": true}));
    assert_eq!(refused["error"]["code"], "JOB_LIMIT_REACHED");

    let answer = desk.text("job_kill", json!({"job_id": id, "reason": "not needed"}));

    assert_eq!((answer, desk.commands()), (format!("requested cancellation of job {id}"), Vec::new()));
    let status = desk.text("job_output", json!({"job_id": id}));
    assert!(status.contains("[status: killed, ") && status.ends_with("; not needed]"), "{status}");
    start(&desk, "sleep 600");
    assert_eq!(notices(&desk), 0);
}

#[test]
fn cancelling_or_closing_an_agent_ends_its_jobs() {
    for method in ["session/cancel", "session/close"] {
        let desk = Desk::new();
        start(&desk, UNTIL_GO);
        desk.world.wait_file("started");

        desk.sdk.call(method, json!({"sessionId": SESSION}));

        eventually("the job to die", || desk.commands().is_empty());
    }
}

#[test]
fn a_job_that_survives_the_harness_and_its_keeper_is_reaped_at_resume() {
    let desk = Desk::in_mode("danger-full-access");
    let id = start(&desk, "setsid sleep 600 & echo $PPID >keeper; wait");
    let keeper = desk.world.wait_file("keeper");
    // As the kernel does when memory runs out: neither gets a chance to clean up.
    desk.sdk.signal(troupe_lab::Signal::STOP);
    assert!(desk.world.program("bash").args(["-c", "kill -KILL $0", keeper.trim()]).status().unwrap().success());

    let desk = desk.restart(|world| assert!(!commands(world).is_empty()));

    eventually("the orphan to die", || desk.commands().is_empty());
    assert_has(&desk.text("job_output", json!({"job_id": id})), "[status: killed, the harness or the agent stopped");
    assert_eq!(notices(&desk), 1);
}
