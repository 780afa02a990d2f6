//! The permits of a tree, which its root's scope owns. A child holds one only while it works.

use troupe_kernel::Error;
use troupe_messages::agent::Agent;
use troupe_messages::ids::SessionId;
use troupe_permits::{Permit, Permits};

use super::placement;
use crate::tree::retry;

fn of_tree(agent: &Agent, limit: usize) -> Permits<SessionId> {
    Permits::of(&agent.root().ctx(), "subagent-permits", limit)
}

/// Waits for a permit for `holder`, which is `agent` or a child of it. Gives nothing if it needs no other.
pub(super) async fn acquire(
    agent: &Agent,
    holder: &SessionId,
    limit: usize,
) -> Result<Option<Permit<SessionId>>, Error> {
    retry(agent, agent.root(), || async move { of_tree(agent, limit).acquire(holder.clone()).await }).await
}

/// Takes back the permit of a child, if `is_idle` then says that it is not at work.
pub(super) fn release_if(child: &Agent, is_idle: fn(&Agent) -> bool) {
    if let Some(permits) = Permits::find(&child.root().ctx()) {
        let child = child.clone();
        permits.release_if(child.id().clone(), move || is_idle(&child));
    }
}

/// Runs `wait`, which is a wait for children. The agent holds no permit meanwhile, since they may need it.
pub(super) async fn suspended<T>(agent: &Agent, limit: usize, wait: impl Future<Output = T>) -> T {
    let _elsewhere = placement::of(agent).suspend(agent);
    let suspend = || async move {
        of_tree(agent, limit).suspend(agent.id().clone()).forgotten().await;
        Err::<std::convert::Infallible, _>(Error::Gone { actor: "subagent-permits".into() })
    };
    tokio::select! {
        biased;
        Ok(never) = retry(agent, agent.root(), suspend), if agent.parent().is_some() => match never {},
        done = wait => done,
    }
}
