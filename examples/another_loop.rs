//! Replaces the agent loop with a patch. This one answers from a table, and never asks a model.
//!
//! Inboxes, logs, cancelling, recovery and front ends are other plugins' work, so they go on as before.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe::messages::agent::{Loop, Turn};
use troupe::messages::content::{Block, Message, Role, Source};
use troupe::messages::log::Draft;
use troupe::messages::records::{AssistantMessage, At, Ending, InboxSpliced, Queue, StepEnd, StepStart, UserMessage};
use troupe::messages::session::{Durability, State};
use troupe::testing::{self, ScriptedModel};
use troupe::{Ctx, Fault, Plugin};

const PATCH: &str = "
- id: agent-loop
  disabled: true
- insert:
    - name: faq-loop
      config:
        answers:
          When are you open?: Nine to five.
";

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct FaqLoop {
    answers: Arc<BTreeMap<String, String>>,
}

impl Plugin for FaqLoop {
    const NAME: &'static str = "faq-loop";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide::<dyn Loop>(Arc::new(self))?)
    }
}

#[async_trait]
impl Loop for FaqLoop {
    async fn run(&self, turn: Turn) -> Result<Ending, Fault> {
        // One batch takes the question out of the inbox and answers it, so a crash cannot part the two.
        let faq = self.clone();
        turn.agent.session().update(Durability::Buffered, Box::new(move |state| faq.step(state))).await?;
        Ok(Ending::Completed)
    }
}

impl FaqLoop {
    fn step(&self, state: &State) -> Vec<Draft> {
        let steering = state.next_step.first().map(|queued| (Queue::NextStep, queued));
        let Some((queue, queued)) = steering.or(state.next_turn.first().map(|queued| (Queue::NextTurn, queued))) else {
            return Vec::new();
        };
        let text = self.answers.get(&queued.message.text()).map_or("I do not know.", String::as_str);
        let answer = Message::new(Role::Assistant, vec![Block::text(text)], Source::new(Self::NAME));
        let at = At::new(state.at.turn, state.at.step + 1);
        vec![
            InboxSpliced::new(queue, 0, 1, Vec::new()).into(),
            StepStart(at).into(),
            UserMessage(queued.message.clone()).into(),
            AssistantMessage::new(at.turn, at.step, answer.into()).into(),
            StepEnd(at).into(),
        ]
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = ScriptedModel::new([]).recording();
    let scratch = tempfile::tempdir()?;
    let troupe = testing::builder(scratch.path(), model.clone()).define::<FaqLoop>().patch(PATCH).start().await?;

    let agent = troupe.agent().create().await?;
    let answers = [agent.ask("When are you open?").await?, agent.ask("Why?").await?];
    println!("{answers:#?}");
    assert_eq!(answers, ["Nine to five.", "I do not know."]);
    assert!(model.requests().is_empty());

    troupe.shutdown().await;
    Ok(())
}
