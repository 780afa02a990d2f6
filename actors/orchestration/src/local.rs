//! State that belongs to one loaded agent. It is made on first use and ends with the agent's scope.

use std::sync::Arc;

use tokio::sync::oneshot;
use troupe_kernel::Entry;
use troupe_messages::agent::Agent;
use troupe_messages::fleet::Fleet;
use troupe_messages::log::{Draft, Event, Record};
use troupe_messages::session::{Durability, Session, State};
use troupe_messages::tools::ToolError;

struct Local<T>(Arc<T>);

impl<T: Send + Sync + 'static> Entry for Local<T> {
    fn name(&self) -> &str {
        std::any::type_name::<T>()
    }
}

/// The agent's `T`, if it has one.
pub(crate) fn get<T: Send + Sync + 'static>(agent: &Agent) -> Option<Arc<T>> {
    agent.ctx().entries::<Local<T>>().first().map(|local| local.0.clone())
}

/// The agent's `T`. If two callers make one at once, both get the same.
pub(crate) fn get_or<T: Send + Sync + 'static>(agent: &Agent, make: impl FnOnce() -> Arc<T>) -> Arc<T> {
    get(agent).unwrap_or_else(|| {
        let made = make();
        match agent.ctx().register(Local(made.clone())) {
            Ok(()) => made,
            Err(_) => get(agent).unwrap_or(made),
        }
    })
}

/// The fleet that this process is a worker of, if any.
pub(crate) fn fleet(agent: &Agent) -> Option<Arc<dyn Fleet>> {
    agent.ctx().service().ok()
}

/// The agent, then each one above it.
pub(crate) fn and_above(agent: &Agent) -> impl Iterator<Item = &Agent> {
    std::iter::successors(Some(agent), |agent| agent.parent())
}

/// The events of one type that this session itself wrote, without parsing them.
pub(crate) fn own_events<R: Record>(state: &State) -> &[Event] {
    let events = state.events::<R>();
    &events[events.partition_point(|event| event.seq < state.own_from)..]
}

/// How many turns the session has closed.
pub(crate) fn closed_turns(state: &State) -> u32 {
    state.at.turn - u32::from(state.open.is_some())
}

/// Appends what `decide` makes of the state at that very moment, or gives its refusal.
pub(crate) async fn decide(
    session: &Session,
    durability: Durability,
    decide: impl FnOnce(&State) -> Result<Vec<Draft>, ToolError> + Send + 'static,
) -> Result<(), ToolError> {
    let (refuse, mut refusal) = oneshot::channel();
    let update = move |state: &State| decide(state).map_err(|error| refuse.send(error)).unwrap_or_default();
    session.update(durability, Box::new(update)).await?;
    refusal.try_recv().map_or(Ok(()), Err)
}
