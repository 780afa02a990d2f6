//! The tree of agents and what it has cost, as lines.

use std::collections::{HashMap, HashSet};

use troupe_client::{Cost, Member, Outcome, Status, total_cost};
use troupe_messages::agent::Agent;
use troupe_messages::ids::SessionId;
use troupe_messages::subagent::TreeMember;
use troupe_text::glimpse;

use crate::style::{Line, Tone};

/// An agent under the number by which a person names it.
pub(crate) struct Numbered {
    pub(crate) number: usize,
    pub(crate) id: SessionId,
    pub(crate) label: String,
}

/// The root and all below it, oldest first, so that a number never changes.
pub(crate) fn numbered(root: &Agent) -> Vec<Numbered> {
    let mut all = vec![Numbered { number: 0, id: root.id().clone(), label: "main".to_owned() }];
    let mut seen = HashSet::new();
    for TreeMember { child_id: id, label, .. } in root.session().state().own() {
        if seen.insert(id.clone()) {
            all.push(Numbered { number: all.len(), id, label });
        }
    }
    all
}

/// A line for each agent, below its parent.
pub(crate) fn agents(root: &Agent, members: &[Member]) -> Vec<Line> {
    let numbered: HashMap<_, _> = numbered(root).into_iter().map(|agent| (agent.id.clone(), agent)).collect();
    let line = |member: &Member| {
        let Numbered { number, label, .. } = numbered.get(&member.id)?;
        let (tone, status) = status(&member.status);
        let restarts = match member.summary.own.restarts {
            0 => String::new(),
            count => format!(", {count} restarts"),
        };
        let line = Line::new(Tone::Faint, format!("{:>4} ", format!("#{number}")))
            .and(tone, format!("{status:<8} "))
            .and(Tone::Plain, format!("{}{}", "  ".repeat(member.depth), glimpse(label)))
            .and(Tone::Faint, format!("  {}{restarts}", spent(&member.cost)));
        Some(line)
    };
    members.iter().filter_map(line).collect()
}

fn status(status: &Status) -> (Tone, &'static str) {
    match status {
        Status::Running => (Tone::Accent, status.name()),
        Status::Outcome(outcome) => match **outcome {
            Outcome::Done(_) => (Tone::Good, outcome.name()),
            Outcome::Failed(..) | Outcome::OutOfBudget(..) => (Tone::Bad, outcome.name()),
            _ => (Tone::Warning, outcome.name()),
        },
        _ => (Tone::Plain, status.name()),
    }
}

/// A line for each model, and the total.
pub(crate) fn cost(members: &[Member]) -> Vec<Line> {
    let total = total_cost(members);
    let models = total.by_model.iter().map(|(model, usage)| {
        let input = usage.input_tokens.saturating_add(usage.cache_write_tokens);
        let text = format!("{model}: {input} in, {} cached, {} out", usage.cache_read_tokens, usage.output_tokens);
        Line::new(Tone::Plain, text)
    });
    let agents = if members.len() > 1 { format!(" over {} agents", members.len()) } else { String::new() };
    models.chain([Line::new(Tone::Strong, format!("Total{agents}: {}", spent(&total)))]).collect()
}

fn spent(cost: &Cost) -> String {
    let dollars = if cost.unpriced.is_empty() { format!("${:.4}", cost.dollars) } else { "price unknown".to_owned() };
    format!("{} tokens, {dollars}", cost.usage().total_tokens)
}
