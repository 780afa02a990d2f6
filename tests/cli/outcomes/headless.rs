use troupe_lab::Signal;
use troupe_lab::outcomes::{Outcome, Task};

#[test]
fn each_outcome_has_its_exit_code() {
    super::each_case(|case, provider, world, session| {
        let run = match &case.task {
            Task::Prompt(prompt) => world.spawn_headless(["--session-id", session, prompt]),
            Task::Workflow(source) => world.spawn(["workflow", "run", world.write("w.js", source).to_str().unwrap()]),
        };
        if case.outcome == Outcome::Stopped {
            provider.wait_held(1);
            run.signal(Signal::INT);
        }

        let output = run.wait().exits(match case.outcome {
            // Nobody can answer, so the call is denied and the work goes on.
            Outcome::Done | Outcome::WaitingForPerson => 0,
            Outcome::Failed | Outcome::RunningElsewhere => 1,
            Outcome::OutOfBudget => 3,
            Outcome::Stopped => 130,
        });
        assert_eq!(output.stdout.trim_end(), case.text);
        assert!(output.stderr.contains(case.cause), "{output:?}");
    });
}
