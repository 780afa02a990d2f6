//! Counts since the server started, in Prometheus's text format.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use troupe_messages::agent::Agent;
use troupe_messages::llm::Usage;
use troupe_messages::log::Event;
use troupe_messages::records::{AssistantAttempt, AssistantMessage, ToolCalled, TurnEnd};

use crate::digest::{Charge, ends_request};

#[derive(Default)]
pub(crate) struct Metrics(Mutex<Counts>);

#[derive(Clone, Default)]
struct Counts {
    events: u64,
    replies: u64,
    failures: u64,
    calls: u64,
    restarts: u64,
    turns: BTreeMap<&'static str, u64>,
    usage: Usage,
}

impl Metrics {
    pub(crate) fn count(&self, events: &[Event]) {
        let mut counts = self.0.lock();
        for event in events {
            counts.events += 1;
            counts.replies += u64::from(event.is::<AssistantMessage>() && ends_request(event));
            counts.failures += u64::from(event.is::<AssistantAttempt>());
            counts.calls += u64::from(event.is::<ToolCalled>());
            if let Some(charge) = Charge::of(event) {
                counts.usage += charge.usage;
            } else if let Some(end) = event.parse::<TurnEnd>() {
                *counts.turns.entry(end.reason.kind()).or_default() += 1;
            }
        }
    }

    pub(crate) fn count_restart(&self) {
        self.0.lock().restarts += 1;
    }

    pub(crate) fn report(&self, loaded: &[Agent], asks: usize) -> String {
        let Counts { events, replies, failures, calls, restarts, turns, usage } = self.0.lock().clone();
        let running = loaded.iter().filter(|agent| agent.is_running()).count();
        let tokens = [
            ("input", usage.input_tokens),
            ("output", usage.output_tokens),
            ("cache_read", usage.cache_read_tokens),
            ("cache_write", usage.cache_write_tokens),
        ];
        [
            single("agents_loaded", "Agents in memory.", loaded.len() as u64),
            single("agents_running", "Agents in a turn.", running as u64),
            single("asks_pending", "Approvals and questions that wait for a person.", asks as u64),
            single("events_total", "Events logged.", events),
            single("tool_calls_total", "Tool calls started.", calls),
            single("actor_restarts_total", "Actors restarted after a failure.", restarts),
            labelled("model_requests_total", "Requests of steps.", "outcome", [("ok", replies), ("failed", failures)]),
            labelled("turns_total", "Turns ended.", "reason", turns),
            labelled("tokens_total", "Tokens that providers reported.", "kind", tokens),
        ]
        .concat()
    }
}

fn heading(name: &str, help: &str) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    format!("# HELP troupe_{name} {help}\n# TYPE troupe_{name} {kind}\n")
}

fn single(name: &str, help: &str, value: u64) -> String {
    format!("{}troupe_{name} {value}\n", heading(name, help))
}

fn labelled(name: &str, help: &str, label: &str, values: impl IntoIterator<Item = (&'static str, u64)>) -> String {
    let lines = values.into_iter().map(|(key, value)| format!("troupe_{name}{{{label}=\"{key}\"}} {value}\n"));
    std::iter::once(heading(name, help)).chain(lines).collect()
}
