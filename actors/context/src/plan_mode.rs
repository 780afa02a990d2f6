//! Plan mode: an agent and all below it may only look, until a person approves a plan.
//!
//! A ceiling makes the sandbox read-only. A guard refuses the tools that the sandbox does not confine.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::agent::Agent;
use troupe_messages::command::Command;
use troupe_messages::plan::PlanModeSet;
use troupe_messages::policy::{Ceiling, Choice, Mode, Question, Questions};
use troupe_messages::prompt::Context;
use troupe_messages::tools::{Call, CheckCall, Effects, Tool, ToolError};

const EXIT: &str = "exit_plan_mode";
const APPROVE: &str = "Approve";

const GUIDANCE: &str = "You are in plan mode, which refuses all changes. Study the task, then give exit_plan_mode a \
                        plan that someone else could carry out. Only the user's approval of it ends plan mode.";
const DELEGATED: &str = "The agent that you work for is in plan mode, which refuses all changes. Look, and report.";

/// Tools that have effects, but only on the conversation or within the read-only sandbox.
const ALLOWED_TOOLS: [&str; 16] = [
    EXIT,
    "ask_user_question",
    "bash",
    "interrupt_agent",
    "job_kill",
    "job_list",
    "job_output",
    "send_message",
    "str_replace_editor",
    "structured_output",
    "subagent",
    "subagent_fork",
    "todo_write",
    "wait_agents",
    "run_code",
    "working_directory",
];

/// Gives people `/plan`, and the model `exit_plan_mode`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct PlanMode {
    /// What the model is told while it plans.
    section: Option<String>,
    /// More tools with effects that may run while it plans.
    #[serde(default)]
    allow_tools: Vec<String>,
}

/// A forked child does not inherit the mode from the log: it follows its parent's for as long as that lasts.
fn latest_mode(agent: &Agent) -> Option<PlanModeSet> {
    let session = agent.session();
    let state = session.state();
    if agent.parent().is_some() { state.own().next_back() } else { state.latest() }
}

fn is_planning(agent: &Agent) -> bool {
    latest_mode(agent).is_some_and(|mode| mode.active)
}

fn is_under_plan_mode(agent: &Agent) -> bool {
    std::iter::successors(Some(agent), |agent| agent.parent()).any(is_planning)
}

impl Plugin for PlanMode {
    const NAME: &'static str = "plan-mode";
    const POLICY: bool = true;

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.register(Ceiling::new(Self::NAME, |agent| is_planning(agent).then_some(Mode::ReadOnly)))?;
        let allowed = self.allow_tools;
        ctx.on_serial(move |check: Arc<CheckCall>| std::future::ready(Ok(refusal(&check.call, &allowed))));

        // As context rather than in the system prompt, so that switching keeps the provider's cache.
        let guidance = self.section.unwrap_or_else(|| GUIDANCE.to_owned());
        ctx.register(Context::new("plan:policy", move |agent| {
            is_under_plan_mode(agent).then(|| if is_planning(agent) { guidance.trim() } else { DELEGATED }.to_owned())
        }))?;
        ctx.register(Command::new("plan", "Plan without changing anything: /plan [task], or /plan off", switch))?;
        let about = "In plan mode only: put your finished plan to the user. If they approve, plan mode ends.";
        Ok(ctx.register(Tool::new(EXIT, about, exit).effects(Effects::Repeatable))?)
    }
}

fn refusal(call: &Call, allowed: &[String]) -> Option<ToolError> {
    if call.tool.effects == Effects::None || !is_under_plan_mode(&call.agent) {
        return None;
    }
    let name = call.name();
    // Making a worktree changes the repository, and no sandbox confines that.
    let is_allowed = ALLOWED_TOOLS.contains(&name) && call.arguments["worktree"] != true;
    (!is_allowed && !allowed.iter().any(|tool| tool == name)).then(|| {
        ToolError::new("PLAN_MODE", format!("plan mode refuses this call of {name}; a plan must be approved first"))
    })
}

async fn switch(agent: Agent, rest: String) -> Result<String, Fault> {
    let active = !rest.eq_ignore_ascii_case("off");
    agent.session().commit(PlanModeSet::new(active, None)).await?;
    if !active {
        return Ok("Plan mode is off.".to_owned());
    }
    if !rest.is_empty() && !rest.eq_ignore_ascii_case("on") {
        agent.steer(rest).await?;
    }
    Ok("Plan mode is on: nothing changes until you approve a plan. /plan off ends it.".to_owned())
}

#[derive(Deserialize, JsonSchema)]
struct ExitArguments {
    /// The whole plan, in Markdown.
    plan: String,
}

async fn exit(ExitArguments { plan }: ExitArguments, call: Call) -> Result<&'static str, ToolError> {
    const APPROVED: &str = "The user approved the plan, and plan mode is off. Carry it out.";
    match latest_mode(&call.agent) {
        Some(PlanModeSet { active: true, .. }) => {}
        Some(PlanModeSet { call_id: Some(id), .. }) if id == call.id => return Ok(APPROVED),
        _ => return Err(ToolError::new("NOT_IN_PLAN_MODE", "you have no plan mode of your own to leave")),
    }
    if plan.trim().is_empty() {
        return Err(ToolError::invalid("the plan is empty"));
    }
    let mut question = Question::new("plan", format!("{plan}\n\nCarry out this plan?"));
    question.header = Some("Plan".to_owned());
    question.options = vec![Choice::new(APPROVE), Choice::new("Keep planning")];
    let answers =
        call.ctx.await_service::<dyn Questions>().await?.ask(&call, vec![question]).await.map_err(|error| {
            ToolError::new(error.code, format!("{}. Plan mode stays on; give the plan as your answer", error.message))
        })?;

    let answer = answers.into_iter().find(|answer| answer.id == "plan");
    let (selected, comment) = answer.map(|answer| (answer.selected, answer.custom)).unwrap_or_default();
    // A comment may be a condition, so with one the plan is not approved as it stands.
    match comment.filter(|comment| !comment.trim().is_empty()) {
        None if selected == [APPROVE] => {
            call.agent.session().commit(PlanModeSet::new(false, Some(call.id.clone()))).await?;
            Ok(APPROVED)
        }
        None => Err(ToolError::new("PLAN_REJECTED", "the user wants you to keep planning")),
        Some(comment) => Err(ToolError::new("PLAN_REJECTED", format!("revise the plan; the user says: {comment}"))),
    }
}
