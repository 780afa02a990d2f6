//! What both front ends ask about a tree of agents.

use std::collections::HashSet;
use std::path::Path;

use serde_json::Value;
use troupe_kernel::{Ctx, Fault};
use troupe_messages::agent::OutputSchema;
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::llm::CallConfig;
use troupe_messages::log::Header;
use troupe_messages::session::{Query, SessionError, Sessions, State};
use troupe_messages::subagent::{Budget, Budgets};
use troupe_messages::workflow::{Report, RunStart};

/// The stored session at the top of the tree that `header` is in.
pub(crate) async fn root_of(sessions: &dyn Sessions, mut header: Header) -> Result<Header, SessionError> {
    // Bounded by the depth, so that damaged headers that name each other cannot loop.
    for _ in 0..header.delegation_depth {
        let Some(owner) = header.owner() else { break };
        header = sessions.header(owner).await?;
    }
    Ok(header)
}

/// The roots of the trees that have unfinished work anywhere in them, newest first.
pub(crate) async fn unfinished_roots(
    sessions: &dyn Sessions,
    workspace: Option<&Path>,
) -> Result<Vec<SessionId>, SessionError> {
    let mut query = Query::default();
    (query.children, query.unfinished) = (true, true);
    let (mut roots, mut seen) = (Vec::new(), HashSet::new());
    // dsh may still be running its own sessions. A child's workspace need not be its root's.
    for summary in sessions.list(query).await?.into_iter().filter(|summary| !summary.foreign) {
        let Ok(root) = root_of(sessions, summary.header).await else { continue };
        if workspace.is_none_or(|workspace| root.cwd == workspace) && seen.insert(root.id.clone()) {
            roots.push(root.id);
        }
    }
    Ok(roots)
}

/// The newest workflow run that a person started in this session: its first event, and its report if it has stopped.
pub(crate) fn persons_run(state: &State) -> Option<(Seq, Option<Report>)> {
    let own = state.events::<RunStart>().iter().rev().take_while(|event| event.seq >= state.own_from);
    let mut starts = own.filter_map(|event| Some((event.seq, event.parse::<RunStart>()?)));
    let (seq, start) = starts.find(|(_, start)| start.call_id.is_none())?;
    Some((seq, Report::of(state, &start.run_id)))
}

/// Refuses a budget that would not be kept. Without `model`, a missing price is found at the first request.
pub(crate) fn check_budget(ctx: &Ctx, budget: &Budget, model: Option<&CallConfig>) -> Result<(), Fault> {
    let budgets = ctx.service::<dyn Budgets>().map_err(|_| "no plugin enforces budgets; enable the row `budget`")?;
    Ok(model.map_or(Ok(()), |model| budgets.check(ctx, budget, model))?)
}

/// Refuses a schema that no value could be checked against, before a model is paid to fill it.
pub(crate) async fn check_schema(schema: Value) -> Result<Value, Fault> {
    let check = move || match jsonschema::Validator::new(&schema) {
        Ok(_) => Ok(schema),
        Err(error) => Err(format!("the output schema is not a valid JSON Schema: {error}").into()),
    };
    tokio::task::spawn_blocking(check).await?
}

/// The output schema in force. A fork inherits none.
pub(crate) fn output_schema(state: &State) -> Option<Value> {
    state.own::<OutputSchema>().next_back()?.schema
}
