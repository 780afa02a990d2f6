use agent_client_protocol::v1::schema::ResumeSessionRequest;
use troupe_lab::outcomes::{Outcome, Task};

use crate::acp::editor::{Editor, prompt};

#[test]
fn each_outcome_is_a_stop_reason_or_an_error() {
    super::each_case(|case, provider, world, session| {
        // The protocol has no way to run a workflow.
        let Task::Prompt(task) = &case.task else { return };
        let editor = Editor::start(world);
        let resume = ResumeSessionRequest::new(session.to_owned(), world.workspace());
        if case.outcome == Outcome::RunningElsewhere {
            let (code, message) = editor.refusal(resume);
            return assert!(code == -32602 && message.contains(case.cause), "{message}");
        }
        editor.call(resume);

        let answer = editor.send(prompt(session, task));
        if case.outcome == Outcome::Stopped {
            provider.wait_held(1);
            editor.cancel(session);
        } else if case.outcome == Outcome::WaitingForPerson {
            editor.ask().choose("allow-once");
        }

        let response = answer.wait();
        let stop_reason = match case.outcome {
            Outcome::Done | Outcome::WaitingForPerson => "end_turn",
            Outcome::Stopped => "cancelled",
            Outcome::OutOfBudget => "max_turn_requests",
            _ if case.cause == "MAX_TOKENS" => "max_tokens",
            _ => {
                let error = response.unwrap_err();
                return assert!(error.code.value() == -32603 && error.message.contains(case.cause), "{error:?}");
            }
        };
        assert_eq!(response.unwrap()["stopReason"], stop_reason);
        assert_eq!(editor.text("agent_message_chunk"), case.text);
    });
}
