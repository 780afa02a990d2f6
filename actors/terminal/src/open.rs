//! Finding or making the session of a conversation, and leaving it.

use troupe_kernel::{Ctx, Fault};
use troupe_messages::accounts::Accounts;
use troupe_messages::agent::{Agent, Agents, NewAgent, Options, Resume};
use troupe_messages::frontend::{new_session_id, patch_flags};
use troupe_messages::host::Host;
use troupe_messages::ids::SessionId;
use troupe_messages::llm::{CallConfig, DefaultModel};
use troupe_messages::remote;
use troupe_messages::session::{Query, Sessions};
use troupe_text::quoted;

use crate::Arguments;

/// A session that nothing speaks against opening.
pub(crate) enum Opening {
    New { preset: Option<String> },
    Stored { id: SessionId, changed: Option<Options>, unfinished: bool },
}

/// Refuses what can be refused before the terminal is taken over.
pub(crate) async fn choose(ctx: &Ctx, arguments: &Arguments) -> Result<Opening, Fault> {
    let (host, default) = (ctx.service::<Host>()?, ctx.service::<DefaultModel>()?.config.clone());
    let Some(named) = &arguments.resume else {
        check_key(ctx, &default).await?;
        return Ok(Opening::New { preset: arguments.preset.clone() });
    };
    let sessions = ctx.service::<dyn Sessions>()?;
    let header = match named {
        Some(id) => sessions.header(&id.as_str().into()).await?,
        None => {
            let (mut query, workspace) = (Query::default(), remote::host(ctx)?.cwd.clone());
            (query.cwd, query.limit) = (Some(workspace.clone()), Some(1));
            let none =
                || format!("{} has no session yet; `troupe sessions list` shows the others", workspace.display());
            sessions.list(query).await?.pop().ok_or_else(none)?.header
        }
    };
    let id = header.id.clone();
    if let Some(owner) = header.owner() {
        return Err(format!("session {id} is a subagent's; resume its parent, {owner}").into());
    }
    if !remote::disk(ctx).await.exists(&header.cwd).await? {
        return Err(format!("the workspace of session {id} is gone; restore {}", header.cwd.display()).into());
    }
    let state = sessions.inspect(&id, None).await?;
    let mut options: Options = state.latest().unwrap_or_default();
    let model = options.model.take().filter(|_| host.model.is_none()).unwrap_or(default);
    check_key(ctx, &model).await?;
    options.model = Some(model);
    Ok(Opening::Stored { id, changed: host.model.is_some().then_some(options), unfinished: state.has_work() })
}

async fn check_key(ctx: &Ctx, model: &CallConfig) -> Result<(), Fault> {
    let Ok(accounts) = ctx.service::<dyn Accounts>() else { return Ok(()) };
    let account = accounts.list().await.into_iter().find(|account| account.provider == model.provider);
    match account.and_then(|account| account.problem) {
        Some(problem) => {
            Err(format!("{problem}\n`--model provider/model` picks another provider; `troupe demo` needs no key")
                .into())
        }
        None => Ok(()),
    }
}

impl Opening {
    /// Loads the agent. Work that was cut short goes on.
    pub(crate) async fn open(self, ctx: &Ctx) -> Result<Agent, Fault> {
        let agents = ctx.await_service::<dyn Agents>().await?;
        Ok(match self {
            Self::New { preset } => {
                let mut new = NewAgent::new(new_session_id(), &remote::host(ctx)?.cwd);
                new.options.preset = preset;
                agents.create(new).await?
            }
            Self::Stored { id, changed: None, .. } => agents.wake(&id).await?,
            Self::Stored { id, changed: Some(options), unfinished } => {
                let how = if unfinished { Resume::Continue } else { Resume::Repair };
                agents.resume(&id, how, vec![options.into()]).await?
            }
        })
    }
}

/// Closes the agent, and gives the command that goes on with it. A session in which nothing was said is removed.
pub(crate) async fn leave(ctx: &Ctx, agent: &Agent) -> Result<Option<String>, Fault> {
    agent.close().await;
    let session = agent.session();
    let used = {
        let state = session.state();
        !state.seen.is_empty() || !state.history.is_empty() || state.records.contains_key("command/run")
    };
    if !used {
        // It may never have reached the disk.
        let _ = ctx.service::<dyn Sessions>()?.remove(agent.id()).await;
        return Ok(None);
    }
    Ok(Some(format!("troupe{} --resume={}", patch_flags(&*ctx.service::<Host>()?), quoted(agent.id().as_str()))))
}
