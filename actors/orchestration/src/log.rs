//! Reading and writing an agent's log, as several plugins do alike.

use tokio::sync::oneshot;
use troupe_messages::agent::Agent;
use troupe_messages::log::{Draft, Event, Record};
use troupe_messages::session::{Durability, Session, SessionError, State};
use troupe_messages::tools::ToolError;

/// The events of one type that this session itself wrote, without parsing them.
pub(crate) fn own_events<R: Record>(state: &State) -> &[Event] {
    let events = state.events::<R>();
    &events[events.partition_point(|event| event.seq < state.own_from)..]
}

/// How many turns the session has closed.
pub(crate) fn closed_turns(state: &State) -> u32 {
    state.at.turn - u32::from(state.open.is_some())
}

/// Waits until the agent's state shows the appends that are queued now. It is an error only if the log has failed for
/// good, so that the state never will. A session that restarts takes its agent's scope along.
pub(crate) async fn barrier(agent: &Agent) -> Result<(), SessionError> {
    match agent.session().append_all(Durability::Buffered, Vec::new()).await {
        Err(failure @ SessionError::Store(_)) => Err(failure),
        _ => Ok(()),
    }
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
