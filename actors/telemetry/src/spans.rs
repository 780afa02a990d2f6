//! The spans that are open, and which belongs under which.
//!
//! Spans open at live events, so that a parent is always there before its child. Turns and steps
//! close when the log says so.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use opentelemetry::Context;
use opentelemetry::trace::TraceContextExt;
use parking_lot::Mutex;
use tracing::{Dispatch, Span, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use troupe_messages::agent::Agent;
use troupe_messages::ids::SessionId;
use troupe_messages::llm::Request;
use troupe_messages::log::Event;
use troupe_messages::records::{At, Ending, StepEnd, TurnEnd};
use troupe_messages::session::{Logged, Session};
use troupe_messages::tools::{Call, Effects, INNER_CALL, Output};

use crate::genai::{Content, RequestSpan, cut, provider_name};

pub(crate) struct Spans {
    dispatch: Dispatch,
    content: Content,
    agents: Mutex<HashMap<SessionId, Open>>,
}

/// The spans of one loaded agent.
struct Open {
    session: Session,
    calls: HashMap<String, (Span, Effects)>,
    step: Option<(At, Span)>,
    /// The next turn may begin before the log has told of the last one's end.
    turns: BTreeMap<u32, Span>,
    /// The call that started each child.
    starters: HashMap<SessionId, Context>,
    /// For the children that no call accounts for.
    latest_turn: Context,
}

impl Open {
    /// A child may begin before the call that starts it has returned its id. Such calls are repeatable.
    fn starter_of(&self, child: &SessionId) -> Context {
        let mut running = self.calls.values().filter(|(_, effects)| *effects == Effects::Repeatable);
        match (self.starters.get(child), running.next(), running.next()) {
            (Some(starter), ..) => starter.clone(),
            (None, Some((only, _)), None) => reference(only),
            _ => self.latest_turn.clone(),
        }
    }
}

type Agents = HashMap<SessionId, Open>;

impl Spans {
    pub(crate) fn new(dispatch: Dispatch, content: Content) -> Self {
        Self { dispatch, content, agents: Mutex::default() }
    }

    pub(crate) fn turn_began(self: &Arc<Self>, agent: &Agent) {
        self.turn(&mut self.agents.lock(), agent);
    }

    pub(crate) fn request(self: &Arc<Self>, request: &Request) -> RequestSpan {
        let parent = request.agent.as_ref().and_then(|agent| self.step(&mut self.agents.lock(), agent));
        let config = &request.config;
        let span = self.open(parent, || {
            info_span!(
                parent: None, "request", otel.name = format!("chat {}", config.model), otel.kind = "client",
                gen_ai.operation.name = "chat", gen_ai.provider.name = provider_name(&config.provider),
                gen_ai.request.model = config.model,
                gen_ai.conversation.id = request.agent.as_ref().map(|agent| agent.id().as_str()),
            )
        });
        RequestSpan::new(span, request, self.content)
    }

    pub(crate) fn call_began(self: &Arc<Self>, call: &Call) {
        let agents = &mut *self.agents.lock();
        let span = self.take_call(agents, call);
        if let Some(open) = agents.get_mut(call.agent.id()) {
            open.calls.insert(call.id.to_string(), (span, call.tool.effects));
        }
    }

    pub(crate) fn call_ended(self: &Arc<Self>, call: &Call, output: &Output) {
        let agents = &mut *self.agents.lock();
        let span = self.take_call(agents, call);
        self.content.record(&span, "gen_ai.tool.call.arguments", || cut(&call.arguments.to_string()).into());
        self.content.record(&span, "gen_ai.tool.call.result", || cut(&output.text()).into());
        if let Some(code) = &output.error {
            self.content.fail(&span, code, &output.text());
        }
        let child = output.meta.as_ref().and_then(|meta| meta["childId"].as_str());
        if let Some((open, child)) = agents.get_mut(call.agent.id()).zip(child) {
            open.starters.insert(child.to_owned().into(), reference(&span));
        }
    }

    pub(crate) fn logged(&self, logged: &Logged) {
        let ends = |event: &&Event| event.is::<StepEnd>() || event.is::<TurnEnd>();
        for event in logged.events.iter().filter(ends) {
            let mut agents = self.agents.lock();
            let Some(open) = agents.get_mut(&logged.session) else { return };
            if let Some(StepEnd(ended)) = event.parse() {
                open.step.take_if(|(at, _)| *at == ended);
            } else if let Some(TurnEnd { turn, reason, .. }) = event.parse()
                && let Some(span) = open.turns.remove(&turn)
            {
                self.end_turn(&span, &reason);
            }
        }
    }

    pub(crate) fn close_all(&self) {
        std::mem::take(&mut *self.agents.lock()).into_values().for_each(|open| self.close(open));
    }

    /// Ends the spans of an agent whose last events may not have been heard yet.
    fn close(&self, open: Open) {
        let state = open.session.state();
        let ending = state.ending.as_ref().filter(|_| state.open.is_none()).unwrap_or(&Ending::Interrupted);
        open.turns.values().for_each(|span| self.end_turn(span, ending));
    }

    fn end_turn(&self, span: &Span, ending: &Ending) {
        span.set_attribute("troupe.turn.ending", ending.kind());
        match ending {
            Ending::Completed => {}
            Ending::Error { error } | Ending::Budget { error } => self.content.fail(span, &error.code, &error.message),
            other => self.content.fail(span, other.kind(), &other.to_string()),
        }
    }

    /// Parents are set by context: a span that held its parent would close it through the host's subscriber.
    fn open(&self, parent: Option<Context>, make: impl FnOnce() -> Span) -> Span {
        let span = tracing::dispatcher::with_default(&self.dispatch, make);
        let _ = span.set_parent(parent.unwrap_or_default());
        span.context(); // Starts its clock.
        span
    }

    /// The agent's open turn, whose span is opened if need be.
    fn turn(self: &Arc<Self>, agents: &mut Agents, agent: &Agent) -> Option<(At, Context)> {
        let (id, session) = (agent.id(), agent.session());
        let at = Some(session.state()).filter(|state| state.open.is_some())?.at;
        let above = agent.parent().and_then(|parent| agents.get(parent.id()));
        let parent = above.map(|above| above.starter_of(id));
        let open = agents.entry(id.clone()).or_insert_with(|| {
            let (spans, id) = (Arc::downgrade(self), id.clone());
            agent.ctx().defer(async move {
                let Some(spans) = spans.upgrade() else { return };
                let open = spans.agents.lock().remove(&id);
                open.into_iter().for_each(|open| spans.close(open));
            });
            let (calls, turns, starters, latest_turn) = Default::default();
            Open { session, calls, step: None, turns, starters, latest_turn }
        });
        let span = open.turns.entry(at.turn).or_insert_with(|| {
            let options = agent.options();
            // A child's label is the model's words, so it counts as content.
            let label = options.label.filter(|_| self.content == Content::Captured);
            let name = label.as_deref().unwrap_or(if agent.parent().is_some() { "subagent" } else { "troupe" });
            self.open(parent, || {
                info_span!(
                    parent: None, "turn", otel.name = format!("invoke_agent {name}"),
                    gen_ai.operation.name = "invoke_agent", gen_ai.agent.name = name,
                    gen_ai.provider.name = options.model.as_ref().map(|model| provider_name(&model.provider)),
                    gen_ai.conversation.id = id.as_str(), troupe.turn = i64::from(at.turn),
                )
            })
        });
        open.latest_turn = reference(span);
        Some((at, open.latest_turn.clone()))
    }

    /// The agent's open step likewise, or its turn between steps.
    fn step(self: &Arc<Self>, agents: &mut Agents, agent: &Agent) -> Option<Context> {
        let (at, turn) = self.turn(agents, agent)?;
        let open = agents.get_mut(agent.id())?;
        if !open.session.state().open.as_ref().is_some_and(|turn| turn.in_step) {
            return Some(turn);
        }
        open.step.take_if(|(earlier, _)| *earlier != at);
        let make = || info_span!(parent: None, "step", troupe.step = i64::from(at.step));
        Some(reference(&open.step.get_or_insert_with(|| (at, self.open(Some(turn), make))).1))
    }

    /// The call's span. One that policy refused has none yet.
    fn take_call(self: &Arc<Self>, agents: &mut Agents, call: &Call) -> Span {
        let (agent, id) = (&call.agent, call.id.as_str());
        if let Some((span, _)) = agents.get_mut(agent.id()).and_then(|open| open.calls.remove(id)) {
            return span;
        }
        let script = id.rsplit_once(INNER_CALL).and_then(|(outer, _)| agents.get(agent.id())?.calls.get(outer));
        let parent = script.map(|(span, _)| reference(span)).or_else(|| self.step(agents, agent));
        self.open(parent, || {
            info_span!(
                parent: None, "tool", otel.name = format!("execute_tool {}", call.name()),
                gen_ai.operation.name = "execute_tool", gen_ai.tool.name = call.name(), gen_ai.tool.call.id = id,
                gen_ai.tool.type = "function", gen_ai.conversation.id = agent.id().as_str(),
            )
        })
    }
}

/// A span's ids, which do not keep it open.
fn reference(span: &Span) -> Context {
    Context::new().with_remote_span_context(span.context().span().span_context().clone())
}
