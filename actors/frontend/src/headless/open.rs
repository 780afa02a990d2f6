//! Finding or making the agent of a run.

use std::path::Path;

use troupe_kernel::{Ctx, Fault};
use troupe_messages::agent::{Agent, Agents, Delivery, NewAgent, Options, OutputSchema, Resume};
use troupe_messages::frontend::new_session_id;
use troupe_messages::host::Host;
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::llm::DefaultModel;
use troupe_messages::log::Draft;
use troupe_messages::remote;
use troupe_messages::session::{Query, Sessions, State};
use troupe_messages::subagent::Budget;
use troupe_text::quoted;

use super::arguments::{Common, Continue, Start};
use super::console::Console;
use super::task;
use crate::work::{check_budget, check_schema, output_schema, root_of, unfinished_roots};

/// An agent at work, and the first event of that work.
pub(super) struct Opened {
    pub(super) agent: Agent,
    pub(super) from: Seq,
}

/// Gives the task to a new or a stored session.
pub(super) async fn start(ctx: &Ctx, console: &Console, start: &Start) -> Result<Opened, Fault> {
    let (host, agents) = (ctx.service::<Host>()?, ctx.service::<dyn Agents>()?);
    let task = task::read(start, console).await?;
    let schema = match &start.output_schema {
        Some(path) => Some(check_schema(super::workflow::read_json(&host.cwd.join(path)).await?).await?),
        None => None,
    };
    let agent = match start.session_id.as_deref().map(SessionId::from) {
        Some(id) => {
            let agent = adopt(ctx, &id, start.preset.as_deref()).await?;
            let mut records = changes(ctx, &start.common, &agent.session().state())?;
            // A schema belongs to the run that asks for it.
            if output_schema(&agent.session().state()) != schema {
                records.push(OutputSchema::new(schema).into());
            }
            for record in records {
                agent.session().append(record).await?;
            }
            // So that the repair of an earlier run is not reported as part of this one.
            agent.session().sync().await?;
            ctx.drain().await;
            agent
        }
        None => {
            let mut new = new_agent(ctx, &start.common)?;
            new.options.preset.clone_from(&start.preset);
            new.records.extend(schema.map(|schema| OutputSchema::new(Some(schema)).into()));
            agents.create(new).await?
        }
    };
    let from = agent.session().state().next_seq;
    console.follow(agent.header());
    agents.send(agent.id(), Delivery::Followup, task).await?;
    Ok(Opened { agent, from })
}

/// A new session in the working directory, under the limits given.
pub(super) fn new_agent(ctx: &Ctx, common: &Common) -> Result<NewAgent, Fault> {
    let mut new = NewAgent::new(new_session_id(), &remote::host(ctx)?.cwd);
    if common.has_limits() {
        let budget = common.budget(Budget::default());
        check_budget(ctx, &budget, Some(&ctx.service::<DefaultModel>()?.config))?;
        new.records.push(budget.into());
    }
    Ok(new)
}

async fn adopt(ctx: &Ctx, id: &SessionId, preset: Option<&str>) -> Result<Agent, Fault> {
    let (host, agents) = (remote::host(ctx)?, ctx.service::<dyn Agents>()?);
    let header = ctx.service::<dyn Sessions>()?.header(id).await?;
    if let Some(owner) = header.owner() {
        return Err(format!("session {id} is a subagent's; give the task to its parent, {owner}").into());
    }
    if header.cwd != host.cwd {
        return Err(format!("session {id} belongs to {}; run the command there", header.cwd.display()).into());
    }
    let agent = agents.resume(id, Resume::Repair, Vec::new()).await?;
    Ok(match preset {
        Some(preset) if agent.options().preset.as_deref() != Some(preset) => agents.switch_preset(id, preset).await?,
        _ => agent,
    })
}

/// Continues a stored tree.
pub(super) async fn resume(ctx: &Ctx, console: &Console, resume: &Continue) -> Result<Opened, Fault> {
    let sessions = ctx.service::<dyn Sessions>()?;
    let id = choose(&*sessions, &remote::host(ctx)?.cwd, resume).await?;
    let header = root_of(&*sessions, sessions.header(&id).await?).await?;
    if !remote::disk(ctx).await.exists(&header.cwd).await? {
        return Err(format!("the workspace of session {id} is gone; restore {}", header.cwd.display()).into());
    }
    let mut records = Vec::new();
    if resume.common.has_limits() || ctx.service::<Host>()?.model.is_some() {
        records = changes(ctx, &resume.common, &sessions.inspect(&header.id, None).await?)?;
    }
    console.follow(&header);
    let agent = ctx.service::<dyn Agents>()?.resume(&header.id, Resume::Continue, records).await?;
    let task = agent.session().state().history.iter().rfind(|node| node.message.source.kind == "user").cloned();
    Ok(Opened { agent, from: task.map_or(0, |task| task.seq) })
}

async fn choose(sessions: &dyn Sessions, workspace: &Path, resume: &Continue) -> Result<SessionId, Fault> {
    if let Some(id) = &resume.id {
        return Ok(id.as_str().into());
    }
    let here = workspace.display();
    if resume.last {
        let mut query = Query::default();
        (query.cwd, query.limit) = (Some(workspace.to_owned()), Some(1));
        let newest = sessions.list(query).await?.pop().map(|summary| summary.header.id);
        return newest.ok_or_else(|| format!("{here} has no session; `troupe sessions list` shows the others").into());
    }
    match &unfinished_roots(sessions, Some(workspace)).await?[..] {
        [] => Err(format!("no session in {here} was left in the middle of its work; name one, or use --last").into()),
        [only] => Ok(only.clone()),
        several => {
            let newest: String = several.iter().take(10).map(|id| format!("\n  {}", quoted(id.as_str()))).collect();
            Err(format!("{} sessions in {here} are unfinished; name one, or use --last:{newest}", several.len()).into())
        }
    }
}

/// The events that bring a stored session in line with the command line.
fn changes(ctx: &Ctx, common: &Common, stored: &State) -> Result<Vec<Draft>, Fault> {
    let (mut records, mut options) = (Vec::new(), stored.latest::<Options>().unwrap_or_default());
    if ctx.service::<Host>()?.model.is_some() {
        options.model = Some(ctx.service::<DefaultModel>()?.config.clone());
        records.push(options.clone().into());
    }
    if common.has_limits() {
        let budget = common.budget(stored.own().next_back().unwrap_or_default());
        check_budget(ctx, &budget, options.model.as_ref())?;
        records.push(budget.into());
    }
    Ok(records)
}
