use serde_json::json;
use troupe_lab::outcomes::{Outcome, Task};

#[test]
fn a_wait_names_each_outcome_and_never_gives_an_earlier_answer() {
    super::each_case(|case, provider, world, id| {
        let sdk = world.sdk();
        let setup = json!({
            "cwd": world.workspace(), "provider": "deepseek-official", "model": "deepseek-flash",
            "capabilities": {"approvals": true},
        });
        sdk.call("initialize", setup);
        let session = json!({"sessionId": id});
        let resumed = sdk.try_call("session/resume", session.clone());
        if case.outcome == Outcome::RunningElsewhere {
            return assert_eq!(resumed.unwrap_err().code, -32004);
        }
        match &case.task {
            Task::Prompt(prompt) => sdk.prompt(id, prompt),
            Task::Workflow(source) => sdk.call("workflow/run", json!({"sessionId": id, "script": source})),
        };

        let waiting = sdk.send("session/wait", session.clone());
        let mut expected = case.outcome;
        if case.outcome == Outcome::Stopped {
            provider.wait_held(1);
            sdk.call("session/cancel", session);
        } else if case.outcome == Outcome::WaitingForPerson {
            sdk.respond(&sdk.server_request(), json!({"outcome": "allowed-once"}));
            expected = Outcome::Done;
        }

        let result = sdk.response(waiting).unwrap();
        assert_eq!([&result["outcome"], &result["text"]], [expected.name(), case.text]);
        assert!(result["cause"].as_str().unwrap_or_default().contains(case.cause), "{result}");
    });
}
