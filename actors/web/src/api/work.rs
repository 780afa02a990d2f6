//! Giving an agent work, stopping it, and answering it.

use actix_web::web;
use serde::Deserialize;
use serde_json::{Value, json};
use troupe_kernel::describe;
use troupe_messages::agent::{Delivery, Resume};
use troupe_messages::command::{self, Commands};
use troupe_messages::content::Message;
use troupe_messages::records::Cause;
use troupe_messages::subagent::{Budget, Subagents};
use troupe_messages::workflow::{Workflow, Workflows};

use super::{Answer, Id, Shared, done, setup};
use crate::asks::Response;
use crate::error::{Problem, Result};
use crate::hub::Attached;

const MAX_KEY_BYTES: usize = 256;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Prompt {
    text: String,
    #[serde(default)]
    delivery: Way,
    idempotency_key: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Way {
    #[default]
    Queue,
    Steer,
    Inject,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Line {
    line: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct GoOn {
    budget: Option<Budget>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Run {
    name: String,
    script: Option<String>,
    #[serde(default)]
    args: Value,
}

pub(super) async fn send(hub: Shared, id: Id, body: web::Json<Prompt>) -> Answer {
    let Prompt { text, delivery, idempotency_key } = body.into_inner();
    if text.trim().is_empty() {
        return Err(Problem::invalid("the message is empty"));
    }
    let message = match idempotency_key {
        Some(key) if (1..=MAX_KEY_BYTES).contains(&key.len()) => Message::user(text).with_id(format!("key-{key}")),
        Some(_) => return Err(Problem::invalid(format!("`idempotencyKey` must have 1 to {MAX_KEY_BYTES} bytes"))),
        None => Message::user(text),
    };
    let delivery = match delivery {
        Way::Queue => Delivery::Followup,
        Way::Steer => Delivery::Steer,
        Way::Inject => Delivery::Inject,
    };
    hub.attach(&id).await?;
    super::answer(json!({"messageId": hub.agents().await?.send(&id, delivery, message).await?}))
}

pub(super) async fn cancel(hub: Shared, id: Id) -> Answer {
    let agents = hub.agents().await?;
    // A child is stopped through its parent too, since one that is queued is not loaded.
    if let Some(parent) = hub.header(&id).await?.owner().and_then(|owner| agents.get(owner)) {
        hub.ctx.await_service::<dyn Subagents>().await?.interrupt(&parent, &id, Cause::user());
    }
    agents.get(&id).inspect(|agent| agent.cancel(Cause::user()));
    done()
}

pub(super) async fn go_on(hub: Shared, id: Id, body: web::Json<GoOn>) -> Answer {
    let (digest, mut records) = (hub.digest(&id).await?, Vec::new());
    if let Some(budget) = body.into_inner().budget {
        digest.model().map_or(Ok(()), |model| setup::check_budget(&hub, &budget, &model))?;
        records.push(budget.into());
    }
    records.extend((!digest.attached).then(|| Attached {}.into()));
    hub.agents().await?.resume(&id, Resume::Continue, records).await?;
    done()
}

pub(super) async fn commands(hub: Shared, id: Id) -> Answer {
    let scope = hub.agents().await?.get(&id).map_or_else(|| hub.ctx.clone(), |agent| agent.ctx());
    let workspace = hub.sessions().await?.header(&id).await?.cwd.clone();
    super::answer(json!({"commands": command::list(&scope, &workspace).await}))
}

pub(super) async fn command(hub: Shared, id: Id, body: web::Json<Line>) -> Answer {
    let (commands, agent) = (hub.ctx.await_service::<dyn Commands>().await?, hub.attach(&id).await?);
    // A page that is closed meanwhile must not cut the command short.
    let running = actix_web::rt::spawn(async move { commands.run(&agent, &body.line).await });
    let outcome =
        running.await.map_err(Problem::internal)?.ok_or_else(|| Problem::not_found("there is no such command"));
    super::answer(json!({"text": outcome?.map_err(|fault| Problem::conflict(describe(&*fault)))?}))
}

pub(super) async fn workflow(hub: Shared, id: Id, body: web::Json<Run>) -> Answer {
    let (workflows, Run { name, script, args }) = (hub.ctx.service::<dyn Workflows>()?, body.into_inner());
    let shipped = || workflows.shipped().into_iter().find(|shipped| shipped.name == name).map(|shipped| shipped.script);
    let missing = || Problem::invalid(format!("no shipped workflow is named {name:?}; give a `script`"));
    let mut workflow = Workflow::new(&name, script.or_else(shipped).ok_or_else(missing)?);
    workflow.args = args;
    super::answer(json!({"runId": workflows.start(&hub.attach(&id).await?, workflow).await?}))
}

pub(super) async fn asks(hub: Shared) -> Answer {
    super::answer(pending_asks(hub).await?)
}

pub(super) async fn pending_asks(hub: Shared) -> Result<Value> {
    let describe = move || hub.asks.pending().iter().map(|ask| ask.describe(&hub.markdown)).collect::<Value>();
    Ok(json!({"asks": web::block(describe).await?}))
}

pub(super) async fn answer(hub: Shared, id: web::Path<String>, body: web::Json<Response>) -> Answer {
    hub.asks.answer(&id, body.into_inner())?;
    done()
}
