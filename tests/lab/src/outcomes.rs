//! The table of outcomes: each way in which a task can go, as data that every front end is tested with.

use serde_json::json;

use crate::process::Process;
use crate::provider::Provider;
use crate::script::{Fault, Reply, script};
use crate::world::World;

/// How a task went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The only success.
    Done,
    /// It ended without what was asked for.
    Failed,
    /// Its reply is held open. Once the provider [holds](Provider::wait_held) one stream, the test cancels.
    Stopped,
    /// It needs more than [`Case::max_steps`].
    OutOfBudget,
    /// It asks for approval of a command, and says [`Case::text`] whatever the answer is.
    WaitingForPerson,
    /// Another process is at work on it; see [`Case::start_elsewhere`].
    RunningElsewhere,
}

impl Outcome {
    /// Its name in protocols and lists.
    pub fn name(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
            Self::OutOfBudget => "out-of-budget",
            Self::WaitingForPerson => "waiting-for-person",
            Self::RunningElsewhere => "running-elsewhere",
        }
    }
}

/// What a person asks for.
#[derive(Clone, Debug)]
pub enum Task {
    /// A prompt, which holds its own script.
    Prompt(String),
    /// The source of a workflow.
    Workflow(&'static str),
}

/// One row of the table.
#[derive(Clone, Debug)]
pub struct Case {
    /// For the messages of assertions.
    pub name: &'static str,
    /// What the front end is given.
    pub task: Task,
    /// How that must come out.
    pub outcome: Outcome,
    /// The task's answer, or its partial work. It is never [`Case::EARLIER_ANSWER`].
    pub text: &'static str,
    /// A part of the cause, wherever a front end gives that in words.
    pub cause: &'static str,
    /// The budget that the session must have.
    pub max_steps: Option<u64>,
}

impl Case {
    /// What a [prepared](Case::prepare) session has said before.
    pub const EARLIER_ANSWER: &str = "an earlier answer";

    /// Every row.
    pub fn all() -> Vec<Self> {
        let prompt = |name, outcome, text, cause, replies: &[Reply]| {
            let task = Task::Prompt(script(name, replies.iter().cloned()));
            Self { name, task, outcome, text, cause, max_steps: None }
        };
        let goal = Reply::call("create_goal", json!({"objective": "never enough", "max_goal_rounds": 1}));
        let escalation = json!({
            "description": "Leave", "command": "true", "sandbox_permissions": "danger-full-access", "justification": "To test",
        });
        let asking = [Reply::call("bash", escalation), Reply::text("answered")];
        let spending = [Reply::bash("echo $STEP").saying("so far").times(3)];
        vec![
            prompt("an answer", Outcome::Done, "finished", "", &[Reply::text("finished")]),
            prompt("a failed tool", Outcome::Done, "coped", "", &[Reply::bash("false"), Reply::text("coped")]),
            prompt("a model error", Outcome::Failed, "", "AUTH", &[Reply::text("x").after([Fault::status(401)])]),
            prompt("a cut reply", Outcome::Failed, "half", "MAX_TOKENS", &[Reply::text("half").max_tokens()]),
            prompt("a blocked goal", Outcome::Failed, "ok", "GOAL_BLOCKED", &[goal]),
            Self {
                task: Task::Workflow("throw new Error('no luck')"),
                ..prompt("a failed workflow", Outcome::Failed, "", "no luck", &[])
            },
            prompt("a cancel before any text", Outcome::Stopped, "", "", &[Reply::empty().held("never")]),
            Self {
                max_steps: Some(2),
                ..prompt("a spent budget", Outcome::OutOfBudget, "so far", "BUDGET", &spending)
            },
            prompt("an approval", Outcome::WaitingForPerson, "answered", "", &asking),
            prompt("another process", Outcome::RunningElsewhere, "", "in use", &[Reply::empty().held("never")]),
        ]
    }

    /// Stores a session that has the row's budget and has answered once, and gives its id.
    #[track_caller]
    pub fn prepare(&self, world: &World) -> String {
        let budget = self.max_steps.map(|steps| format!("--max-steps={steps}"));
        world.headless(budget.into_iter().chain([script("earlier", [Reply::text(Self::EARLIER_ANSWER)])])).success();
        world.root_log().id().to_owned()
    }

    /// For [`Outcome::RunningElsewhere`], has another process take the task on. It works until it is dropped.
    #[track_caller]
    pub fn start_elsewhere(&self, provider: &Provider, world: &World, session: &str) -> Option<Process> {
        let (Outcome::RunningElsewhere, Task::Prompt(prompt)) = (self.outcome, &self.task) else { return None };
        let other = world.spawn_headless(["--session-id", session, prompt]);
        provider.wait_held(1);
        Some(other)
    }
}
