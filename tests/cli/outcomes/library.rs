use std::sync::mpsc::channel;

use troupe::messages::policy::Verdict;
use troupe::messages::records::Ending;
use troupe::messages::session::SessionError;
use troupe::messages::workflow::Workflow;
use troupe::{Error, Troupe};
use troupe_lab::outcomes::{Outcome, Task};

/// What a result says, as the table does: the outcome, the text and the cause.
fn judged(result: troupe::Result<String>) -> (Outcome, String, String) {
    match result {
        Ok(text) => (Outcome::Done, text, String::new()),
        Err(Error::Unfinished { ending, text, .. }) => {
            let outcome = match ending {
                Ending::Aborted { .. } => Outcome::Stopped,
                Ending::Budget { .. } => Outcome::OutOfBudget,
                _ => Outcome::Failed,
            };
            (outcome, text, ending.to_string().replace("max-tokens", "MAX_TOKENS"))
        }
        Err(error @ Error::Workflow(_)) => (Outcome::Failed, String::new(), error.to_string()),
        Err(error @ Error::Session(SessionError::InUse { .. })) => {
            (Outcome::RunningElsewhere, String::new(), error.to_string())
        }
        Err(other) => panic!("no outcome: {other:?}"),
    }
}

#[test]
fn only_a_task_that_is_done_is_ok() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    super::each_case(|case, provider, world, session| {
        let (asked, approvals) = channel();
        let builder =
            world.env().fold(Troupe::builder().env_clear(), |builder, (name, value)| builder.env(name, value));
        let builder = builder.workspace(world.workspace()).on_approval(move |_| {
            asked.send(()).unwrap();
            async { Verdict::AllowedOnce }
        });
        let troupe = runtime.block_on(builder.start()).unwrap();

        let result = runtime.block_on(async {
            let agent = troupe.agent().resume(session).await?;
            match &case.task {
                Task::Prompt(prompt) => drop(agent.prompt(prompt.as_str()).await?),
                Task::Workflow(source) => assert!(agent.run_workflow(Workflow::new("w", *source)).await.is_err()),
            }
            if case.outcome == Outcome::Stopped {
                provider.wait_held(1);
                agent.cancel().await?;
            }
            agent.reply().await
        });
        runtime.block_on(troupe.shutdown());

        let (outcome, text, cause) = judged(result);
        let was_asked = approvals.try_recv().is_ok();
        let outcome = if was_asked && outcome == Outcome::Done { Outcome::WaitingForPerson } else { outcome };
        assert_eq!((outcome, text.as_str()), (case.outcome, case.text));
        assert!(cause.contains(case.cause), "{cause}");
    });
}
