//! Which sessions the web app has given work, so that it continues those when it starts.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_client::{Client, OpenOptions, Result};
use troupe_messages::agent::{Agent, Resume};
use troupe_messages::ids::SessionId;
use troupe_messages::log::Record;
use troupe_messages::session::State;

/// Whose unfinished work goes on when the server starts.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Unfinished {
    /// The sessions that were given work here. Others may have run under another policy.
    #[default]
    Own,
    /// Every session in troupe's home.
    All,
    None,
}

/// The web app has given this session work.
#[derive(Serialize, Deserialize)]
pub(crate) struct Attached {}

impl Record for Attached {
    const TYPE: &'static str = "web/attached";
}

fn is_attached(state: &State) -> bool {
    state.own::<Attached>().next().is_some()
}

/// Loads an agent that is about to be given work, and marks its tree.
pub(crate) async fn wake(client: &Client, id: &SessionId) -> Result<Agent> {
    if client.loaded(id).is_none() {
        let root = client.root_of(client.sessions().await?.header(id).await?).await?;
        client.open(OpenOptions::wake(root.id)).await?;
    }
    let agent = client.agents().await?.wake(id).await?;
    mark(&agent).await?;
    Ok(agent)
}

/// Marks the agent's tree as one to continue after a restart.
pub(crate) async fn mark(agent: &Agent) -> Result<()> {
    let session = agent.root().session();
    if !is_attached(&session.state()) {
        session.append(Attached {}).await?;
    }
    Ok(())
}

pub(crate) async fn continue_unfinished(client: Client, which: Unfinished) {
    if which == Unfinished::None {
        return;
    }
    let roots = match client.unfinished_roots(None).await {
        Ok(roots) => roots,
        Err(error) => return tracing::warn!("no work was continued: {error}"),
    };
    for id in roots {
        if let Err(error) = continue_root(&client, &id, which).await {
            tracing::warn!("session {id} was not continued: {error}");
        }
    }
}

async fn continue_root(client: &Client, id: &SessionId, which: Unfinished) -> Result<()> {
    if which == Unfinished::All || is_attached(&client.sessions().await?.inspect(id, None).await?) {
        client.open(OpenOptions::resume(id.clone(), Resume::Continue)).await?;
    }
    Ok(())
}
