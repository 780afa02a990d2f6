//! Decides what to do to a history. All sizes here are estimates, and nothing here has effects.

use troupe_messages::content::{Message, Node, Role};

use super::checkpoint::is_request;
use super::prune::Pruner;
use crate::meter::{estimate, estimate_all};

/// What a round of compaction should reach.
pub(super) struct Target {
    /// How much of the end should stay word for word.
    pub(super) keep: u64,
    /// A history of this size is small enough.
    pub(super) goal: u64,
    /// The latest exchange may go too, if it is what is too large.
    pub(super) urgent: bool,
}

pub(super) struct Plan {
    /// Results, by position, with their shorter forms.
    pub(super) pruned: Vec<(usize, Message)>,
    /// How many nodes to summarise in place of that, if pruning is not enough.
    pub(super) summarise: Option<usize>,
}

pub(super) fn plan(history: &[Node], target: &Target, pruner: Option<&Pruner>) -> Plan {
    let prune = |(at, node): (usize, &Node)| Some((at, pruner?.prune(&node.message)?));
    let cut = cut(history, target.keep);
    let mut pruned: Vec<_> = history[..cut].iter().enumerate().filter_map(prune).collect();
    if !pruned.is_empty() && estimate_all(history) - saving(history, &pruned) <= target.goal {
        return Plan { pruned, summarise: None };
    }
    if !target.urgent || estimate_all(&history[cut..]) <= target.goal {
        return Plan { pruned, summarise: Some(cut) };
    }
    let old = pruned.len();
    pruned.extend(history.iter().enumerate().skip(cut).filter_map(prune));
    Plan { summarise: (pruned.len() == old).then(|| last_cut(history)), pruned }
}

pub(super) fn saving(history: &[Node], pruned: &[(usize, Message)]) -> u64 {
    pruned.iter().map(|(at, short)| estimate(&history[*at].message).saturating_sub(estimate(short))).sum()
}

fn last_reply(history: &[Node]) -> Option<usize> {
    history.iter().rposition(|node| node.message.role == Role::Assistant)
}

/// Where the longest end within `keep` starts. It holds the latest reply, and never starts with a result.
fn cut(history: &[Node], keep: u64) -> usize {
    let mut cut = last_reply(history).unwrap_or(0);
    let mut size = 0;
    for (at, node) in history.iter().enumerate().rev() {
        size += estimate(&node.message);
        if size > keep {
            break;
        }
        if node.message.role != Role::Tool {
            cut = cut.min(at);
        }
    }
    cut
}

/// The latest place for a cut: before a request that has no reply yet, or else the end.
fn last_cut(history: &[Node]) -> usize {
    let request = history.iter().rposition(|node| is_request(&node.message));
    request.filter(|at| Some(*at) > last_reply(history)).unwrap_or(history.len())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use troupe_messages::content::{Block, Source, ToolCall};

    use super::*;

    /// A request, then a reply for each list, with a call and a result of each size in it.
    fn history(steps: &[Vec<usize>]) -> Vec<Node> {
        let mut messages = vec![Message::user("go")];
        for (step, sizes) in steps.iter().enumerate() {
            let calls: Vec<_> = (0..sizes.len()).map(|n| ToolCall::new(format!("{step}.{n}"), "tool", "{}")).collect();
            let blocks = calls.iter().cloned().map(Block::ToolCall).collect();
            messages.push(Message::new(Role::Assistant, blocks, Source::new("model")));
            for (call, size) in calls.iter().zip(sizes) {
                messages.push(Message::tool_result(&call.id, vec![Block::text("x".repeat(*size))], false));
            }
        }
        messages.into_iter().zip(0..).map(|(message, seq)| Node::new(seq, message.into())).collect()
    }

    fn planned(history: &[Node], goal: u64, urgent: bool) -> (Vec<usize>, Option<usize>) {
        let plan = plan(history, &Target { keep: 100, goal, urgent }, Some(&Pruner::default()));
        (plan.pruned.into_iter().map(|(at, _)| at).collect(), plan.summarise)
    }

    #[test]
    fn the_gentlest_means_that_reaches_the_goal_is_chosen() {
        let large = history(&[vec![40_000], vec![40_000]]);
        assert_eq!(planned(&large, 12_000, false), (vec![2], None), "old results first");
        assert_eq!(planned(&large, 11_000, false), (vec![2], Some(3)), "then a summary");
        assert_eq!(planned(&large, 5000, false), (vec![2], Some(3)), "the newest result is spared");
        assert_eq!(planned(&large, 5000, true), (vec![2, 4], None), "unless it is what does not fit");
        assert_eq!(planned(&history(&[vec![8000]]), 500, true), (vec![], Some(3)), "at last, everything");
    }

    #[test]
    fn a_request_without_a_reply_is_never_summarised() {
        let mut history = history(&[vec![100]]);
        history.push(Node::new(9, Message::user("x".repeat(9000)).into()));
        assert_eq!(planned(&history, 500, true).1, Some(3));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_cut_parts_a_call_from_its_result(
            steps in prop::collection::vec(prop::collection::vec(0..400usize, 0..4), 0..8),
            keep in 0..600u64, goal in 0..600u64, urgent: bool,
        ) {
            let history = history(&steps);
            let cut = plan(&history, &Target { keep, goal, urgent }, None).summarise.unwrap();
            let calls = history[..cut].iter().flat_map(|node| node.message.calls()).map(|call| &call.id);
            let results = history[..cut].iter().filter_map(|node| node.message.tool_call_id.as_ref());
            prop_assert!(calls.eq(results));
        }
    }
}
