//! Counts since the server started, in Prometheus's text format.

use std::collections::BTreeMap;

use troupe_client::Charge;
use troupe_client::transcript::ends_request;
use troupe_messages::agent::Agent;
use troupe_messages::llm::Usage;
use troupe_messages::log::Event;
use troupe_messages::records::{AssistantAttempt, AssistantChunk, ToolCalled, TurnEnd};

#[derive(Clone, Default)]
pub(crate) struct Metrics {
    events: u64,
    replies: u64,
    failures: u64,
    calls: u64,
    restarts: u64,
    turns: BTreeMap<&'static str, u64>,
    usage: Usage,
}

impl Metrics {
    pub(super) fn count(&mut self, events: &[Event]) {
        for event in events.iter().filter(|event| !event.is::<AssistantChunk>()) {
            self.events += 1;
            self.calls += u64::from(event.is::<ToolCalled>());
            if ends_request(event) {
                // Most chunks never reach the hub, so they are counted here, where they are cited.
                self.events += event.source_event_seqs.len() as u64;
                let requests = if event.is::<AssistantAttempt>() { &mut self.failures } else { &mut self.replies };
                *requests += 1;
            }
            if let Some(charge) = Charge::of(event) {
                self.usage += charge.usage;
            } else if let Some(end) = event.parse::<TurnEnd>() {
                *self.turns.entry(end.reason.kind()).or_default() += 1;
            }
        }
    }

    pub(super) fn count_restart(&mut self) {
        self.restarts += 1;
    }

    pub(crate) fn report(self, loaded: &[Agent], asks: usize) -> String {
        let Self { events, replies, failures, calls, restarts, turns, usage } = self;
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
