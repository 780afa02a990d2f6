//! The `commands` service, and `/model`.

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::agent::{Agent, Options};
use troupe_messages::command::{self, Command, CommandDone, CommandOutcome, CommandRun, Commands};
use troupe_messages::ids::MessageId;
use troupe_messages::llm::{CallConfig, Llm};
use troupe_messages::session::{Durability, State};

/// Runs the slash commands that plugins register, and logs each run. The model sees none of it.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CommandRunner {}

impl Plugin for CommandRunner {
    const NAME: &'static str = "commands";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        Ok(ctx.provide::<dyn Commands>(Arc::new(self))?)
    }
}

#[async_trait]
impl Commands for CommandRunner {
    async fn run(&self, agent: &Agent, line: &str) -> Option<Result<String, Fault>> {
        let words = line.trim().strip_prefix('/')?;
        let (name, rest) = words.split_once(char::is_whitespace).unwrap_or((words, ""));
        let name = name.to_lowercase();
        let ctx = agent.ctx();
        if let Some(command) = ctx.entries::<Command>().named(&name) {
            return Some(run_logged(agent, command, rest.trim()).await);
        }
        command::list(&ctx, &agent.header().cwd).await.iter().find(|prompt| prompt.name == name)?;
        Some(agent.followup(line).await.map(|_| String::new()).map_err(Fault::from))
    }
}

async fn run_logged(agent: &Agent, command: &Command, rest: &str) -> Result<String, Fault> {
    let _loaded = agent.pin();
    let session = agent.session();
    let id = MessageId::random();
    session.append(CommandRun::new(id.clone(), command.name.clone(), rest.to_owned())).await?;
    let outcome = command.run(agent.clone(), rest.to_owned()).await;
    let done = match &outcome {
        Ok(text) => CommandDone::new(id, CommandOutcome::Success, text.clone()),
        Err(fault) => CommandDone::new(id, CommandOutcome::Error, troupe_kernel::describe(&**fault)),
    };
    // The command has run, and may have closed the agent; its outcome matters more than this record.
    let _ = session.append(done).await;
    outcome
}

/// Gives people `/model`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CommandModel {}

impl Plugin for CommandModel {
    const NAME: &'static str = "command-model";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let about = "Show the model, or change it: /model [provider/]name [effort]";
        Ok(ctx.register(Command::new("model", about, model))?)
    }
}

async fn model(agent: Agent, rest: String) -> Result<String, Fault> {
    let ctx = agent.ctx();
    let current = agent.options().model.ok_or("the agent's options name no model")?;
    let (name, effort) = match rest.split_whitespace().collect::<Vec<_>>()[..] {
        [] => return Ok(format!("The model is {}.", describe(&current))),
        [name] => (name, None),
        [name, effort] => (name, Some(effort.to_owned())),
        _ => return Err("usage: /model [provider/]name [effort]".into()),
    };
    let llm = ctx.await_service::<dyn Llm>().await?;
    let mut config = llm.parse_model(&ctx, name, &current);
    config.reasoning_effort = effort.or(config.reasoning_effort);
    llm.resolve(&ctx, &mut config.clone())?;

    let confirmation = format!("The model is now {}.", describe(&config));
    let change = move |state: &State| {
        let mut options: Options = state.latest().unwrap_or_default();
        options.model = Some(config);
        vec![options.into()]
    };
    agent.session().update(Durability::Synced, Box::new(change)).await?;
    Ok(confirmation)
}

fn describe(config: &CallConfig) -> String {
    let effort = config.reasoning_effort.as_ref().map(|effort| format!(", with effort {effort}"));
    format!("{}/{}{}", config.provider, config.model, effort.unwrap_or_default())
}
