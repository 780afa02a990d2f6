//! What every store must do.

use troupe_messages::session::Logged;
use troupe_messages::store::{Paused, Title};

use super::*;

macro_rules! on_every_store {
    ($($test:ident),* $(,)?) => {
        on_every_store!(@ memory: $($test),*);
        on_every_store!(@ zstd: $($test),*);
        on_every_store!(@ plain: $($test),*);
    };
    (@ $disk:ident: $($test:ident),*) => {
        mod $disk {
            $(#[tokio::test]
            async fn $test() {
                let disk = super::Disk::$disk();
                let rig = disk.boot().await;
                super::$test(&disk, &rig).await;
                rig.kernel.shutdown().await;
            })*
        }
    };
}

on_every_store!(
    another_runtime_resumes_the_same_state,
    a_session_has_one_writer,
    ids_are_unique_and_may_be_any_text,
    a_stop_keeps_appends_that_nobody_awaited,
    a_crash_of_the_actor_loses_nothing_and_keeps_the_lock,
    a_crash_of_the_store_loses_nothing,
    listeners_hear_every_event_once_and_in_order,
    a_fork_has_the_closed_turns_and_an_empty_inbox,
    forks_outlive_their_ancestors,
    the_list_is_newest_first_and_filtered,
    many_sessions_write_at_once,
);

async fn another_runtime_resumes_the_same_state(disk: &Disk, rig: &Rig) {
    let open = rig.create("s").await;
    open.commit(turn(1)).await;
    open.buffer(begin(2)).await;
    open.buffer(vec![reply("", &["a", "b"]), call("a"), queue("later")]).await;
    open.close().await;

    let resumed = disk.boot().await;
    let again = resumed.open("s").await;
    assert_eq!((again.state(), again.session.header()), (open.state(), open.session.header()));
    let started: Vec<_> = again.state().open.unwrap().unanswered.iter().map(|call| call.started).collect();
    assert_eq!(started, [Some(11), None]);
    assert_eq!(again.session.append(result("a", "done")).await.unwrap(), 13);
    assert_eq!(resumed.sessions.read(&"s".into(), 13).await.unwrap()[0].source_event_seqs, [11]);
    assert_eq!(texts(&resumed.sessions.inspect(&"s".into(), Some(2)).await.unwrap()), ["q1"]);
}

async fn a_session_has_one_writer(disk: &Disk, rig: &Rig) {
    let (open, other) = (rig.create("s").await, disk.boot().await);
    open.commit(turn(1)).await;
    for rig in [rig, &other] {
        assert!(matches!(rig.try_open("s").await, Err(SessionError::InUse { .. })));
        assert!(matches!(rig.sessions.remove(&"s".into()).await, Err(SessionError::InUse { .. })));
        assert_eq!(rig.events("s").await.len(), 7);
    }
    open.close().await;
    assert!(matches!(open.session.append(user("late")).await, Err(SessionError::Gone(_))));
    other.open("s").await;
}

async fn ids_are_unique_and_may_be_any_text(_: &Disk, rig: &Rig) {
    let long = "長".repeat(10_000);
    let ids = ["..", ".", "../../escape", "a/b", "a~002Fb", "A", "a", "nul\0\n\"", &long, &format!("{long}!")];
    for id in ids {
        assert!(matches!(rig.try_open(id).await, Err(SessionError::NotFound(_))));
        rig.store(id, 1).await;
    }
    for id in ids {
        let elsewhere = Header::new(id.into(), "/other");
        assert!(matches!(rig.create_with(elsewhere).await, Err(SessionError::Exists(_))));
        assert_eq!(rig.sessions.header(&id.into()).await.unwrap().id.as_str(), id);
    }
    assert_eq!(rig.list(|_| {}).await.len(), ids.len());
    assert!(matches!(rig.create_with(header("")).await, Err(SessionError::Invalid(_))));
    assert!(matches!(rig.try_open("").await, Err(SessionError::NotFound(_))));
}

async fn a_stop_keeps_appends_that_nobody_awaited(_: &Disk, rig: &Rig) {
    let open = rig.create("s").await;
    open.commit(Vec::new()).await;
    (0..200).for_each(|_| drop(open.session.append(user("unawaited"))));
    open.close().await;
    assert_eq!(rig.open("s").await.state().history.len(), 200);
}

async fn a_crash_of_the_actor_loses_nothing_and_keeps_the_lock(disk: &Disk, rig: &Rig) {
    let open = rig.create("s").await;
    open.buffer(begin(1)).await;
    open.buffer(vec![chunk("a"), chunk("b")]).await;
    let before = open.state();
    restart(&open.actor()).await;
    assert_eq!(open.state(), before);

    let panicking = open.session.update(Durability::Synced, Box::new(|_| panic!("a plugin's bug")));
    let next = open.session.commit(reply("ab", &[]));
    assert!(matches!(panicking.await, Err(SessionError::Gone(_))));
    assert_eq!(next.await.unwrap(), 5);
    assert_eq!(rig.events("s").await[5].source_event_seqs, [3, 4]);
    assert!(matches!(disk.boot().await.try_open("s").await, Err(SessionError::InUse { .. })));
}

async fn a_crash_of_the_store_loses_nothing(_: &Disk, rig: &Rig) {
    let open = rig.create("s").await;
    for number in 1..=3 {
        let in_flight = open.session.append_all(Durability::Synced, turn(number));
        restart(rig.rows[0].cell()).await;
        in_flight.await.unwrap();
    }
    assert!(matches!(rig.try_open("s").await, Err(SessionError::InUse { .. })));
    open.close().await;
    assert_eq!(texts(&rig.open("s").await.state()), ["q1", "a1", "q2", "a2", "q3", "a3"]);
}

async fn listeners_hear_every_event_once_and_in_order(_: &Disk, rig: &Rig) {
    let mut heard = rig.hear(|logged: &Logged| logged.events.to_vec());
    let open = rig.create("s").await;
    for number in 1..=20 {
        turn(number).into_iter().for_each(|event| drop(open.session.append(event)));
        if number % 3 == 0 {
            open.commit(Vec::new()).await;
        }
    }
    open.commit(Vec::new()).await;
    rig.kernel.root().drain().await;
    let heard: Vec<_> = std::iter::from_fn(|| heard.try_recv().ok()).flatten().collect();
    assert_eq!((heard.len(), heard), (140, rig.events("s").await));
}

async fn a_fork_has_the_closed_turns_and_an_empty_inbox(_: &Disk, rig: &Rig) {
    let open = rig.create("s").await;
    open.commit(turn(1)).await;
    open.buffer(turn(2)).await;
    open.buffer(vec![queue("third"), Title::new("between turns", Source::new("user")).into()]).await;
    open.buffer(begin(3)).await;
    rig.fork("s", None, "all").await;
    rig.fork("s", Some(1), "first").await;
    rig.fork("s", Some(0), "none").await;
    let open_turn = rig.sessions.fork(&"s".into(), Some(3), header("x")).await.unwrap_err();
    assert_eq!(open_turn.to_string(), "refused: session s has 2 closed turns, so no turn 3 to fork");
    assert!(matches!(rig.sessions.fork(&"s".into(), None, header("all")).await, Err(SessionError::Exists(_))));

    let all = rig.open("all").await;
    let state = all.state();
    assert_eq!(texts(&state), ["q1", "a1", "q2", "a2"]);
    assert_eq!((state.has_work(), state.steps, state.usage, state.own_from), (false, 0, Usage::default(), 17));
    assert_eq!((state.events::<Title>().len(), state.own::<Title>().count()), (1, 0));
    assert_eq!(all.session.header().parent_session, Some("s".into()));
    assert_eq!(texts(&rig.state("first").await), ["q1", "a1"]);
    assert_eq!(rig.events("none").await.len(), 1);

    all.commit(turn(3)).await;
    open.commit(vec![reply("the parent's own", &[])]).await;
    assert_eq!(texts(&rig.state("all").await)[4..], ["q3", "a3"]);
    assert_eq!(texts(&rig.state("s").await)[4..], ["q3", "the parent's own"]);
}

async fn forks_outlive_their_ancestors(_: &Disk, rig: &Rig) {
    rig.store("first", 2).await;
    rig.fork("first", None, "second").await;
    let second = rig.open("second").await;
    second.commit(turn(3)).await;
    second.close().await;
    rig.fork("second", None, "third").await;
    rig.fork("second", Some(1), "early").await;
    let events = rig.events("third").await;

    for id in ["first", "second"] {
        rig.sessions.remove(&id.into()).await.unwrap();
        assert!(matches!(rig.sessions.header(&id.into()).await, Err(SessionError::NotFound(_))));
    }
    rig.store("first", 1).await;
    assert_eq!(rig.events("third").await, events);
    assert_eq!(texts(&rig.open("third").await.state()), ["q1", "a1", "q2", "a2", "q3", "a3"]);
    assert_eq!(texts(&rig.open("early").await.state()), ["q1", "a1"]);
}

async fn the_list_is_newest_first_and_filtered(_: &Disk, rig: &Rig) {
    assert_eq!(rig.list(|_| {}).await, [""; 0]);
    rig.store("old", 1).await;
    rig.store("removed", 1).await;
    let busy = rig.create_with(Header::new("busy".into(), "/other")).await.unwrap();
    busy.commit(vec![queue("work"), Title::new("A title", Source::new("user")).into()]).await;
    let mut child = header("child");
    (child.parent_session, child.delegation_depth) = (Some("old".into()), 1);
    rig.create_with(child).await.unwrap().commit(begin(1)).await;
    rig.sessions.remove(&"removed".into()).await.unwrap();

    assert_eq!(rig.list(|_| {}).await, ["busy", "old"]);
    assert_eq!(rig.list(|query| query.children = true).await, ["child", "busy", "old"]);
    assert_eq!(rig.list(|query| query.cwd = Some("/work".into())).await, ["old"]);
    assert_eq!(rig.list(|query| query.limit = Some(1)).await, ["busy"]);
    assert_eq!(rig.list(|query| query.limit = Some(0)).await, [""; 0]);
    assert_eq!(rig.list(|query| query.unfinished = true).await, ["busy"]);
    assert_eq!(rig.sessions.list(Query::default()).await.unwrap()[0].title.as_deref(), Some("A title"));

    busy.commit(vec![InboxSpliced::new(Queue::NextTurn, 0, 1, Vec::new()).into()]).await;
    rig.open("old").await.commit(begin(2)).await;
    assert_eq!(rig.list(|query| query.unfinished = true).await, ["old"]);
    assert_eq!(rig.list(|_| {}).await, ["old", "busy"]);
}

async fn many_sessions_write_at_once(_: &Disk, rig: &Rig) {
    let ids: Vec<_> = (0..40).map(|number| format!("s{number}")).collect();
    futures::future::join_all(ids.iter().map(|id| rig.store(id, 3))).await;
    for id in &ids {
        assert_eq!(rig.events(id).await.len(), 21);
    }
    assert_eq!(rig.list(|_| {}).await.len(), ids.len());
}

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
