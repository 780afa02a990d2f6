//! Agents that a profile starts at boot. They are no part of the loop, but dsh lists them in its row.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault};
use troupe_messages::agent::{AgentError, Agents, NewAgent};
use troupe_messages::ids::SessionId;
use troupe_messages::llm::DefaultModel;
use troupe_messages::machine::Machine;
use troupe_messages::session::SessionError;

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct StartupAgent {
    /// Its label.
    id: String,
    /// A session to create at the first boot and continue at later ones. Default: a new one each time.
    session_id: Option<String>,
    /// A session that must exist.
    resume_session_id: Option<String>,
    /// Its provider. Default: the profile's.
    provider: Option<String>,
    /// Its model. Default: the profile's.
    model: Option<String>,
    /// Its effort. Default: the profile's.
    reasoning_effort: Option<String>,
    /// Its longest reply. Default: the profile's.
    max_tokens: Option<u64>,
    /// Its workspace. Default: where troupe started.
    cwd: Option<PathBuf>,
}

pub(crate) async fn start(ctx: &Ctx, wanted: Vec<StartupAgent>) -> Result<(), Fault> {
    for agent in wanted {
        let agents = ctx.service::<dyn Agents>()?;
        let id = agent
            .resume_session_id
            .as_deref()
            .or(agent.session_id.as_deref())
            .map_or_else(SessionId::random, SessionId::from);
        let started = match agents.wake(&id).await {
            Err(AgentError::Session(SessionError::NotFound(_))) if agent.resume_session_id.is_none() => {
                let mut model = ctx.await_service::<DefaultModel>().await?.config.clone();
                model.provider = agent.provider.unwrap_or(model.provider);
                model.model = agent.model.unwrap_or(model.model);
                model.reasoning_effort = agent.reasoning_effort.or(model.reasoning_effort);
                model.max_tokens = agent.max_tokens.or(model.max_tokens);
                let mut new = NewAgent::new(id, Machine::of(ctx)?.host.cwd.join(agent.cwd.unwrap_or_default()));
                new.options.model = Some(model);
                new.options.label = Some(agent.id);
                agents.create(new).await
            }
            woken => woken,
        };
        ctx.keep(started?.pin());
    }
    Ok(())
}
