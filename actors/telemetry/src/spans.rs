//! The actor that owns the open spans, and knows which belongs under which.
//!
//! Spans open at live events, so that a parent is always there before its child. Turns and steps close when the log
//! says so. A crash ends the open turns as interrupted, and work that goes on gets new spans.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use opentelemetry::Context;
use opentelemetry::trace::TraceContextExt;
use tracing::{Span, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use troupe_kernel::{Actor, ActorCtx, Reply};
use troupe_messages::agent::Agent;
use troupe_messages::ids::SessionId;
use troupe_messages::records::{At, Ending, TurnEnd};
use troupe_messages::session::Session;
use troupe_messages::tools::{Call, Effects, INNER_CALL, Output};

use crate::genai::{Content, Tracer, cut, provider_name};

/// Where an agent was when an event happened. It may have moved on by the time that the event is handled.
pub(crate) struct Position {
    agent: Agent,
    /// None between turns.
    at: Option<At>,
    in_step: bool,
}

impl Position {
    pub(crate) fn of(agent: &Agent) -> Self {
        let session = agent.session();
        let state = session.state();
        let in_step = state.open.as_ref().is_some_and(|turn| turn.in_step);
        Self { agent: agent.clone(), at: state.open.as_ref().map(|_| state.at), in_step }
    }
}

pub(crate) enum Message {
    InTurn(Position),
    /// Asks for the span that a model request belongs under.
    Parent(Position, Reply<Option<Context>>),
    CallBegan(Position, Call),
    CallEnded(Position, Call, Arc<Output>),
    StepEnded(SessionId, At),
    TurnEnded(SessionId, TurnEnd),
    Unloaded(SessionId),
}

pub(crate) struct Spans {
    ctx: ActorCtx<Self>,
    tracer: Tracer,
    agents: HashMap<SessionId, AgentSpans>,
}

/// The open spans of one loaded agent.
struct AgentSpans {
    session: Session,
    content: Content,
    calls: HashMap<String, (Span, Effects)>,
    step: Option<(At, Span)>,
    /// The next turn may begin before the log has told of the last one's end.
    turns: BTreeMap<u32, Span>,
    /// The call that started each child.
    children: HashMap<SessionId, Context>,
    /// For the children that no call accounts for.
    latest_turn: Context,
}

impl AgentSpans {
    /// A child may begin before the call that starts it has returned its id. Such calls are repeatable.
    fn parent_of(&self, child: &SessionId) -> Context {
        let mut running = self.calls.values().filter(|(_, effects)| *effects == Effects::Repeatable);
        match (self.children.get(child), running.next(), running.next()) {
            (Some(call), ..) => call.clone(),
            (None, Some((only, _)), None) => reference(only),
            _ => self.latest_turn.clone(),
        }
    }
}

impl Drop for AgentSpans {
    /// The agent's last events may not have been heard yet, so this asks its log.
    fn drop(&mut self) {
        let state = self.session.state();
        let ending = state.ending.as_ref().filter(|_| state.open.is_none()).unwrap_or(&Ending::Interrupted);
        for span in self.turns.values() {
            self.content.end_turn(span, ending);
        }
    }
}

impl Actor for Spans {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::InTurn(position) => _ = self.turn(&position),
            Message::Parent(position, reply) => _ = reply.send(self.step(&position)),
            Message::CallBegan(position, call) => {
                let span = self.take_call(&position, &call);
                if let Some(open) = self.agents.get_mut(call.agent.id()) {
                    open.calls.insert(call.id.to_string(), (span, call.tool.effects));
                }
            }
            Message::CallEnded(position, call, output) => self.end_call(&position, &call, &output),
            Message::StepEnded(id, ended) => {
                if let Some(open) = self.agents.get_mut(&id) {
                    open.step.take_if(|(at, _)| *at == ended);
                }
            }
            Message::TurnEnded(id, end) => {
                if let Some(span) = self.agents.get_mut(&id).and_then(|open| open.turns.remove(&end.turn)) {
                    self.tracer.content.end_turn(&span, &end.reason);
                }
            }
            Message::Unloaded(id) => _ = self.agents.remove(&id),
        }
    }
}

impl Spans {
    pub(crate) fn new(ctx: ActorCtx<Self>, tracer: Tracer) -> Self {
        Self { ctx, tracer, agents: HashMap::new() }
    }

    fn end_call(&mut self, position: &Position, call: &Call, output: &Output) {
        let span = self.take_call(position, call);
        let content = self.tracer.content;
        content.record(&span, "gen_ai.tool.call.arguments", || cut(&call.arguments.to_string()).into());
        content.record(&span, "gen_ai.tool.call.result", || cut(&output.text()).into());
        if let Some(code) = &output.error {
            content.fail(&span, code, &output.text());
        }
        let child = output.meta.as_ref().and_then(|meta| meta["childId"].as_str());
        if let Some((open, child)) = self.agents.get_mut(call.agent.id()).zip(child) {
            open.children.insert(child.to_owned().into(), reference(&span));
        }
    }

    /// The agent's open turn, whose span is opened if need be.
    fn turn(&mut self, Position { agent, at, .. }: &Position) -> Option<Context> {
        let turn = at.as_ref()?.turn;
        let id = agent.id();
        let content = self.tracer.content;
        let parent = agent.parent().and_then(|parent| self.agents.get(parent.id())).map(|above| above.parent_of(id));
        let open = self.agents.entry(id.clone()).or_insert_with(|| {
            let spans = self.ctx.address().clone();
            let unloaded = Message::Unloaded(id.clone());
            agent.ctx().defer(async move { spans.tell(unloaded) });
            AgentSpans {
                session: agent.session(),
                content,
                calls: HashMap::new(),
                step: None,
                turns: BTreeMap::new(),
                children: HashMap::new(),
                latest_turn: Context::new(),
            }
        });
        let span = open.turns.entry(turn).or_insert_with(|| {
            let options = agent.options();
            // A child's label is the model's words, so it counts as content.
            let label = options.label.filter(|_| content == Content::Captured);
            let name = label.as_deref().unwrap_or(if agent.parent().is_some() { "subagent" } else { "troupe" });
            self.tracer.open(parent, || {
                info_span!(
                    parent: None, "turn", otel.name = format!("invoke_agent {name}"),
                    gen_ai.operation.name = "invoke_agent", gen_ai.agent.name = name,
                    gen_ai.provider.name = options.model.as_ref().map(|model| provider_name(&model.provider)),
                    gen_ai.conversation.id = id.as_str(), troupe.turn = i64::from(turn),
                )
            })
        });
        open.latest_turn = reference(span);
        Some(open.latest_turn.clone())
    }

    /// The agent's open step likewise, or its turn between steps.
    fn step(&mut self, position: &Position) -> Option<Context> {
        let turn = self.turn(position)?;
        let Some(at) = position.at.filter(|_| position.in_step) else { return Some(turn) };
        let open = self.agents.get_mut(position.agent.id())?;
        open.step.take_if(|(earlier, _)| *earlier != at);
        let make = || info_span!(parent: None, "step", troupe.step = i64::from(at.step));
        let (_, span) = open.step.get_or_insert_with(|| (at, self.tracer.open(Some(turn), make)));
        Some(reference(span))
    }

    /// The call's span. One that policy refused has none yet.
    fn take_call(&mut self, position: &Position, call: &Call) -> Span {
        let agent = call.agent.id();
        let id = call.id.as_str();
        if let Some((span, _)) = self.agents.get_mut(agent).and_then(|open| open.calls.remove(id)) {
            return span;
        }
        let script = id.rsplit_once(INNER_CALL).and_then(|(outer, _)| self.agents.get(agent)?.calls.get(outer));
        let parent = script.map(|(span, _)| reference(span)).or_else(|| self.step(position));
        self.tracer.open(parent, || {
            info_span!(
                parent: None, "tool", otel.name = format!("execute_tool {}", call.name()),
                gen_ai.operation.name = "execute_tool", gen_ai.tool.name = call.name(), gen_ai.tool.call.id = id,
                gen_ai.tool.type = "function", gen_ai.conversation.id = agent.as_str(),
            )
        })
    }
}

/// A span's ids, which do not keep it open.
fn reference(span: &Span) -> Context {
    Context::new().with_remote_span_context(span.context().span().span_context().clone())
}
