//! The actor that sends the client what happens in its sessions, and in all agents below them.
//!
//! It holds only a [`View`] of each agent, which it builds anew from that agent's log after a crash.

use std::collections::HashMap;
use std::sync::Arc;

use agent_client_protocol::v1::schema::{
    ConfigOptionUpdate, CurrentModeUpdate, SessionConfigOption, SessionUpdate, ToolCall, ToolCallStatus,
    ToolCallUpdate, ToolCallUpdateFields,
};
use troupe_kernel::{Actor, ActorCtx, Address, Reply, SpawnHandle};
use troupe_messages::agent::{Agent, Options};
use troupe_messages::content::text_of;
use troupe_messages::ids::SessionId;
use troupe_messages::log::Event;
use troupe_messages::plan::PlanModeSet;
use troupe_messages::policy::ModeSet;
use troupe_messages::records::Ending;
use troupe_messages::session::Logged;
use troupe_messages::subagent::{ChildFinished, ChildStarted, Outcome};
use troupe_text::glimpse;

use super::updates::View;
use super::{Editor, settings};

pub(super) enum Message {
    /// Sends this agent's updates from here on.
    Follow(Agent),
    /// Sends no more of this root's tree.
    Forget(SessionId),
    Logged(SessionId, Arc<[Event]>),
    ChildStarted {
        parent: SessionId,
        child: SessionId,
        label: String,
    },
    ChildFinished {
        parent: SessionId,
        child: SessionId,
        outcome: Box<Outcome>,
    },
    Options(SessionId, Vec<SessionConfigOption>),
    /// Answered once all earlier updates are sent.
    Flush(Reply<()>),
}

pub(super) struct Feed {
    ctx: ActorCtx<Self>,
    editor: Editor,
    /// The open sessions, and their subagents that are at work.
    views: HashMap<SessionId, View>,
    /// The latest look-up of each session's options. A newer one cancels it, so that the newest arrive last.
    lookups: HashMap<SessionId, SpawnHandle>,
}

impl Feed {
    pub(super) fn spawn(editor: Editor) -> Address<Self> {
        let app = editor.client.ctx().clone();
        let feed = app.spawn_actor("acp-feed", move |ctx| {
            let editor = editor.clone();
            async move {
                let loaded = editor.client.agents().await?.loaded();
                let followed = loaded.iter().filter(|agent| editor.has_open(agent.root().id()));
                let views = followed.map(|agent| (agent.id().clone(), View::of(agent))).collect();
                Ok(Self { ctx, editor, views, lookups: HashMap::new() })
            }
        });
        let [events, starts, ends] = [(); 3].map(|()| feed.clone());
        app.on(move |logged: &Logged| events.tell(Message::Logged(logged.session.clone(), logged.events.clone())));
        app.on(move |ChildStarted { parent, child, label, .. }: &ChildStarted| {
            starts.tell(Message::ChildStarted { parent: parent.clone(), child: child.clone(), label: label.clone() });
        });
        app.on(move |ChildFinished { parent, child, outcome, .. }: &ChildFinished| {
            let outcome = Box::new(outcome.clone());
            ends.tell(Message::ChildFinished { parent: parent.clone(), child: child.clone(), outcome });
        });
        feed
    }

    fn follow(&mut self, agent: &Agent) {
        self.views.entry(agent.id().clone()).or_insert_with(|| View::of(agent));
    }

    fn logged(&mut self, session: SessionId, events: &[Event]) {
        let Some(view) = self.views.get_mut(&session) else { return };
        for event in events {
            view.updates(event).into_iter().for_each(|update| self.editor.send(&view.root, update));
        }
        // A slash command or an approved plan changes settings too.
        let switched = events.iter().any(|event| event.is::<PlanModeSet>() || event.is::<ModeSet>());
        if view.is_root()
            && (switched || events.iter().any(Event::is::<Options>))
            && let Some(agent) = self.editor.client.loaded(&session)
        {
            if let Some(mode) = settings::mode(&agent).filter(|_| switched) {
                self.editor.send(&session, SessionUpdate::CurrentModeUpdate(CurrentModeUpdate::new(mode)));
            }
            let lookup = async move { Message::Options(agent.id().clone(), settings::options(&agent).await) };
            if let Some(earlier) = self.lookups.insert(session, self.ctx.pipe(lookup)) {
                earlier.cancel();
            }
        }
    }

    fn root_of(&self, agent: &SessionId) -> Option<SessionId> {
        let loaded = || Some(self.editor.client.loaded(agent)?.root().id().clone());
        self.views.get(agent).map(|view| view.root.clone()).or_else(loaded).filter(|root| self.editor.has_open(root))
    }

    /// A subagent is shown as a call that lasts as long as its work.
    fn child_started(&mut self, parent: &SessionId, child: &SessionId, label: &str) {
        let Some(root) = self.root_of(parent) else { return };
        // One that is sent more work may still be loaded, and then has no setup.
        if let Some(agent) = self.editor.client.loaded(child) {
            self.follow(&agent);
        }
        let call = ToolCall::new(child.to_string(), format!("Subagent: {}", glimpse(label)));
        self.editor.send(&root, SessionUpdate::ToolCall(call.status(ToolCallStatus::InProgress)));
    }

    fn child_finished(&mut self, parent: &SessionId, child: &SessionId, outcome: &Outcome) {
        self.views.remove(child);
        let Some(root) = self.root_of(parent) else { return };
        let (status, report) = match &outcome.ending {
            Ending::Completed => (ToolCallStatus::Completed, text_of(&outcome.content)),
            other => (ToolCallStatus::Failed, format!("{other}\n\n{}", text_of(&outcome.content))),
        };
        let fields = ToolCallUpdateFields::new().status(status).content(vec![report.into()]);
        self.editor.send(&root, SessionUpdate::ToolCallUpdate(ToolCallUpdate::new(child.to_string(), fields)));
    }
}

impl Actor for Feed {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Follow(agent) => self.follow(&agent),
            Message::Forget(root) => {
                self.views.retain(|_, view| view.root != root);
                self.lookups.remove(&root);
            }
            Message::Logged(session, events) => self.logged(session, &events),
            Message::ChildStarted { parent, child, label } => self.child_started(&parent, &child, &label),
            Message::ChildFinished { parent, child, outcome } => self.child_finished(&parent, &child, &outcome),
            Message::Options(session, options) => {
                self.editor.send(&session, SessionUpdate::ConfigOptionUpdate(ConfigOptionUpdate::new(options)));
            }
            Message::Flush(reply) => _ = reply.send(()),
        }
    }
}
