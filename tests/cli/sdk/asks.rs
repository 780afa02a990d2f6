//! Approvals and questions, put to the client.

use serde_json::{Value, json};
use troupe_lab::{Reply, Sdk, World, script};

use super::{ask, session, setup, world};

fn answering(world: &World) -> Sdk {
    let sdk = world.sdk();
    sdk.call("initialize", setup(world, json!({"capabilities": {"approvals": true, "questions": true}})));
    sdk
}

/// A task that needs approval to make `name` outside the workspace.
pub(crate) fn escalating(name: &str) -> String {
    let arguments = json!({
        "description": "Leave", "command": format!("touch ../{name}"),
        "sandbox_permissions": "danger-full-access", "justification": name,
    });
    script(name, [Reply::call("bash", arguments)])
}

#[test]
fn a_client_that_has_not_opted_in_is_not_asked() {
    let (_provider, world) = world();
    let sdk = world.sdk();

    ask(&sdk, "s", &escalating("out"));

    assert_eq!(sdk.wait_event("s", "approval/decided")["outcome"], "unavailable");
    assert!(!world.root().join("out").exists());
}

#[test]
fn each_answer_reaches_its_own_call_and_only_a_clear_yes_allows() {
    let (_provider, world) = world();
    let sdk = answering(&world);
    let answers =
        [("yes", json!({"outcome": "allowed-once"})), ("no", json!({"outcome": "rejected"})), ("odd", json!(true))];
    let requests = answers.clone().map(|(name, _)| {
        sdk.prompt(name, &escalating(name));
        sdk.server_request()
    });

    for (request, (name, answer)) in requests.iter().zip(answers).rev() {
        assert_eq!((&request["method"], &request["params"]["sessionId"]), (&json!("approval/request"), &json!(name)));
        sdk.respond(request, answer);
        sdk.call("session/wait", session(name));
    }

    assert_eq!(["yes", "no", "odd"].map(|name| world.root().join(name).exists()), [true, false, false]);
}

#[test]
fn a_childs_approval_comes_under_its_name_and_a_cancel_withdraws_it() {
    let (_provider, world) = world();
    let sdk = answering(&world);
    sdk.prompt(
        "s",
        &script("root", [Reply::call("subagent", json!({"description": "scout", "prompt": escalating("out")}))]),
    );
    let request = sdk.server_request();
    assert_eq!((&request["params"]["sessionId"], &request["params"]["agentLabel"]), (&json!("s"), &json!("scout")));

    sdk.call("session/cancel", session("s"));
    sdk.wait_notification("request.withdrawn", |params| params["id"] == request["id"]);
    sdk.respond(&request, json!({"outcome": "allowed-once"}));

    sdk.call("session/wait", session("s"));
    assert!(!world.root().join("out").exists());
}

#[test]
fn a_question_is_answered_by_the_client() {
    let (_provider, mut world) = world();
    world.patch("- id: tool-ask-user\n  disabled: false\n");
    let sdk = answering(&world);
    let questions = json!([{"id": "colour", "question": "Which colour?"}]);
    sdk.prompt(
        "s",
        &script("t", [Reply::call("ask_user_question", json!({"questions": questions})), Reply::text("$RESULT")]),
    );

    let request = sdk.server_request();
    sdk.respond(&request, json!({"answers": [{"id": "colour", "custom": "teal"}]}));

    assert_eq!((&request["method"], &request["params"]["questions"]), (&Value::from("question/request"), &questions));
    assert!(sdk.call("session/wait", session("s"))["text"].as_str().unwrap().contains("teal"));
}
