//! An agent that goes round in circles is told so, and then stopped.
//!
//! Repeats are counted from the end of the history, so the count survives a restart. A turn is never
//! ended while input waits to enter it, as that would drop the input.

use std::num::{NonZeroU32, NonZeroUsize};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use troupe_kernel::{Ctx, Fault, Next, Plugin};
use troupe_messages::agent::{PreStep, StepDecision};
use troupe_messages::content::{Block, Message, Node, Role, Source, ToolCall};
use troupe_messages::llm::Failure;
use troupe_messages::records::Ending;

/// Reminds an agent that it is repeating itself, and ends the turn if that gets it nowhere.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct RepeatToolReminder {
    /// After how many identical calls in a row to remind.
    thresholds: Vec<NonZeroUsize>,
    /// The tools to watch; `*` is a wildcard. Default: all.
    include: Vec<String>,
    /// Tools not to watch. Their calls neither count nor break a run.
    exclude: Vec<String>,
    /// How much of the arguments a reminder quotes.
    arguments_preview_chars: usize,
    /// After how many identical calls with identical results to end the turn. 0 never does.
    stop_after: usize,
    /// Tools that wait for something, so that repeating them never ends the turn.
    waiting: Vec<String>,
}

impl Default for RepeatToolReminder {
    fn default() -> Self {
        Self {
            thresholds: [3, 5, 8].into_iter().filter_map(NonZeroUsize::new).collect(),
            include: Vec::new(),
            exclude: Vec::new(),
            arguments_preview_chars: 500,
            stop_after: 20,
            waiting: vec!["job_output".into(), "wait_agents".into()],
        }
    }
}

impl Plugin for RepeatToolReminder {
    const NAME: &'static str = "repeat-tool-reminder";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.around(move |mut step: PreStep, next: Next<PreStep>| {
            let verdict = (step.at.step > 1).then(|| self.judge(&step.agent.session().state().history)).flatten();
            async move {
                match verdict {
                    Some(Verdict::Stop(error)) if step.messages.is_empty() => {
                        return Ok(StepDecision::Reject(Ending::Error { error }));
                    }
                    Some(Verdict::Remind(text)) => {
                        step.messages.push(Arc::new(Message::notice(Source::new(Self::NAME), text)));
                    }
                    _ => {}
                }
                next.run(step).await
            }
        });
        Ok(())
    }
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Remind(String),
    Stop(Failure),
}

/// A call, with the nodes that hold its result.
type PastCall<'a> = (&'a ToolCall, &'a [Node]);

impl RepeatToolReminder {
    fn watches(&self, call: &ToolCall) -> bool {
        (self.include.is_empty() || listed(&self.include, &call.name)) && !listed(&self.exclude, &call.name)
    }

    fn judge(&self, history: &[Node]) -> Option<Verdict> {
        let reply = history.iter().rfind(|node| node.message.role == Role::Assistant)?;
        let latest: Vec<_> = reply.message.calls().filter(|call| self.watches(call)).collect();
        let last = *latest.last()?;
        // What repeats is one call, or else the reply's whole batch.
        let period = if latest.iter().all(|call| same_call(call, last)) { 1 } else { latest.len() };
        let most = self.thresholds.iter().map(|count| count.get()).fold(self.stop_after, usize::max);

        let mut run: Vec<PastCall<'_>> = Vec::new();
        let earlier = calls_backwards(history).filter(|(call, _)| self.watches(call));
        for past in earlier.take(most.saturating_mul(period).saturating_add(latest.len())) {
            if run.len() >= period && !same_call(past.0, run[run.len() - period].0) {
                break;
            }
            run.push(past);
        }
        let count = run.len() / period;
        let before = run.len().saturating_sub(latest.len()) / period;

        let same_results = || (period..self.stop_after * period).all(|at| result(run[at]) == result(run[at - period]));
        let waits = || latest.iter().any(|call| listed(&self.waiting, &call.name));
        if (1..=count).contains(&self.stop_after) && !waits() && same_results() {
            let why =
                format!("the model called {} the same way {count} times, with the same result each time", last.name);
            return Some(Verdict::Stop(Failure::new("REPEATED_CALL", why)));
        }
        self.thresholds.iter().any(|threshold| (before + 1..=count).contains(&threshold.get())).then(|| {
            let arguments: String = last.arguments.chars().take(self.arguments_preview_chars).collect();
            Verdict::Remind(format!(
                "You have made this call {count} times in a row: {} {arguments}\nUnless you are waiting for \
                 something to change, use the result that you have, try another way, or say what blocks you.",
                last.name
            ))
        })
    }
}

/// The calls since the model last answered or a person last spoke, newest first.
fn calls_backwards(history: &[Node]) -> impl Iterator<Item = PastCall<'_>> {
    let goes_on = |(_, node): &(usize, &Node)| match node.message.role {
        Role::Assistant => node.message.calls().next().is_some(),
        _ => node.message.source.kind != "user",
    };
    history.iter().enumerate().rev().take_while(goes_on).flat_map(move |(at, node)| {
        let calls: Vec<_> = node.message.calls().collect();
        calls.into_iter().rev().map(move |call| (call, &history[at..]))
    })
}

fn result((call, after): PastCall<'_>) -> Option<&[Block]> {
    let node = after.iter().find(|node| node.message.tool_call_id.as_ref() == Some(&call.id))?;
    Some(&node.message.content)
}

/// Spacing and the order of keys make no difference.
fn same_call(one: &ToolCall, other: &ToolCall) -> bool {
    let parse = |call: &ToolCall| serde_json::from_str::<Value>(&call.arguments).ok();
    one.name == other.name
        && (one.arguments == other.arguments || parse(one).is_some_and(|value| Some(value) == parse(other)))
}

fn listed(patterns: &[String], name: &str) -> bool {
    patterns.iter().any(|pattern| matches(pattern, name))
}

/// Only `*` is special.
fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    between.and_then(|name| middle.split('*').try_fold(name, |name, part| Some(name.split_once(part)?.1))).is_some()
}

/// Ends a turn that has taken too many steps.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct StepLimit {
    /// Default: 10000.
    max_steps_per_turn: Option<NonZeroU32>,
}

impl Plugin for StepLimit {
    const NAME: &'static str = "step-limit";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let limit = self.max_steps_per_turn.map_or(10_000, NonZeroU32::get);
        // Outermost, so that the messages that it sees are real input, not other listeners' notes.
        ctx.first().around(move |step: PreStep, next: Next<PreStep>| async move {
            if step.at.step <= limit || !step.messages.is_empty() {
                return next.run(step).await;
            }
            let why =
                format!("the turn took {limit} steps; continue it, or raise maxStepsPerTurn in the row step-limit");
            Ok(StepDecision::Reject(Ending::Error { error: Failure::new("STEP_LIMIT", why) }))
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each step, the calls as `name arguments`. `$` in `result` stands for the step.
    fn verdicts(plugin: &RepeatToolReminder, steps: &[&[&str]], result: &str) -> String {
        let mut history = vec![Node::new(0, Message::user("go").into())];
        let judged = steps.iter().enumerate().map(|(step, calls)| {
            let call = |(n, call): (usize, &&str)| {
                let (name, arguments) = call.split_once(' ').unwrap();
                ToolCall::new(format!("{step}.{n}"), name, arguments)
            };
            let blocks = calls.iter().enumerate().map(call).map(Block::ToolCall).collect();
            let reply = Message::new(Role::Assistant, blocks, Source::new("model"));
            let text = Block::text(result.replace('$', &step.to_string()));
            let results: Vec<_> =
                reply.calls().map(|call| Message::tool_result(&call.id, vec![text.clone()], false)).collect();
            history.extend([reply].into_iter().chain(results).map(|message| Node::new(0, message.into())));
            match plugin.judge(&history) {
                None => '.',
                Some(Verdict::Remind(_)) => 'r',
                Some(Verdict::Stop(_)) => 'S',
            }
        });
        judged.collect()
    }

    #[test]
    fn repeats_bring_reminders_and_then_a_stop_if_nothing_changes() {
        let plugin = RepeatToolReminder { stop_after: 10, ..Default::default() };
        assert_eq!(verdicts(&plugin, &[&["read {}"][..]; 10], "same"), "..r.r..r.S");
        assert_eq!(verdicts(&plugin, &[&["read {}", "grep {}"][..]; 10], "same"), "..r.r..r.S");
        assert_eq!(verdicts(&plugin, &[&["read {}"][..]; 12], "progress $"), "..r.r..r....");
        assert_eq!(verdicts(&plugin, &[&["job_output {}"][..]; 12], "same"), "..r.r..r....");
        assert_eq!(verdicts(&plugin, &[&["read {}"; 4][..]; 3], "same"), "rrS");
    }

    #[test]
    fn only_a_star_is_special_in_a_pattern() {
        assert!(matches("mcp*", "mcp__files/read") && matches("a[0]", "a[0]"));
        assert!(!matches("!read", "grep") && !matches("rea?", "read"));
    }

    #[test]
    fn only_a_watched_call_that_differs_breaks_a_run() {
        let plugin = RepeatToolReminder { exclude: vec!["to*_*e".into()], ..Default::default() };
        let (one, respelt, other) = (r#"read {"a":1,"b":2}"#, r#"read {"b": 2, "a": 1}"#, r#"read {"a":2,"b":1}"#);
        assert_eq!(verdicts(&plugin, &[&[one], &["todo_write {}"], &[respelt], &[one]], ""), "...r");
        assert_eq!(verdicts(&plugin, &[&[one], &[one], &[other], &[one]], ""), "....");
    }
}
