//! Holds a job's file of effects and the provider's counts against what the harness told its model.

use std::collections::HashMap;

use serde_json::Value;
use troupe_lab::{Log, Provider, Traffic, World};

use crate::job::{self, EFFECTS, REPORTED, SESSION, TASKS};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Harm {
    Loss,
    Repeat,
    Orphan,
}

#[derive(Default)]
pub(crate) struct Tally {
    pub(crate) kills: usize,
    pub(crate) jobs: usize,
    pub(crate) harms: Vec<Harm>,
    /// Replies that the provider sent to their end.
    pub(crate) replies: usize,
    /// Those of them that a kill kept from reaching the log.
    pub(crate) unlogged: usize,
    pub(crate) commands: usize,
    pub(crate) in_doubt: usize,
}

pub(crate) struct Audit<'a> {
    tally: &'a mut Tally,
    /// For each step of each task, how many of its answers a kill kept from the log.
    unlogged: HashMap<(&'static str, usize), usize>,
    /// The marks of the replies that have been seen in a log.
    logged: Vec<String>,
}

/// Each step that the provider has been asked for.
fn steps(traffic: &Traffic) -> impl Iterator<Item = (&'static str, usize)> {
    let of = move |task| (0..).take_while(move |step| traffic.attempts(task, *step) > 0).map(move |step| (task, step));
    TASKS.into_iter().flat_map(of)
}

fn texts<'a>(logs: impl IntoIterator<Item = &'a Log>, kind: &str) -> Vec<String> {
    logs.into_iter().flat_map(|log| log.data(kind)).map(said).collect()
}

/// The text of the message that `data` is, or holds.
fn said(data: &Value) -> String {
    let blocks = data.get("message").unwrap_or(data)["content"].as_array().into_iter().flatten();
    blocks.filter_map(|block| block["text"].as_str()).collect()
}

impl<'a> Audit<'a> {
    pub(crate) fn new(tally: &'a mut Tally) -> Self {
        tally.jobs += 1;
        Self { tally, unlogged: HashMap::new(), logged: Vec::new() }
    }

    pub(crate) fn found(&mut self, harm: Harm, what: String) {
        eprintln!("job {}: {harm:?}: {what}", self.tally.jobs);
        self.tally.harms.push(harm);
    }

    fn expect_once(&mut self, count: usize, what: String) {
        if count != 1 {
            self.found(if count == 0 { Harm::Loss } else { Harm::Repeat }, format!("{what} {count} times"));
        }
    }

    /// Excuses a reply that is sent and not logged, provided that nothing has shown that the harness had it.
    pub(crate) fn after_kill(&mut self, world: &World, provider: &Provider) {
        self.tally.kills += 1;
        let (traffic, replies) = (provider.traffic(), texts(&world.logs(), "assistant/message"));
        let effects = world.read(EFFECTS);
        for (task, step) in steps(&traffic) {
            let mark = job::mark(task, step);
            let acted_on = traffic.attempts(task, step + 1) > 0 || (step == 0 && effects.lines().any(|it| it == task));
            if replies.iter().any(|reply| reply.starts_with(&mark)) {
                self.logged.push(mark);
            } else if acted_on || self.logged.contains(&mark) {
                self.found(Harm::Loss, format!("the reply {mark} had been used or logged, and is gone"));
            } else {
                self.unlogged.insert((task, step), traffic.answers(task, step));
            }
        }
    }

    pub(crate) fn at_end(mut self, world: &World, provider: &Provider) {
        let (traffic, logs, effects) = (provider.traffic(), world.logs(), world.read(EFFECTS));
        for (task, step) in steps(&traffic) {
            let (answers, unlogged) = (traffic.answers(task, step), self.unlogged.remove(&(task, step)).unwrap_or(0));
            self.tally.replies += answers;
            self.tally.unlogged += unlogged;
            self.expect_once(answers - unlogged, format!("the reply {} was paid for", job::mark(task, step)));
        }
        let in_doubt: Vec<_> = logs.iter().flat_map(|log| self.check_endings(log)).collect();
        self.tally.commands += TASKS.len();
        self.tally.in_doubt += in_doubt.len();
        let replies = texts(&logs, "assistant/message");
        for task in TASKS {
            let runs = effects.lines().filter(|line| *line == task).count();
            let accounted_for = runs.max(in_doubt.iter().any(|name| name == task).into());
            self.expect_once(accounted_for, format!("the command of `{task}` ran"));
            if !replies.iter().any(|reply| reply.ends_with(&job::last_words(task))) {
                self.found(Harm::Loss, format!("`{task}` was never finished"));
            }
        }
        let root = logs.iter().find(|log| log.id() == SESSION);
        let heard = [texts(root, "user/message"), texts(root, "tool/result")].concat();
        for task in REPORTED {
            let reports = heard.iter().filter(|text| !text.contains("@lab") && text.contains(&job::last_words(task)));
            self.expect_once(reports.count(), format!("the root heard from `{task}`"));
        }
    }

    /// Every turn must complete and every call succeed. Gives the commands whose outcome is unknown.
    fn check_endings(&mut self, log: &Log) -> Vec<String> {
        let completed = log.data("turn/end").iter().filter(|end| end["reason"]["kind"] == "completed").count();
        if completed != log.data("turn/start").len() {
            self.found(Harm::Loss, format!("a turn of {} did not complete: {:?}", log.id(), log.data("turn/end")));
        }
        let (calls, mut in_doubt) = (log.data("tool/call"), Vec::new());
        for result in log.data("tool/result").into_iter().filter(|result| !result["error"].is_null()) {
            let call = calls.iter().find(|call| call["callId"] == result["message"]["source"]["callId"]);
            let arguments = call.and_then(|call| serde_json::from_str::<Value>(call["arguments"].as_str()?).ok());
            match arguments.filter(|arguments| arguments["command"].is_string()) {
                Some(command) if result["error"]["code"] == "TOOL_OUTCOME_UNKNOWN" => {
                    in_doubt.extend(command["description"].as_str().map(str::to_owned));
                }
                _ => self.found(Harm::Loss, format!("a call failed: {}", said(result))),
            }
        }
        in_doubt
    }
}
