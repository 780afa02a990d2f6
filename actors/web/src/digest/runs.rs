//! A session's workflow runs as timelines, from their journal.

use std::collections::BTreeMap;

use serde::Serialize;
use troupe_messages::ids::{RunId, SessionId};
use troupe_messages::log::{Event, Record};
use troupe_messages::workflow::{
    AgentEnd, AgentOutcome, AgentRetry, AgentStart, Report, Request, RunEnd, RunPause, RunStart, ScriptCall, StopReason,
};

#[derive(Clone, Default, Serialize)]
pub(crate) struct Runs(Vec<Run>);

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct Run {
    run_id: RunId,
    name: String,
    started_at: u64,
    ended_at: Option<u64>,
    stop_reason: Option<StopReason>,
    phases: Vec<Phase>,
    /// How often the script has called `agent()`. Those that wait their turn are not among `agents` yet.
    calls: usize,
    /// By the number of the script's call.
    #[serde(serialize_with = "as_list")]
    agents: BTreeMap<u64, Span>,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct Phase {
    title: String,
    started_at: u64,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct Span {
    id: SessionId,
    label: String,
    phase: Option<String>,
    started_at: u64,
    ended_at: Option<u64>,
    outcome: Option<AgentOutcome>,
    attempts: u32,
}

fn as_list<S: serde::Serializer>(spans: &BTreeMap<u64, Span>, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(spans.values())
}

impl Runs {
    /// Whether a run has neither ended nor paused.
    pub(crate) fn any_going(&self) -> bool {
        self.0.iter().any(|run| run.stop_reason.is_none())
    }

    pub(crate) fn any_paused(&self) -> bool {
        self.0.iter().any(|run| run.stop_reason == Some(StopReason::Budget))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn fold(&mut self, event: &Event) -> Option<()> {
        let time = event.time;
        match &*event.kind {
            RunStart::TYPE => {
                let RunStart { run_id, workflow, .. } = event.parse()?;
                let (ended_at, stop_reason, phases, calls, agents) = Default::default();
                self.0.push(Run {
                    run_id,
                    name: workflow.name,
                    started_at: time,
                    ended_at,
                    stop_reason,
                    phases,
                    calls,
                    agents,
                });
            }
            ScriptCall::TYPE => {
                let ScriptCall { run_id, request, .. } = event.parse()?;
                match (self.going(&run_id)?, request) {
                    (run, Request::Phase { title }) => run.phases.push(Phase { title, started_at: time }),
                    (run, Request::Agent { .. }) => run.calls += 1,
                    _ => {}
                }
            }
            AgentStart::TYPE => {
                let AgentStart { run_id, seq, label, phase, child_id: id, .. } = event.parse()?;
                let span = Span { id, label, phase, started_at: time, ended_at: None, outcome: None, attempts: 1 };
                self.going(&run_id)?.agents.entry(seq).or_insert(span);
            }
            AgentRetry::TYPE => {
                let retry: AgentRetry = event.parse()?;
                let span = self.going(&retry.run_id)?.agents.get_mut(&retry.seq)?;
                (span.id, span.attempts) = (retry.child_id, span.attempts + 1);
            }
            AgentEnd::TYPE => {
                let end: AgentEnd = event.parse()?;
                let span = self.going(&end.run_id)?.agents.get_mut(&end.seq)?;
                (span.ended_at, span.outcome) = (Some(time), Some(end.outcome));
            }
            RunEnd::TYPE | RunPause::TYPE => {
                let report: Report = super::data(event)?;
                let run = self.going(&report.run_id)?;
                (run.ended_at, run.stop_reason) = (Some(time), Some(report.stop_reason));
            }
            _ => {}
        }
        Some(())
    }

    /// The run that an event belongs to, which shows that it is not paused.
    fn going(&mut self, id: &RunId) -> Option<&mut Run> {
        let run = self.0.iter_mut().rfind(|run| run.run_id == *id)?;
        (run.ended_at, run.stop_reason) = (None, None);
        Some(run)
    }
}
