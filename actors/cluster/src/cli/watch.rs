//! `troupe cluster status` and `watch`. Temporal says whether a task runs, and its log says the rest.

use std::collections::HashSet;
use std::io::IsTerminal;
use std::pin::pin;
use std::time::{Duration, Instant};

use serde::Serialize;
use troupe_kernel::{Fault, describe};
use troupe_messages::frontend::{self, complain};
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::log::{Event, Header};
use troupe_messages::records::ToolCalled;
use troupe_messages::session::SessionError;
use troupe_messages::workflow::{AgentEnd, AgentStart};
use troupe_text::{glimpse, plain, quoted};

use super::client::Client;
use super::outcome::{Outcome, Phase};
use super::print;
use crate::brief::{Ask, Taken};
use crate::link::Address;

pub(super) const EXIT_CODES: &str = "Exit codes: 0 done, 1 failed or cancelled, 3 a budget ran out";
const TICK: Duration = Duration::from_millis(250);
/// How often a workflow's count is shown, and how long a task waits for a worker before that is said.
const REMINDER: Duration = Duration::from_secs(5);
const MAX_LISTED: usize = 100;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Status {
    id: SessionId,
    pub(super) state: Phase,
    queue: String,
    worker: Option<String>,
    attempt: Option<i32>,
    /// The cause of its state, a workflow's counts, or why its last attempt failed.
    remark: Option<String>,
    agents_started: usize,
    agents_ended: usize,
    branch: Option<String>,
    asks: Vec<Ask>,
    answer: Option<String>,
}

/// How far a task's log has been shown.
#[derive(Default)]
struct Tail {
    next: Seq,
    taken: bool,
    agents: (usize, usize),
    asks: HashSet<String>,
}

impl Client {
    pub(super) async fn look_at(&self, task: &Header) -> Result<Status, Fault> {
        let (at, brief) = (Address::of(task), self.brief(&task.id).await?);
        let progress = self.link.progress(&at).await?;
        let state = self.sessions.inspect(&task.id, None).await?;
        let outcome = match &progress {
            Some(progress) => {
                let phase = if progress.worker.is_some() { Phase::Running } else { Phase::Queued };
                Outcome { phase, answer: None, remark: progress.last_failure.clone() }
            }
            None => with_failure(Outcome::of(&state), self.link.result(&at).await.err()),
        };
        let count = |kind: &str| state.records.get(kind).map_or(0, Vec::len);
        Ok(Status {
            id: task.id.clone(),
            state: outcome.phase,
            queue: brief.queue,
            attempt: progress.as_ref().map(|progress| progress.attempt),
            worker: progress.and_then(|progress| progress.worker),
            remark: outcome.remark,
            agents_started: count("subagent/queued"),
            agents_ended: count("subagent/settled"),
            branch: brief.git.map(|source| source.branch),
            asks: self.asks(task).await?,
            answer: outcome.answer,
        })
    }

    pub(super) async fn status(&self, task: &Header, json: bool) -> Result<(), Fault> {
        let status = self.look_at(task).await?;
        if json {
            return print(serde_json::to_string(&status)?);
        }
        let agents = format!("{} of {} ended", status.agents_ended, status.agents_started);
        let attempt = status.attempt.filter(|attempt| *attempt > 1).map(|attempt| attempt.to_string());
        let lines = [
            ("task", Some(status.id.to_string())),
            ("state", Some(word(status.state))),
            ("queue", Some(status.queue)),
            ("worker", status.worker),
            ("attempt", attempt),
            ("agents", Some(agents).filter(|_| status.agents_started > 0)),
            ("branch", status.branch),
            ("remark", status.remark),
            ("answer", status.answer.as_deref().map(glimpse)),
        ];
        let asks = status.asks.iter().map(|ask| ("asks", Some(question(task, ask))));
        let line = |(name, text): (&str, Option<String>)| {
            Some(format!("{name:8}{}", plain(&text?).replace('\n', "\n        ")))
        };
        print(lines.into_iter().chain(asks).filter_map(line).collect::<Vec<_>>().join("\n"))
    }

    pub(super) async fn list(&self, json: bool) -> Result<(), Fault> {
        let running = self.link.running_tasks(MAX_LISTED + 1).await?;
        for id in running.iter().take(MAX_LISTED) {
            let task = match self.sessions.header(id).await {
                // Another fleet, with a store of its own, may share the namespace.
                Err(SessionError::NotFound(_)) => continue,
                task => task?,
            };
            let status = self.look_at(&task).await?;
            let asking = if status.asks.is_empty() { "" } else { "  waits for approval" };
            let worker = status.worker.as_deref().unwrap_or("-");
            let line = plain(&format!("{id}  {:9}  {}  {worker}{asking}", word(status.state), status.queue));
            print(if json { serde_json::to_string(&status)? } else { line })?;
        }
        match running.len() {
            0 => complain("no task is running"),
            listed if listed > MAX_LISTED => {
                complain(&format!("those are the newest {MAX_LISTED}; Temporal's own UI lists all"))
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) async fn watch(&self, task: &Header, json: bool) -> Result<u8, Fault> {
        let (at, brief) = (Address::of(task), self.brief(&task.id).await?);
        let (mut ended, mut tail, mut reminded) = (pin!(self.link.result(&at)), Tail::default(), Instant::now());
        let mut said = String::new();
        let failure = loop {
            let ended = tokio::time::timeout(TICK, &mut ended).await;
            // A task outlives an outage of the store, and so does a look at it.
            while let Err(fault) = self.show(task, &mut tail, json).await {
                match fault.downcast_ref() {
                    Some(SessionError::Store(_)) => complain(&describe(&*fault)),
                    _ => return Err(fault),
                }
                tokio::time::sleep(REMINDER).await;
            }
            if let Ok(ended) = ended {
                break ended.err();
            }
            let news = match tail.agents {
                _ if !tail.taken => format!("waiting for a worker of the queue {}", brief.queue),
                (0, _) => continue,
                (started, ended) => format!("{ended} of the {started} agents so far have ended"),
            };
            if reminded.elapsed() >= REMINDER && news != said {
                complain(&news);
                (reminded, said) = (Instant::now(), news);
            }
        };
        let outcome = with_failure(Outcome::of(&self.sessions.inspect(&task.id, None).await?), failure);
        if let Some(answer) = outcome.answer.filter(|_| !json) {
            print(if std::io::stdout().is_terminal() { plain(&answer) } else { answer })?;
        }
        outcome.remark.inspect(|remark| complain(remark));
        if let Some(source) = brief.git.filter(|_| tail.taken) {
            complain(&format!("the work is on the branch {} of {}", source.branch, source.url));
        }
        let resume = format!("troupe cluster resume {}", quoted(task.id.as_str()));
        Ok(match outcome.phase {
            Phase::Completed => 0,
            Phase::OutOfBudget => {
                complain(&format!("to continue, give a higher total, such as with --max-cost, to: {resume}"));
                3
            }
            Phase::Halted => {
                complain(&format!("once that is mended, to continue, run: {resume}"));
                1
            }
            _ => 1,
        })
    }

    /// Shows what the log has gained, and the requests for approval that are new.
    async fn show(&self, task: &Header, tail: &mut Tail, json: bool) -> Result<(), Fault> {
        for event in self.sessions.read(&task.id, tail.next).await? {
            tail.next = event.seq + 1;
            tail.taken |= event.is::<Taken>();
            tail.agents.0 += usize::from(event.is::<AgentStart>());
            tail.agents.1 += usize::from(event.is::<AgentEnd>());
            match json {
                true => print(serde_json::to_string(&event)?)?,
                false => progress(&event).iter().for_each(|line| complain(line)),
            }
        }
        for ask in self.asks(task).await?.iter().filter(|ask| tail.asks.insert(ask.id.clone())) {
            complain(&question(task, ask));
        }
        Ok(())
    }
}

/// A workflow that Temporal gave up has left its log in mid-work, or as an earlier run ended it.
fn with_failure(outcome: Outcome, failure: Option<Fault>) -> Outcome {
    let halted = |failure: Fault| Outcome { phase: Phase::Halted, answer: None, remark: Some(describe(&*failure)) };
    failure.map_or(outcome, halted)
}

fn word(phase: Phase) -> String {
    serde_json::json!(phase).as_str().unwrap_or_default().to_owned()
}

fn progress(event: &Event) -> Option<String> {
    if let Some(Taken { worker, attempt }) = event.parse() {
        return Some(format!("{} worker {worker}", if attempt > 1 { "taken over by" } else { "on" }));
    }
    if let Some(ToolCalled { name, arguments, .. }) = event.parse() {
        return Some(frontend::headline(&name, &serde_json::from_str(&arguments).unwrap_or_default()));
    }
    frontend::workflow_remark(event).or_else(|| frontend::retry(event)).or_else(|| frontend::remark(event))
}

/// The model wrote the reason, so it is kept to one line and cannot pass for the command.
fn question(task: &Header, Ask { id, tool, arguments, reason, .. }: &Ask) -> String {
    let words = format!("{} {}", quoted(task.id.as_str()), quoted(id));
    format!("{tool} {arguments}\nneeds approval: {reason:?}\ntroupe cluster approve {words}   # or reject")
}
