//! What all requests share, and the listeners that keep it current.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use troupe_kernel::{Ctx, Restarted};
use troupe_messages::agent::{Agent, Agents, Resume, StatusChanged};
use troupe_messages::frontend::take_asks;
use troupe_messages::ids::SessionId;
use troupe_messages::log::Record;
use troupe_messages::records::AssistantChunk;
use troupe_messages::session::{Logged, Query, Sessions};
use troupe_messages::store::{Paused, Store};

use crate::asks::Asks;
use crate::digest::Digests;
use crate::error::Result;
use crate::metrics::Metrics;
use crate::tail::Followers;
use crate::view::Markdown;

pub(crate) struct Hub {
    pub(crate) ctx: Ctx,
    pub(crate) asks: Arc<Asks>,
    pub(crate) digests: Digests,
    pub(crate) followers: Followers,
    pub(crate) markdown: Markdown,
    pub(crate) metrics: Metrics,
    /// The sessions whose logs cannot be written, and why.
    pub(crate) paused: Mutex<HashMap<SessionId, String>>,
    /// Marked whenever a list, a meter or a tree may have changed.
    pub(crate) changed: watch::Sender<()>,
}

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

impl Hub {
    pub(crate) fn start(ctx: &Ctx) -> Arc<Self> {
        let (asks, digests, followers, markdown, metrics, paused, changed) = Default::default();
        let hub = Arc::new(Self { ctx: ctx.clone(), asks, digests, followers, markdown, metrics, paused, changed });
        let [logs, statuses, restarts, pauses] = [(); 4].map(|()| hub.clone());
        ctx.on(move |logged: &Logged| logs.hear(logged));
        ctx.on(move |_: &StatusChanged| statuses.touch());
        ctx.on(move |_: &Restarted| {
            restarts.metrics.count_restart();
            restarts.touch();
        });
        ctx.on(move |Paused { session, cause, .. }: &Paused| {
            match cause {
                Some(cause) => pauses.paused.lock().insert(session.clone(), cause.clone()),
                None => pauses.paused.lock().remove(session),
            };
            pauses.touch();
        });
        take_asks(ctx, &hub.asks);
        hub
    }

    fn hear(&self, logged: &Logged) {
        self.followers.pass_on(logged);
        self.metrics.count(&logged.events);
        if !logged.events.iter().all(|event| event.is::<AssistantChunk>()) {
            if !self.is_shared() {
                self.digests.advance(logged);
            }
            self.touch();
        }
    }

    /// Whether other machines write to the store. Nothing tells of their events, so readers must ask.
    pub(crate) fn is_shared(&self) -> bool {
        self.ctx.service::<dyn Store>().is_ok_and(|store| store.is_shared())
    }

    pub(crate) fn touch(&self) {
        self.changed.send_replace(());
    }

    pub(crate) async fn agents(&self) -> Result<Arc<dyn Agents>> {
        Ok(self.ctx.await_service().await?)
    }

    pub(crate) async fn sessions(&self) -> Result<Arc<dyn Sessions>> {
        Ok(self.ctx.await_service().await?)
    }

    /// Loads an agent that is about to be given work, and marks its tree as one to continue after a restart.
    pub(crate) async fn attach(&self, id: &SessionId) -> Result<Agent> {
        let agent = self.agents().await?.wake(id).await?;
        let session = agent.root().session();
        if session.state().own::<Attached>().next().is_none() {
            session.append(Attached {}).await?;
        }
        Ok(agent)
    }

    /// Waits until a loaded session has stored and broadcast all that it has.
    pub(crate) async fn settle(&self, id: &SessionId) -> Result<()> {
        if let Some(agent) = self.agents().await?.get(id)
            && !self.paused.lock().contains_key(id)
        {
            // One that is closing does so itself.
            let _ = agent.session().sync().await;
        }
        Ok(())
    }

    pub(crate) async fn continue_unfinished(self: Arc<Self>, which: Unfinished) {
        let roots = self.unfinished_roots(which).await;
        for id in roots.inspect_err(|error| tracing::warn!("no work was continued: {error}")).unwrap_or_default() {
            let resumed = async { Ok(self.agents().await?.resume(&id, Resume::Continue, Vec::new()).await?) };
            if let Result::<Agent>::Err(error) = resumed.await {
                tracing::warn!("session {id} was not continued: {error}");
            }
        }
    }

    async fn unfinished_roots(&self, which: Unfinished) -> Result<HashSet<SessionId>> {
        let (mut query, mut roots) = (Query::default(), HashSet::new());
        (query.children, query.unfinished) = (true, true);
        let found = if which == Unfinished::None { Vec::new() } else { self.sessions().await?.list(query).await? };
        // dsh may still be running its own sessions.
        for summary in found.into_iter().filter(|summary| !summary.foreign) {
            let Ok(owners) = self.owners(&summary.header).await else { continue };
            let root = owners.into_iter().next().unwrap_or(summary.header.id);
            if which == Unfinished::All || self.digest(&root).await.is_ok_and(|digest| digest.attached) {
                roots.insert(root);
            }
        }
        Ok(roots)
    }
}
