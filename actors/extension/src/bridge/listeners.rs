//! A plugin's listeners, for each of the four dispatch modes.

use std::num::NonZeroU32;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use troupe_kernel::{Ctx, Emit, Fault, Next, Parallel, Serial, Waterfall};
use troupe_messages::agent::Agent;
use troupe_messages::log::Record;
use troupe_messages::records::AssistantChunk;
use troupe_messages::session::Logged;
use troupe_messages::tools::{Call, CheckCall};

use super::catalogue::{EMIT, bridged_events};
use super::link::{Exchange, Link, Step};
use super::tools::show_call;
use super::{LISTENER_LIMIT, limit_of, show_agent};

/// An item of a manifest's `listeners`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Wish {
    pub(super) event: String,
    /// For an event about a call: only calls of these tools.
    tools: Option<Vec<String>>,
    /// For `session/event`: only these types.
    types: Option<Vec<String>>,
    timeout_ms: Option<NonZeroU32>,
}

pub(super) struct Listener {
    wish: Wish,
    index: usize,
    mode: &'static str,
    link: Arc<Link>,
}

/// Whom an event is about.
pub(super) enum Subject<'a> {
    Nobody,
    Agent(&'a Agent),
    Call(&'a Call),
}

/// An event as a plugin sees it.
pub(super) trait Told: Send + Sync + 'static {
    fn subject(&self) -> Subject<'_>;

    /// Its data, besides that of its subject.
    fn fields(&self) -> Value;
}

/// A serial event that a plugin can end.
pub(super) trait Bailed: Serial + Told {
    fn bail(answer: Value) -> Result<Self::Bail, Fault>;
}

/// A waterfall that a plugin can stand in.
pub(super) trait Wrapped: Waterfall + Told {
    /// The event for the rest of the chain, with the `changes` that were given to `next`, if any.
    fn pass_on(&self, changes: Value) -> Result<Self, Fault>;

    /// What `next` gives the plugin.
    fn show(output: &mut Self::Output) -> impl Future<Output = Value> + Send;

    /// The plugin's own answer. `inner` is what `next` last gave.
    fn conclude(&self, answer: Value, inner: Option<Self::Output>) -> Result<Self::Output, Fault>;
}

impl Wish {
    /// Whether it can do no more than watch and deny.
    pub(super) fn is_modest(&self) -> bool {
        self.event == CheckCall::NAME || bridged_events().iter().any(|it| it.name == self.event && it.mode == EMIT)
    }

    pub(super) fn grant(self, ctx: &Ctx, link: &Arc<Link>, index: usize) -> Result<(), Fault> {
        let Some(event) = bridged_events().iter().find(|event| event.name == self.event) else {
            let names: Vec<_> = bridged_events().iter().map(|event| event.name).collect();
            return Err(format!("there is no event `{}`; expected one of: {}", self.event, names.join(", ")).into());
        };
        (event.attach)(ctx, Arc::new(Listener { wish: self, index, mode: event.mode, link: link.clone() }));
        Ok(())
    }
}

impl Listener {
    /// Nothing if the plugin did not ask for this one.
    fn begin(&self, event: &impl Told) -> Option<Exchange> {
        let (mut data, agent) = match event.subject() {
            Subject::Nobody => (json!({}), None),
            Subject::Agent(agent) => (json!({ "agent": show_agent(agent) }), Some(agent)),
            Subject::Call(call) if !among(&self.wish.tools, call.name()).unwrap_or(true) => return None,
            Subject::Call(call) => (show_call(call), Some(&call.agent)),
        };
        if let (Some(data), Value::Object(fields)) = (data.as_object_mut(), event.fields()) {
            data.extend(fields);
        }
        Some(self.send(data, agent))
    }

    fn send(&self, data: Value, agent: Option<&Agent>) -> Exchange {
        let mut params = json!({ "listener": self.index, "event": self.wish.event, "mode": self.mode });
        params["data"] = data;
        self.link.begin("event", params, agent, limit_of(self.wish.timeout_ms, LISTENER_LIMIT))
    }

    async fn answer(&self, event: &impl Told) -> Result<Value, Fault> {
        match self.begin(event) {
            Some(exchange) => exchange.answer().await,
            None => Ok(Value::Null),
        }
    }

    async fn wrap<E: Wrapped>(&self, event: E, next: Next<E>) -> Result<E::Output, Fault> {
        let Some(mut exchange) = self.begin(&event) else { return next.run(event).await };
        let (mut inner, mut shown, mut failed) = (None, Value::Null, None);
        let answer = loop {
            match exchange.step().await? {
                Step::Callback(mut callback) if callback.method == "next" => {
                    let changes = callback.params.get_mut("changes").map(Value::take).unwrap_or_default();
                    match async { next.run(event.pass_on(changes)?).await }.await {
                        Ok(mut output) => {
                            shown = E::show(&mut output).await;
                            (inner, failed) = (Some(output), None);
                            callback.answer(Ok(shown.clone()));
                        }
                        Err(fault) => {
                            callback.answer(Err(fault.to_string().into()));
                            (inner, failed) = (None, Some(fault));
                        }
                    }
                }
                Step::Callback(callback) => callback.refuse(),
                Step::Done(answer) => break answer,
            }
        };
        match (answer, inner, failed) {
            // A plugin cannot turn a later policy's failure into consent.
            (answer, _, Some(fault)) if E::POLICY || !answer.as_ref().is_ok_and(|own| !own.is_null()) => Err(fault),
            (Err(refusal), ..) => Err(refusal.into()),
            (Ok(answer), Some(inner), _) if answer.is_null() || answer == shown => Ok(inner),
            // It only looked.
            (Ok(Value::Null), ..) => next.run(event).await,
            (Ok(answer), inner, _) => event.conclude(answer, inner),
        }
    }
}

fn among(filter: &Option<Vec<String>>, name: &str) -> Option<bool> {
    Some(filter.as_ref()?.iter().any(|wanted| wanted == name))
}

pub(super) fn emit<E: Emit + Told>(ctx: &Ctx, listener: Arc<Listener>) {
    ctx.on(move |event: &E| listener.begin(event).into_iter().for_each(Exchange::forget));
}

/// One notice for each log event. Chunks are many, so they must be asked for by name.
pub(super) fn logged(ctx: &Ctx, listener: Arc<Listener>) {
    ctx.on(move |logged: &Logged| {
        let wanted = |kind: &str| among(&listener.wish.types, kind).unwrap_or(kind != AssistantChunk::TYPE);
        for event in logged.events.iter().filter(|event| wanted(&event.kind)) {
            listener.send(json!({ "sessionId": logged.session, "event": event }), None).forget();
        }
    });
}

pub(super) fn parallel<E: Parallel + Told>(ctx: &Ctx, listener: Arc<Listener>) {
    ctx.on_parallel(move |event: Arc<E>| {
        let listener = listener.clone();
        async move { listener.answer(&*event).await.map(drop) }
    });
}

pub(super) fn serial<E: Bailed>(ctx: &Ctx, listener: Arc<Listener>) {
    ctx.on_serial(move |event: Arc<E>| {
        let listener = listener.clone();
        async move { Some(listener.answer(&*event).await?).filter(|answer| !answer.is_null()).map(E::bail).transpose() }
    });
}

pub(super) fn waterfall<E: Wrapped>(ctx: &Ctx, listener: Arc<Listener>) {
    ctx.around(move |event: E, next| {
        let listener = listener.clone();
        async move { listener.wrap(event, next).await }
    });
}
