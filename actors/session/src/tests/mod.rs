//! Tests through the `sessions` service, on a real kernel.

mod conformance;
mod dsh;
mod files;
mod properties;
mod rules;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;
use tempfile::TempDir;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use troupe_kernel::{Cell, Ctx, Definition, Emit, Kernel, Mounted, Row, State as Life};
use troupe_messages::content::{Block, Message, Role, Source, ToolCall};
use troupe_messages::host::Host;
use troupe_messages::llm::{Chunk, Usage};
use troupe_messages::log::{Draft, Event, Header};
use troupe_messages::records::{
    AssistantChunk, AssistantMessage, At, Ending, InboxSpliced, Queue, StepEnd, StepStart, ToolCalled, ToolResult,
    TurnEnd, TurnStart, UserMessage,
};
use troupe_messages::session::{Durability, Query, Session, SessionError, Sessions, State};

use crate::MemoryStore;
use crate::file::FileStorePlugin;
use crate::service::SessionPlugin;

/// What outlasts a runtime.
enum Disk {
    Memory(MemoryStore),
    Files(TempDir, &'static str),
}

impl Disk {
    fn memory() -> Self {
        Self::Memory(MemoryStore::new())
    }

    fn zstd() -> Self {
        Self::Files(tempfile::tempdir().unwrap(), "zstd")
    }

    fn plain() -> Self {
        Self::Files(tempfile::tempdir().unwrap(), "none")
    }

    fn path(&self) -> &Path {
        match self {
            Self::Memory(_) => Path::new("/nowhere"),
            Self::Files(folder, _) => folder.path(),
        }
    }

    fn folder(&self, id: &str) -> PathBuf {
        self.path().join("home/sessions/--work--").join(id)
    }

    fn log(&self, id: &str) -> PathBuf {
        let plain = matches!(self, Self::Files(_, "none"));
        self.folder(id).join(if plain { "session.v1.jsonl" } else { "session.v1.jsonl.zstd" })
    }

    async fn boot(&self) -> Rig {
        let store = match self {
            Self::Memory(store) => Row::new(store.clone()),
            Self::Files(_, kind) => Definition::of::<FileStorePlugin>().row(json!({"compression": kind})).unwrap(),
        };
        let mut host = Host::new(self.path().join("home"), "/elsewhere".into(), "test".into(), BTreeMap::new());
        host.dsh_home = Some(self.path().join("dsh"));
        let kernel = Kernel::builder().arbiters(1.try_into().unwrap()).start().unwrap();
        kernel.root().provide(Arc::new(host)).unwrap();
        let rows = kernel.root().mount_all([store, Row::new(SessionPlugin {})]).await.unwrap();
        Rig { sessions: kernel.root().service().unwrap(), kernel, rows }
    }
}

struct Rig {
    kernel: Kernel,
    rows: Vec<Mounted>,
    sessions: Arc<dyn Sessions>,
}

/// An open session, and the cell that owns it.
struct Open {
    session: Session,
    owner: Ctx,
}

impl Rig {
    fn owner(&self) -> Ctx {
        self.kernel.root().supervisor("owner", |_| async { Ok(()) })
    }

    async fn create_with(&self, header: Header) -> Result<Open, SessionError> {
        let owner = self.owner();
        Ok(Open { session: self.sessions.create(&owner, header).await?, owner })
    }

    async fn create(&self, id: &str) -> Open {
        self.create_with(header(id)).await.unwrap()
    }

    async fn try_open(&self, id: &str) -> Result<Open, SessionError> {
        let owner = self.owner();
        Ok(Open { session: self.sessions.open(&owner, &id.into()).await?, owner })
    }

    async fn open(&self, id: &str) -> Open {
        self.try_open(id).await.unwrap()
    }

    /// Stores a closed session of `turns` turns, each in a batch of its own.
    async fn store(&self, id: &str, turns: u32) {
        let open = self.create(id).await;
        for number in 1..=turns {
            open.commit(turn(number)).await;
        }
        open.close().await;
    }

    async fn fork(&self, from: &str, turn: Option<u32>, id: &str) {
        self.sessions.fork(&from.into(), turn, header(id)).await.unwrap();
    }

    async fn events(&self, id: &str) -> Vec<Event> {
        self.sessions.read(&id.into(), 0).await.unwrap()
    }

    async fn state(&self, id: &str) -> State {
        self.sessions.inspect(&id.into(), None).await.unwrap()
    }

    async fn list(&self, change: impl FnOnce(&mut Query)) -> Vec<String> {
        let mut query = Query::default();
        change(&mut query);
        self.sessions.list(query).await.unwrap().iter().map(|summary| summary.header.id.to_string()).collect()
    }

    fn hear<E: Emit, T: Send + 'static>(&self, take: fn(&E) -> T) -> UnboundedReceiver<T> {
        let (send, heard) = unbounded_channel();
        self.kernel.root().on(move |event: &E| drop(send.send(take(event))));
        heard
    }
}

impl Open {
    async fn commit(&self, events: Vec<Draft>) {
        self.session.append_all(Durability::Synced, events).await.unwrap();
    }

    async fn buffer(&self, events: Vec<Draft>) {
        self.session.append_all(Durability::Buffered, events).await.unwrap();
    }

    fn state(&self) -> State {
        self.session.state().clone()
    }

    fn actor(&self) -> Cell {
        self.owner.cell().children().remove(0)
    }

    async fn close(&self) {
        self.owner.cell().stop().await;
    }
}

async fn restart(cell: &Cell) {
    let restarts = cell.wait_for(|status| status.state == Life::Running).await.restarts;
    cell.crash("a test");
    cell.wait_for(|status| status.restarts > restarts && status.state == Life::Running).await;
}

fn header(id: &str) -> Header {
    Header::new(id.into(), "/work")
}

fn texts(state: &State) -> Vec<String> {
    state.history.iter().map(|node| node.message.text()).collect()
}

fn queue(text: &str) -> Draft {
    InboxSpliced::new(Queue::NextTurn, 0, 0, vec![Message::user(text).into()]).into()
}

fn user(text: &str) -> Draft {
    UserMessage(Message::user(text).into()).into()
}

fn chunk(text: &str) -> Draft {
    AssistantChunk::new(1, 1, Chunk::TextDelta { index: 0, text: text.into() }).into()
}

fn reply(text: &str, calls: &[&str]) -> Draft {
    let calls = calls.iter().map(|id| Block::ToolCall(ToolCall::new(*id, "tool", "{}")));
    let content = (!text.is_empty()).then(|| Block::text(text)).into_iter().chain(calls).collect();
    let mut reply = AssistantMessage::new(1, 1, Message::new(Role::Assistant, content, Source::new("model")).into());
    reply.usage = Some(Usage::new(10, 1, 0, 0));
    reply.into()
}

fn call(id: &str) -> Draft {
    ToolCalled::new(1, 1, id.into(), "tool".into(), "{}".into()).into()
}

fn result(id: &str, text: &str) -> Draft {
    ToolResult::new(1, 1, Message::tool_result(&id.into(), vec![Block::text(text)], false).into()).into()
}

fn begin(turn: u32) -> Vec<Draft> {
    vec![TurnStart::new(turn).into(), StepStart(At::new(turn, 1)).into(), user(&format!("q{turn}"))]
}

fn end(turn: u32) -> Vec<Draft> {
    vec![StepEnd(At::new(turn, 1)).into(), TurnEnd::new(turn, Ending::Completed).into()]
}

/// Seven events, which add `q<number>` and `a<number>` to the history.
fn turn(number: u32) -> Vec<Draft> {
    let answer = format!("a{number}");
    begin(number).into_iter().chain([chunk(&answer), reply(&answer, &[])]).chain(end(number)).collect()
}
