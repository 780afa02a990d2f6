use futures::FutureExt;
use troupe_messages::agent::Agent;
use troupe_messages::log::Header;

use super::*;
use crate::records::Ancestor;

/// An agent that does nothing, and is never quiet.
pub(crate) async fn idle_proxy(owner: &Ctx) -> Result<Agent, Fault> {
    let ancestor = Ancestor { header: Header::new("task".into(), "/"), own_from: 0, settings: Vec::new() };
    let forward: proxy::Forward = Arc::new(|_, _| async { Ok(()) }.boxed());
    Ok(proxy::build(owner, &[ancestor], None, forward).await?.ok_or("there is an ancestor")?)
}
