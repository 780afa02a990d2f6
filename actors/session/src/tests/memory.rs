//! What only the store in memory can show: power cuts and full disks.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use troupe_messages::session::{Logged, Session};
use troupe_messages::store::{Batch, Detail, Paused, Store, WriteError, Writer};

use super::*;
use crate::actor::{self, OpenLog};
use crate::backend::Backend;

#[tokio::test]
async fn a_power_cut_keeps_exactly_what_was_acknowledged_as_synced() {
    let store = MemoryStore::new();
    let rig = Disk::Memory(store.clone()).boot().await;
    let (open, _never_synced) = (rig.create("s").await, rig.create("empty").await);
    open.session.commit(queue("accepted")).await.unwrap();
    open.buffer(turn(1)).await;
    rig.events("s").await;

    let after_cut = Disk::Memory(store.after_power_loss()).boot().await;
    assert_eq!(after_cut.list(|query| query.unfinished = true).await, ["s"]);
    assert_eq!(after_cut.open("s").await.state().next_seq, 1);
    assert!(matches!(after_cut.try_open("empty").await, Err(SessionError::NotFound(_))));
    assert_eq!(Disk::Memory(store.after_kill()).boot().await.open("s").await.state().next_seq, 8);
}

#[tokio::test]
async fn a_full_disk_holds_back_acknowledgements_and_notices_until_there_is_room() {
    let store = MemoryStore::new();
    let rig = Disk::Memory(store.clone()).boot().await;
    let mut paused = rig.hear(|paused: &Paused| paused.cause.clone());
    let mut heard = rig.hear(|logged: &Logged| logged.events[0].seq);
    let open = rig.create("s").await;
    store.set_full(true);
    open.buffer(vec![chunk("may be heard unwritten")]).await;
    let mut before_an_effect = open.session.append_all(Durability::Synced, begin(1));
    open.buffer(vec![chunk("waits its turn")]).await;

    assert_eq!(paused.recv().await.unwrap().unwrap(), "the store is full");
    assert_eq!(rig.events("s").await, []);
    assert!(futures::poll!(&mut before_an_effect).is_pending());
    assert_eq!((heard.recv().await, heard.try_recv().ok()), (Some(0), None));

    store.set_full(false);
    before_an_effect.await.unwrap();
    assert_eq!(paused.recv().await.unwrap(), None);
    assert_eq!((heard.recv().await, heard.recv().await), (Some(1), Some(4)));
}

#[tokio::test]
async fn a_full_disk_does_not_keep_a_session_from_closing() {
    let store = MemoryStore::new();
    let rig = Disk::Memory(store.clone()).boot().await;
    let open = rig.create("s").await;
    open.commit(turn(1)).await;
    store.set_full(true);
    let unstored = open.session.commit(queue("never acknowledged"));
    open.close().await;
    assert!(unstored.await.unwrap_err().to_string().ends_with("were not stored: the store is full"));
    assert!(!rig.open("s").await.state().has_work());
}

#[tokio::test]
async fn a_crash_of_the_writer_loses_and_repeats_nothing() {
    let store = MemoryStore::new();
    let rig = Disk::Memory(store.clone()).boot().await;
    let mut paused = rig.hear(|paused: &Paused| paused.cause.is_some());
    let mut heard = rig.hear(|logged: &Logged| logged.events.to_vec());
    let open = rig.create("s").await;
    open.commit(turn(1)).await;
    let writer = open.actor().find("log-writer").unwrap();

    // One batch is with the store, one event waits behind it, and one comes while the writer is down.
    store.set_full(true);
    let waiting = open.session.append_all(Durability::Synced, begin(2));
    assert_eq!(paused.recv().await, Some(true));
    open.buffer(vec![chunk("a")]).await;
    writer.crash("a test");
    open.buffer(vec![reply("a", &[])]).await;
    writer.wait_for(|status| status.restarts == 1).await;
    store.set_full(false);
    waiting.await.unwrap();
    open.commit(end(2)).await;

    rig.kernel.root().drain().await;
    let stored = rig.events("s").await;
    assert!(stored.iter().map(|event| event.seq).eq(0..open.state().next_seq));
    assert_eq!(std::iter::from_fn(|| heard.try_recv().ok()).flatten().collect::<Vec<_>>(), stored);
    assert_eq!(open.actor().status().restarts, 0);
}

/// Takes one permit for each batch.
struct SlowWriter(Box<dyn Writer>, Arc<Semaphore>);

#[async_trait::async_trait]
impl Writer for SlowWriter {
    async fn append(&self, batch: Arc<Batch>) -> Result<(), WriteError> {
        self.1.acquire().await.unwrap().forget();
        self.0.append(batch).await
    }
}

#[tokio::test]
async fn a_store_that_outlasts_the_deadline_of_a_cleanup_still_gets_every_event() {
    let kernel = troupe_kernel::Kernel::builder().undo_deadline(Duration::from_millis(10)).start().unwrap();
    let store = MemoryStore::new();
    kernel.root().provide::<dyn Store>(Arc::new(store.clone())).unwrap();
    let permits = Arc::new(Semaphore::new(0));
    let writer = Box::new(SlowWriter(store.create(header("s")).await.unwrap(), permits.clone()));
    let log = OpenLog { header: header("s"), fold: Default::default(), state: State::default(), writer };
    let backend = Arc::new(Backend::new(kernel.root().clone()));
    let session = Session::new(Arc::new(actor::spawn(kernel.root(), backend, Arc::default(), log)));
    let in_flight = session.append_all(Durability::Synced, begin(1));
    session.append(reply("paid for", &[])).await.unwrap();
    let before = session.state().clone();

    let actor = kernel.root().cell().find("session").unwrap();
    actor.crash("a test");
    actor.wait_for(|status| status.restarts == 1).await;
    permits.add_permits(10);

    in_flight.await.unwrap();
    assert_eq!(session.sync().await.unwrap(), before.next_seq);
    assert_eq!(store.read(&"s".into(), Detail::All).await.unwrap().next_seq, before.next_seq);
}
