//! A budget's limits and totals. Both are in the log of the agent that holds it, and nowhere else.

use troupe_messages::agent::Agent;
use troupe_messages::budget::{Budget, Spent};
use troupe_messages::session::{Durability, State};

/// A fork does not inherit a budget, since it does not inherit what was spent.
pub(super) fn limit(holder: &Agent) -> Option<Budget> {
    holder.session().state().own::<Budget>().next_back().filter(|limit| *limit != Budget::default())
}

pub(super) fn spent(holder: &Agent) -> Spent {
    holder.session().state().own().next_back().unwrap_or_default()
}

/// Logs new totals. The session applies `change` to its latest, so changes from many agents all count, and once.
pub(super) fn update(holder: &Agent, change: impl FnOnce(&mut Spent) + Send + 'static) {
    let update = move |state: &State| {
        let mut spent = state.own().next_back().unwrap_or_default();
        change(&mut spent);
        vec![spent.into()]
    };
    drop(holder.session().update(Durability::Synced, Box::new(update)));
}
