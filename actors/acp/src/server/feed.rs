//! Sends the client what happens in its sessions, and in all agents below them.

use std::collections::HashMap;
use std::sync::Arc;

use agent_client_protocol::Client;
use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::{
    ConfigOptionUpdate, CurrentModeUpdate, SessionNotification, SessionUpdate, ToolCall, ToolCallStatus,
    ToolCallUpdate, ToolCallUpdateFields,
};
use parking_lot::Mutex;
use troupe_kernel::Ctx;
use troupe_messages::agent::{Agent, Agents, Options, Setup};
use troupe_messages::content::text_of;
use troupe_messages::ids::SessionId;
use troupe_messages::log::Event;
use troupe_messages::records::Ending;
use troupe_messages::session::Logged;
use troupe_messages::subagent::{ChildFinished, ChildStarted};
use troupe_text::glimpse;

use super::settings;
use super::updates::{View, said};

pub(super) struct Feed {
    pub(super) ctx: Ctx,
    pub(super) client: ConnectionTo<Client>,
    /// The open sessions, and their subagents that are at work.
    views: Mutex<HashMap<SessionId, View>>,
    /// Held while options are sent, so that the newest arrive last.
    announcing: tokio::sync::Mutex<()>,
}

impl Feed {
    pub(super) fn start(ctx: &Ctx, client: ConnectionTo<Client>) -> Arc<Self> {
        let feed = Arc::new(Self { ctx: ctx.clone(), client, views: Mutex::default(), announcing: Default::default() });
        let [events, setups, starts, ends] = [(); 4].map(|()| feed.clone());
        ctx.on(move |logged: &Logged| events.hear(logged));
        ctx.on_parallel(move |setup: Arc<Setup>| {
            setups.adopt(&setup.agent);
            std::future::ready(Ok(()))
        });
        ctx.on(move |started: &ChildStarted| starts.started(started));
        ctx.on(move |finished: &ChildFinished| ends.finished(finished));
        feed
    }

    pub(super) fn follow(&self, agent: &Agent) {
        let view = View::of(agent);
        self.views.lock().insert(agent.id().clone(), view);
    }

    pub(super) fn follows(&self, id: &SessionId) -> bool {
        self.views.lock().contains_key(id)
    }

    pub(super) fn forget(&self, root: &SessionId) {
        self.views.lock().retain(|_, view| view.root != *root);
    }

    fn adopt(&self, agent: &Agent) {
        if agent.parent().is_some() && self.follows(agent.root().id()) {
            self.follow(agent);
        }
    }

    pub(super) fn agent(&self, id: &SessionId) -> Option<Agent> {
        self.ctx.service::<dyn Agents>().ok()?.get(id)
    }

    pub(super) fn send(&self, session: &SessionId, update: SessionUpdate) {
        // If the client has gone, the connection is about to end.
        let _ = self.client.send_notification(SessionNotification::new(session.to_string(), update));
    }

    /// Sends a stored conversation.
    pub(super) fn replay(&self, session: &SessionId, events: &[Event]) {
        let Some(mut view) = self.views.lock().get(session).cloned() else { return };
        let mut send = |update| self.send(session, update);
        for event in events.iter().filter(|event| event.kind != "assistant/chunk") {
            said(event).map(&mut send);
            view.hear(event, &mut send);
        }
    }

    fn hear(self: &Arc<Self>, Logged { session, events, .. }: &Logged) {
        let is_root = {
            let mut views = self.views.lock();
            let Some(view) = views.get_mut(session) else { return };
            let root = view.root.clone();
            events.iter().for_each(|event| view.hear(event, &mut |update| self.send(&root, update)));
            view.is_root()
        };
        // A slash command or an approved plan changes settings too.
        let switched = events.iter().any(|event| matches!(&*event.kind, "plan/mode" | "sandbox/mode"));
        if is_root
            && (switched || events.iter().any(Event::is::<Options>))
            && let Some(agent) = self.agent(session)
        {
            if let Some(mode) = settings::mode(&agent).filter(|_| switched) {
                self.send(session, SessionUpdate::CurrentModeUpdate(CurrentModeUpdate::new(mode)));
            }
            let feed = self.clone();
            self.ctx.detach(async move {
                let _alone = feed.announcing.lock().await;
                let options = ConfigOptionUpdate::new(settings::options(&agent).await);
                feed.send(agent.id(), SessionUpdate::ConfigOptionUpdate(options));
            });
        }
    }

    fn root_of(&self, agent: &SessionId) -> Option<SessionId> {
        let known = self.views.lock().get(agent).map(|view| view.root.clone());
        known.or_else(|| Some(self.agent(agent)?.root().id().clone()).filter(|root| self.follows(root)))
    }

    /// A subagent is shown as a call that lasts as long as its work.
    fn started(&self, ChildStarted { parent, child, label, .. }: &ChildStarted) {
        let Some(root) = self.root_of(parent) else { return };
        // One that is sent more work may still be loaded, and then has no setup.
        self.agent(child).inspect(|agent| self.adopt(agent));
        let call = ToolCall::new(child.to_string(), format!("Subagent: {}", glimpse(label)));
        self.send(&root, SessionUpdate::ToolCall(call.status(ToolCallStatus::InProgress)));
    }

    fn finished(&self, ChildFinished { parent, child, outcome, .. }: &ChildFinished) {
        let Some(root) = self.root_of(parent) else { return };
        let (status, report) = match &outcome.ending {
            Ending::Completed => (ToolCallStatus::Completed, text_of(&outcome.content)),
            other => (ToolCallStatus::Failed, format!("{other}\n\n{}", text_of(&outcome.content))),
        };
        let fields = ToolCallUpdateFields::new().status(status).content(vec![report.into()]);
        self.send(&root, SessionUpdate::ToolCallUpdate(ToolCallUpdate::new(child.to_string(), fields)));
        self.views.lock().remove(child);
    }
}
