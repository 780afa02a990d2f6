//! A real kernel around a store.

use std::sync::Arc;

use serde_json::json;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use troupe_kernel::{Cell, Ctx, Emit, Kernel, Mounted, Row, State as Life};
use troupe_messages::host::Host;
use troupe_messages::log::{Draft, Event, Header};
use troupe_messages::session::{Durability, Query, Session, SessionError, Sessions, State};
use troupe_messages::store::Store;

use crate::{header, turn};

/// Where a store keeps its logs. It outlasts a runtime, and several may share it.
pub trait Place {
    fn boot(&self) -> impl Future<Output = Rig>;
}

/// A runtime with a store and the `sessions` service. The store is the first row.
pub struct Rig {
    pub kernel: Kernel,
    pub rows: Vec<Mounted>,
    pub sessions: Arc<dyn Sessions>,
}

/// An open session, and the cell that owns it.
pub struct Open {
    pub session: Session,
    pub owner: Ctx,
}

impl Rig {
    pub async fn boot(store: Row, host: Host) -> Self {
        let sessions = troupe_session::plugins().into_iter().find(|plugin| plugin.name() == "session").unwrap();
        let kernel = Kernel::builder().arbiters(1.try_into().unwrap()).start().unwrap();
        kernel.root().provide(Arc::new(host)).unwrap();
        let rows = kernel.root().mount_all([store, sessions.row(json!({})).unwrap()]).await.unwrap();
        Self { sessions: kernel.root().service().unwrap(), kernel, rows }
    }

    /// The store itself, beneath the service.
    pub fn raw(&self) -> Arc<dyn Store> {
        self.kernel.root().service().unwrap()
    }

    pub fn owner(&self) -> Ctx {
        self.kernel.root().supervisor("owner", |_| async { Ok(()) })
    }

    pub async fn create_with(&self, header: Header) -> Result<Open, SessionError> {
        let owner = self.owner();
        Ok(Open { session: self.sessions.create(&owner, header).await?, owner })
    }

    pub async fn create(&self, id: &str) -> Open {
        self.create_with(header(id)).await.unwrap()
    }

    pub async fn try_open(&self, id: &str) -> Result<Open, SessionError> {
        let owner = self.owner();
        Ok(Open { session: self.sessions.open(&owner, &id.into()).await?, owner })
    }

    pub async fn open(&self, id: &str) -> Open {
        self.try_open(id).await.unwrap()
    }

    /// Stores a closed session of `turns` turns, each in a batch of its own.
    pub async fn store(&self, id: &str, turns: u32) {
        let open = self.create(id).await;
        for number in 1..=turns {
            open.commit(turn(number)).await;
        }
        open.close().await;
    }

    pub async fn fork(&self, from: &str, turn: Option<u32>, id: &str) {
        self.sessions.fork(&from.into(), turn, header(id)).await.unwrap();
    }

    pub async fn events(&self, id: &str) -> Vec<Event> {
        self.sessions.read(&id.into(), 0).await.unwrap()
    }

    pub async fn state(&self, id: &str) -> State {
        self.sessions.inspect(&id.into(), None).await.unwrap()
    }

    pub async fn list(&self, change: impl FnOnce(&mut Query)) -> Vec<String> {
        let mut query = Query::default();
        change(&mut query);
        self.sessions.list(query).await.unwrap().iter().map(|summary| summary.header.id.to_string()).collect()
    }

    pub fn hear<E: Emit, T: Send + 'static>(&self, take: fn(&E) -> T) -> UnboundedReceiver<T> {
        let (send, heard) = unbounded_channel();
        self.kernel.root().on(move |event: &E| drop(send.send(take(event))));
        heard
    }
}

impl Open {
    pub async fn commit(&self, events: Vec<Draft>) {
        self.session.append_all(Durability::Synced, events).await.unwrap();
    }

    pub async fn buffer(&self, events: Vec<Draft>) {
        self.session.append_all(Durability::Buffered, events).await.unwrap();
    }

    pub fn state(&self) -> State {
        self.session.state().clone()
    }

    pub fn actor(&self) -> Cell {
        self.owner.cell().children().remove(0)
    }

    pub async fn close(&self) {
        self.owner.cell().stop().await;
    }
}

pub async fn restart(cell: &Cell) {
    let restarts = cell.wait_for(|status| status.state == Life::Running).await.restarts;
    cell.crash("a test");
    cell.wait_for(|status| status.restarts > restarts && status.state == Life::Running).await;
}
