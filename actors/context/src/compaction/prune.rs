//! Cutting the middle out of large tool results, which frees room without a model call.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::content::{Block, Message, Role};

/// Lets compaction shorten large tool results before it resorts to a summary.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct Pruner {
    /// A result with more characters than this is pruned.
    threshold_chars: usize,
    /// How many stay at its start.
    head_chars: usize,
    /// How many stay at its end.
    tail_chars: usize,
}

/// It has a fixed length, so that a pruned result is known to be under the threshold.
const GAP: &str = "\n\n[The middle of this result was removed to save context.]\n\n";

impl Default for Pruner {
    fn default() -> Self {
        Self { threshold_chars: 8192, head_chars: 4096, tail_chars: 1024 }
    }
}

impl Service for Pruner {
    const KEY: &'static str = "toolResultPruner";
}

impl Plugin for Pruner {
    const NAME: &'static str = "compaction-tool-result-pruner";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let least = self.head_chars.saturating_add(self.tail_chars).saturating_add(GAP.len());
        if self.threshold_chars < least {
            return Err(
                format!("thresholdChars must be at least {least}, or pruning would not shorten a result").into()
            );
        }
        Ok(ctx.provide(Arc::new(self))?)
    }
}

impl Pruner {
    /// The shorter form of a message, if it is a large tool result.
    pub(super) fn prune(&self, message: &Message) -> Option<Message> {
        if message.role != Role::Tool {
            return None;
        }
        let text = message.text();
        let starts = || text.char_indices().map(|(at, _)| at);
        starts().nth(self.threshold_chars)?;
        let head = starts().nth(self.head_chars)?;
        let tail = starts().rev().take(self.tail_chars).last().unwrap_or(text.len());

        let mut pruned =
            Message::tool_result(message.tool_call_id.as_ref()?, Vec::new(), message.is_error == Some(true));
        pruned.content.push(Block::text([&text[..head], GAP, &text[tail..]].concat()));
        pruned.content.extend(message.content.iter().filter(|block| !matches!(block, Block::Text { .. })).cloned());
        Some(pruned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_result_keeps_whole_characters_at_both_ends_and_is_pruned_once() {
        let pruner = Pruner { threshold_chars: 100, head_chars: 2, tail_chars: 1 };
        let result = |text: String| Message::tool_result(&"call".into(), vec![Block::text(text)], true);

        let pruned = pruner.prune(&result(format!("é🦀{}ü", "x".repeat(98)))).unwrap();

        assert_eq!((pruned.text(), pruned.is_error), (format!("é🦀{GAP}ü"), Some(true)));
        assert_eq!(pruner.prune(&pruned), None);
        assert_eq!(pruner.prune(&result("é".repeat(100))), None);
    }
}
