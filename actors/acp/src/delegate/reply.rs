//! What the other program says and does, as a model's reply.

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use troupe_messages::content::Block;
use troupe_messages::llm::{BlockType, Chunk, Failure, Finish, FinishKind};
use troupe_messages::log::Record;
use troupe_messages::session::{Session, SessionError};

/// How much of its last words a failure quotes.
const QUOTED_BYTES: usize = 2000;
const MAX_TITLE_BYTES: usize = 500;

/// The other program uses a tool, with this title.
#[derive(Serialize, Deserialize)]
struct Activity {
    title: String,
}

impl Record for Activity {
    const TYPE: &'static str = "delegate/activity";
}

/// Closed once the child has been cancelled.
pub(super) type ChunkSender = mpsc::Sender<Result<Chunk, Failure>>;

pub(super) struct Reply {
    session: Session,
    chunks: ChunkSender,
    text: String,
    starts_paragraph: bool,
}

impl Reply {
    pub(super) fn new(session: Session, chunks: ChunkSender) -> Self {
        Self { session, chunks, text: String::new(), starts_paragraph: false }
    }

    pub(super) async fn send(&self, chunk: Chunk) {
        let _ = self.chunks.send(Ok(chunk)).await;
    }

    pub(super) async fn add_text(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        if self.text.is_empty() {
            self.send(Chunk::BlockStart { index: 0, block_type: BlockType::Text }).await;
        }
        let gap = if std::mem::take(&mut self.starts_paragraph) && !self.text.is_empty() { "\n\n" } else { "" };
        let text = format!("{gap}{text}");
        self.text.push_str(&text);
        self.send(Chunk::TextDelta { index: 0, text }).await;
    }

    pub(super) async fn add_paragraph(&mut self, text: &str) {
        self.starts_paragraph = true;
        self.add_text(text).await;
    }

    pub(super) async fn log_tool_use(&mut self, title: &str) -> Result<(), SessionError> {
        self.starts_paragraph = true;
        let title = title[..title.floor_char_boundary(MAX_TITLE_BYTES)].to_owned();
        self.session.append(Activity { title }).await.map(drop)
    }

    pub(super) async fn finish(mut self, kind: FinishKind) {
        if self.text.is_empty() {
            self.add_text("(it finished without a message)").await;
        }
        self.send(Chunk::BlockEnd { index: 0, block: Block::text(&self.text) }).await;
        self.send(Chunk::Finish { reason: Finish::new(kind), replay_state: None }).await;
    }

    pub(super) fn last_words(&self) -> &str {
        self.text[self.text.ceil_char_boundary(self.text.len().saturating_sub(QUOTED_BYTES))..].trim()
    }
}
