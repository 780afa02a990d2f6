//! Adds a provider of models. An adapter makes one attempt; retries, scheduling and logging come free.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::{StreamExt, stream};
use troupe::messages::content::Block;
use troupe::messages::llm::{Adapter, BlockType, Chunk, Chunks, Failure, Finish, FinishKind, Request, Usage, code};
use troupe::testing::{self, ScriptedModel};

/// Says the user's words backwards. Its first request fails, as a server's may.
#[derive(Clone, Default)]
struct Mirror {
    warm: Arc<AtomicBool>,
}

impl Adapter for Mirror {
    fn stream(&self, request: Request) -> Chunks {
        if !self.warm.swap(true, Ordering::Relaxed) {
            return stream::iter([Err(Failure::new(code::SERVER, "still loading"))]).boxed();
        }
        let prompt = request.history.iter().rfind(|node| node.message.source.kind == "user");
        let text: String = prompt.map(|node| node.message.text()).unwrap_or_default().chars().rev().collect();
        let tokens = text.len() as u64;
        let chunks = [
            Chunk::BlockStart { index: 0, block_type: BlockType::Text },
            Chunk::TextDelta { index: 0, text: text.clone() },
            Chunk::BlockEnd { index: 0, block: Block::text(text) },
            Chunk::Usage { usage: Usage::new(tokens, tokens, 0, 0) },
            Chunk::Finish { reason: Finish::new(FinishKind::Stop), replay_state: None },
        ];
        stream::iter(chunks.map(Ok)).boxed()
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let scratch = tempfile::tempdir()?;
    let builder = testing::builder(scratch.path(), ScriptedModel::new([]));
    let troupe = builder.adapter("mirror", Mirror::default()).start().await?;

    let answer = troupe.agent().model("mirror/v1").create().await?.ask("stressed").await?;
    println!("{answer}");
    assert_eq!(answer, "desserts");

    troupe.shutdown().await;
    Ok(())
}
