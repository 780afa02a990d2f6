//! The provider of [`Questions`], and the tool that uses it.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::policy::{Answer, Question, QuestionRequest, Questions};
use troupe_messages::tools::{Call, Effects, Tool, ToolError};

const MAX_QUESTIONS: usize = 32;

/// Passes questions on to the front end that serves the user.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct UserQuestions {}

impl Plugin for UserQuestions {
    const NAME: &'static str = "user-questions";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide::<dyn Questions>(Arc::new(self))?)
    }
}

#[async_trait]
impl Questions for UserQuestions {
    async fn ask(&self, call: &Call, questions: Vec<Question>) -> Result<Vec<Answer>, ToolError> {
        let ids: HashSet<_> = questions.iter().map(|question| &question.id).collect();
        if !(1..=MAX_QUESTIONS).contains(&questions.len()) || ids.len() < questions.len() {
            return Err(ToolError::new(
                "INVALID_ARGS",
                format!("ask 1 to {MAX_QUESTIONS} questions, each with an id of its own"),
            ));
        }
        let root = call.agent.root().ctx();
        let answers = call.cancel.run_until_cancelled(root.serial(QuestionRequest::new(call.clone(), questions))).await;
        answers.ok_or_else(crate::aborted)??.ok_or_else(|| {
            ToolError::new("NO_PROVIDER", "nobody is there to answer; decide yourself, and say what you assumed")
        })
    }
}

/// The `ask_user_question` tool.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ToolAskUser {}

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    questions: Vec<Question>,
}

impl Plugin for ToolAskUser {
    const NAME: &'static str = "tool-ask-user";
    const INJECT: &'static [&'static str] = &[<dyn Questions>::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let user = ctx.service::<dyn Questions>()?;
        let description =
            "Ask the user for a choice or a fact that you cannot find out yourself, and wait for the answers.";
        let tool = Tool::new("ask_user_question", description, move |Arguments { questions }, call| {
            let user = user.clone();
            async move { Ok(serde_json::json!({ "answers": user.ask(&call, questions).await? }).to_string()) }
        });
        // A question that a crash left unanswered is simply asked again.
        Ok(ctx.register(tool.effects(Effects::Repeatable))?)
    }
}
