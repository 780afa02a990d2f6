//! The live display of workflows. It is drawn from their journal, so it is right after a resume too.

use std::time::Duration;

use troupe_client::{Run, Runs};
use troupe_messages::agent::Agent;
use troupe_messages::log::now;
use troupe_text::glimpse;

use super::console::Console;

const FRAME: Duration = Duration::from_millis(100);
const BAR: usize = 20;
const RUNS_SHOWN: usize = 3;
const AGENTS_SHOWN: usize = 4;

/// Keeps the display up to date for as long as it is polled.
pub(super) async fn show(console: &Console, agent: Agent) -> std::convert::Infallible {
    let mut runs = Runs::default();
    loop {
        tokio::time::sleep(FRAME).await;
        runs.catch_up(&agent.session().state());
        console.draw(board(&runs, now()));
    }
}

fn board(runs: &[Run], now: u64) -> Vec<String> {
    runs.iter().filter(|run| run.stop_reason.is_none()).take(RUNS_SHOWN).flat_map(|run| lines(run, now)).collect()
}

fn lines(run: &Run, now: u64) -> Vec<String> {
    let Run { name, calls, ended, failed, .. } = run;
    let phase = run.phases.last().map(|phase| format!(" › {}", phase.title)).unwrap_or_default();
    let elapsed = humantime::format_duration(Duration::from_secs(now.saturating_sub(run.started_at) / 1000));
    let filled = (BAR * ended).checked_div(*calls).unwrap_or(0).min(BAR);
    let bar = "█".repeat(filled) + &"░".repeat(BAR - filled);
    let running = run.running().count();
    let queued = calls.saturating_sub(ended + running);
    let mut lines = vec![
        format!("{}  {elapsed}", glimpse(&format!("{name}{phase}"))),
        format!("{bar} {ended}/{calls} ended, {failed} failed, {running} running, {queued} queued"),
    ];
    lines.extend(run.running().take(AGENTS_SHOWN).map(|agent| format!("  ▸ {}", glimpse(&agent.label))));
    lines.extend((running > AGENTS_SHOWN).then(|| format!("    and {} more", running - AGENTS_SHOWN)));
    lines
}

#[cfg(test)]
mod tests {
    use troupe_messages::ids::RunId;
    use troupe_messages::log::{Draft, Event, Record};
    use troupe_messages::session::State;
    use troupe_messages::workflow::{
        AgentEnd, AgentOutcome, AgentStart, Report, Request, RunEnd, RunStart, ScriptCall, StopReason, Workflow,
    };

    use super::*;

    fn log(state: &mut State, record: impl Record) {
        let Draft { kind, data, .. } = record.into();
        state.records.entry(kind.to_string()).or_default().push(Event::new(kind, state.next_seq, 0, data.unwrap()));
        state.next_seq += 1;
    }

    #[test]
    fn the_board_follows_the_journal() {
        let mut runs = Runs::default();
        let mut state = State::default();
        let run = || RunId::from("r");
        log(&mut state, RunStart::new(run(), Workflow::new("review", ""), 0));
        for seq in 1..=4 {
            log(&mut state, ScriptCall::new(run(), seq, Request::Agent { prompt: "p".into(), options: ().into() }));
        }
        log(&mut state, AgentStart::new(run(), 1, "a.rs".into(), None, "a".into()));
        runs.catch_up(&state);
        log(&mut state, ScriptCall::new(run(), 5, Request::Phase { title: "Read\nall".into() }));
        log(&mut state, AgentStart::new(run(), 2, "b.rs".into(), None, "b".into()));
        log(&mut state, AgentEnd::new(run(), 1, AgentOutcome::Failed, "a".into(), 1));
        runs.catch_up(&state);
        assert_eq!(
            board(&runs, 61_500),
            ["review › Read all  1m 1s", "█████░░░░░░░░░░░░░░░ 1/4 ended, 1 failed, 1 running, 2 queued", "  ▸ b.rs"]
        );

        log(&mut state, RunEnd(Report::new(run(), "review".into(), StopReason::Completed)));
        runs.catch_up(&state);
        assert!(board(&runs, 0).is_empty());
    }
}
