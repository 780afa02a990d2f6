//! The live display of workflows. It is drawn from their journal, so it is right after a resume too.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use troupe_messages::agent::Agent;
use troupe_messages::ids::RunId;
use troupe_messages::log::{Event, Record, now};
use troupe_messages::session::State;
use troupe_messages::workflow::{AgentEnd, AgentOutcome, AgentStart, Request, RunEnd, RunStart, ScriptCall};
use troupe_text::glimpse;

use super::console::Console;

const FRAME: Duration = Duration::from_millis(100);
const BAR: usize = 20;
const RUNS_SHOWN: usize = 3;
const AGENTS_SHOWN: usize = 4;

/// Keeps the display up to date for as long as it is polled.
pub(super) async fn show(console: &Console, agent: Agent) -> std::convert::Infallible {
    let mut board = Board::default();
    while console.can_draw() {
        tokio::time::sleep(FRAME).await;
        board.catch_up(&agent.session().state());
        console.draw(&board.lines(now()));
    }
    std::future::pending().await
}

#[derive(Default)]
struct Board {
    /// How many events of each type have been read.
    read: HashMap<&'static str, usize>,
    open: Vec<Run>,
}

struct Run {
    id: RunId,
    name: String,
    began: u64,
    phase: Option<String>,
    asked: usize,
    ended: usize,
    failed: usize,
    /// The label of each agent at work, oldest first.
    running: BTreeMap<u64, String>,
}

impl Board {
    fn catch_up(&mut self, state: &State) {
        for RunStart { run_id: id, workflow, time: began, .. } in self.unread(state) {
            let (name, running) = (workflow.name, BTreeMap::new());
            self.open.push(Run { id, name, began, phase: None, asked: 0, ended: 0, failed: 0, running });
        }
        for ScriptCall { run_id, request, .. } in self.unread(state) {
            match (self.run(&run_id), request) {
                (Some(run), Request::Agent { .. }) => run.asked += 1,
                (Some(run), Request::Phase { title }) => run.phase = Some(title),
                _ => {}
            }
        }
        for AgentStart { run_id, seq, label, .. } in self.unread(state) {
            if let Some(run) = self.run(&run_id) {
                run.running.insert(seq, label);
            }
        }
        for AgentEnd { run_id, seq, outcome, .. } in self.unread(state) {
            if let Some(run) = self.run(&run_id) {
                run.running.remove(&seq);
                run.ended += 1;
                run.failed += usize::from(outcome != AgentOutcome::Completed);
            }
        }
        for RunEnd(report) in self.unread(state) {
            self.open.retain(|run| run.id != report.run_id);
        }
    }

    fn unread<'a, R: Record>(&mut self, state: &'a State) -> impl Iterator<Item = R> + use<'a, R> {
        let events = state.events::<R>();
        let unread = events.iter().skip(self.read.insert(R::TYPE, events.len()).unwrap_or(0));
        unread.filter(|event| event.seq >= state.own_from).filter_map(Event::parse)
    }

    fn run(&mut self, id: &RunId) -> Option<&mut Run> {
        self.open.iter_mut().find(|run| run.id == *id)
    }

    fn lines(&self, now: u64) -> Vec<String> {
        self.open.iter().take(RUNS_SHOWN).flat_map(|run| run.lines(now)).collect()
    }
}

impl Run {
    fn lines(&self, now: u64) -> Vec<String> {
        let Self { name, asked, ended, failed, .. } = self;
        let phase = self.phase.as_ref().map(|phase| format!(" › {phase}")).unwrap_or_default();
        let elapsed = humantime::format_duration(Duration::from_secs(now.saturating_sub(self.began) / 1000));
        let filled = (BAR * ended).checked_div(*asked).unwrap_or(0).min(BAR);
        let bar = "█".repeat(filled) + &"░".repeat(BAR - filled);
        let (running, queued) = (self.running.len(), asked.saturating_sub(ended + self.running.len()));
        let mut lines = vec![
            format!("{}  {elapsed}", glimpse(&format!("{name}{phase}"))),
            format!("{bar} {ended}/{asked} ended, {failed} failed, {running} running, {queued} queued"),
        ];
        lines.extend(self.running.values().take(AGENTS_SHOWN).map(|label| format!("  ▸ {}", glimpse(label))));
        lines.extend((running > AGENTS_SHOWN).then(|| format!("    and {} more", running - AGENTS_SHOWN)));
        lines
    }
}

#[cfg(test)]
mod tests {
    use troupe_messages::log::Draft;
    use troupe_messages::workflow::{Report, StopReason, Workflow};

    use super::*;

    fn log(state: &mut State, record: impl Record) {
        let Draft { kind, data, .. } = record.into();
        state.records.entry(kind.to_string()).or_default().push(Event::new(kind, 0, 0, data.unwrap()));
    }

    #[test]
    fn the_board_follows_the_journal() {
        let (mut board, mut state, run) = (Board::default(), State::default(), || RunId::from("r"));
        log(&mut state, RunStart::new(run(), Workflow::new("review", ""), 0));
        for seq in 1..=4 {
            log(&mut state, ScriptCall::new(run(), seq, Request::Agent { prompt: "p".into(), options: ().into() }));
        }
        log(&mut state, AgentStart::new(run(), 1, "a.rs".into(), None, "a".into()));
        board.catch_up(&state);
        log(&mut state, ScriptCall::new(run(), 5, Request::Phase { title: "Read\nall".into() }));
        log(&mut state, AgentStart::new(run(), 2, "b.rs".into(), None, "b".into()));
        log(&mut state, AgentEnd::new(run(), 1, AgentOutcome::Failed, "a".into(), 1));
        board.catch_up(&state);
        assert_eq!(
            board.lines(61_500),
            ["review › Read all  1m 1s", "█████░░░░░░░░░░░░░░░ 1/4 ended, 1 failed, 1 running, 2 queued", "  ▸ b.rs"]
        );

        log(&mut state, RunEnd(Report::new(run(), "review".into(), StopReason::Completed)));
        board.catch_up(&state);
        assert!(board.lines(0).is_empty());
    }
}
