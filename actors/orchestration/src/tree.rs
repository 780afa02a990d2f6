//! Reaching the agents of a tree, and the actors in their scopes.

use troupe_kernel::{Error, State};
use troupe_messages::agent::Agent;

/// The agent, then each one above it.
pub(crate) fn and_above(agent: &Agent) -> impl Iterator<Item = &Agent> {
    std::iter::successors(Some(agent), |agent| agent.parent())
}

/// Makes a request for `agent` of an actor in the scope of `owner`, which is that agent or one above it.
///
/// The request is made again if a restart of the actor or the scope loses it, so it must be safe to repeat. An actor
/// that keeps crashing ends its owner, and so the repeats.
pub(crate) async fn retry<T, F>(agent: &Agent, owner: &Agent, request: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    loop {
        let scope = owner.ctx().cell().wait_for(|status| status.state == State::Running).await;
        match request().await {
            Err(gone @ Error::Gone { .. }) if scope.state.is_final() => {
                // The agent is unloaded next. An error before that would end a turn that should stay open.
                agent.ctx().cell().finished().await;
                return Err(gone);
            }
            Err(Error::Gone { .. }) => {}
            answer => return answer,
        }
    }
}
