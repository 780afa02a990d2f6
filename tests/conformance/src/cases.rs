//! What every store must do. [`crate::suite`] lists these.

use serde_json::value::RawValue;
use troupe_messages::content::Source;
use troupe_messages::llm::Usage;
use troupe_messages::log::{Draft, Header};
use troupe_messages::records::{InboxSpliced, Queue};
use troupe_messages::session::{Durability, Logged, Query, SessionError};
use troupe_messages::store::{Detail, Stored, Title};

use crate::*;

pub async fn another_runtime_resumes_the_same_state(disk: &impl Place, rig: &Rig) {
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

pub async fn a_session_has_one_writer(disk: &impl Place, rig: &Rig) {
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

pub async fn ids_are_unique_and_may_be_any_text(_: &impl Place, rig: &Rig) {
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

pub async fn a_stop_keeps_appends_that_nobody_awaited(_: &impl Place, rig: &Rig) {
    let open = rig.create("s").await;
    open.commit(Vec::new()).await;
    (0..200).for_each(|_| drop(open.session.append(user("unawaited"))));
    open.close().await;
    assert_eq!(rig.open("s").await.state().history.len(), 200);
}

pub async fn a_crash_of_the_actor_loses_nothing_and_keeps_the_lock(disk: &impl Place, rig: &Rig) {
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

pub async fn a_crash_of_the_store_loses_nothing(_: &impl Place, rig: &Rig) {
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

pub async fn listeners_hear_every_event_once_and_in_order(_: &impl Place, rig: &Rig) {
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

pub async fn a_fork_has_the_closed_turns_and_an_empty_inbox(_: &impl Place, rig: &Rig) {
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

pub async fn forks_outlive_their_ancestors(_: &impl Place, rig: &Rig) {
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

pub async fn the_list_is_newest_first_and_filtered(_: &impl Place, rig: &Rig) {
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

pub async fn many_sessions_write_at_once(_: &impl Place, rig: &Rig) {
    let ids: Vec<_> = (0..40).map(|number| format!("s{number}")).collect();
    futures::future::join_all(ids.iter().map(|id| rig.store(id, 3))).await;
    for id in &ids {
        assert_eq!(rig.events(id).await.len(), 21);
    }
    assert_eq!(rig.list(|_| {}).await.len(), ids.len());
}

pub async fn events_and_titles_come_back_byte_for_byte(disk: &impl Place, rig: &Rig) {
    let mut heard = rig.hear(|logged: &Logged| logged.events.to_vec());
    let deep = format!("{}{}", "[".repeat(20_000), "]".repeat(20_000));
    let large = format!("\"{}\"", "長".repeat(1 << 20));
    let data = [r#"{"z": 1,	"a":"\u0000\ud800é\u00e9\/", "z":1.50e+400}"#, "null", "\"'); --\\\\\"", &deep, &large];
    let drafts = data.map(|data| Draft::raw("odd\0\"type", &RawValue::from_string(data.into()).unwrap()));
    let open = rig.create("s").await;
    open.commit(drafts.into()).await;
    open.commit(vec![user("nul\0"), Title::new("a\0\"title", Source::new("user")).into()]).await;
    open.close().await;
    rig.kernel.root().drain().await;

    let other = disk.boot().await;
    let events = other.events("s").await;
    assert!(events[..5].iter().map(|event| event.data.get()).eq(data));
    assert!(events == std::iter::from_fn(|| heard.try_recv().ok()).flatten().collect::<Vec<_>>());
    assert_eq!(other.sessions.list(Query::default()).await.unwrap()[0].title.as_deref(), Some("a\0\"title"));
}

pub async fn a_long_log_is_read_whole_or_from_any_seq(_: &impl Place, rig: &Rig) {
    let open = rig.create("s").await;
    open.buffer(begin(1)).await;
    open.buffer((0..9000).map(|_| chunk("x")).collect()).await;
    open.commit([reply("long", &[])].into_iter().chain(end(1)).collect()).await;
    rig.fork("s", None, "fork").await;

    let all = rig.events("fork").await;
    assert!(all.iter().map(|event| event.seq).eq(0..9007));
    for from in [1, 5000, 9006, 9007, u64::MAX] {
        let tail = rig.sessions.read(&"fork".into(), from).await.unwrap();
        assert!(tail == all[from.min(9007) as usize..], "from {from}");
    }
    assert_eq!(texts(&rig.open("fork").await.state()), ["q1", "long"]);
}

pub async fn taking_over_a_free_session_changes_nothing(_: &impl Place, rig: &Rig) {
    rig.store("s", 1).await;
    rig.raw().take_over(&"s".into()).await.unwrap();
    assert_eq!(texts(&rig.open("s").await.state()), ["q1", "a1"]);
    assert!(matches!(rig.raw().take_over(&"other".into()).await, Err(SessionError::NotFound(_))));
}

/// Two turns and a queued prompt, as a store gives them out, under another id.
async fn exported(rig: &Rig, id: &str) -> Stored {
    let open = rig.create(&format!("source of {id}")).await;
    open.commit([turn(1), turn(2), vec![queue("more")]].into_iter().flatten().collect()).await;
    let mut log = rig.raw().read(open.session.id(), Detail::All).await.unwrap();
    log.header.id = id.into();
    log
}

pub async fn an_import_adds_what_a_log_lacks(_: &impl Place, rig: &Rig) {
    let whole = exported(rig, "s").await;
    let start = Stored::new(whole.header.clone(), whole.events[..7].to_vec(), 7);
    for (log, gained) in [(&start, 7), (&whole, 8), (&whole, 0), (&start, 0)] {
        assert_eq!(rig.sessions.import(vec![log.clone()]).await.unwrap(), [gained]);
    }
    assert_eq!(rig.raw().read(&"s".into(), Detail::All).await.unwrap(), whole);
    assert_eq!(rig.list(|query| query.unfinished = true).await, ["s", "source of s"]);
    assert_eq!(rig.open("s").await.state(), rig.state("source of s").await);
}

pub async fn an_import_with_one_bad_log_stores_none(_: &impl Place, rig: &Rig) {
    let (new, here) = (exported(rig, "new").await, exported(rig, "here").await);
    rig.sessions.import(vec![here.clone()]).await.unwrap();
    type Spoil = fn(&mut Stored);
    let faults: [(Spoil, &str); 5] = [
        (|log| log.events[8].time += 1, "has gone another way since event 8"),
        (|log| log.header.created_at += 1, "is another session"),
        (|log| drop(log.events.remove(3)), "event 3 is missing"),
        (|log| log.events[7].data = log.events[0].data.clone(), "that turn has been before"),
        (|log| log.header.id = "new".into(), "given twice"),
    ];
    for (spoil, why) in faults {
        let mut bad = here.clone();
        spoil(&mut bad);
        let refusal = rig.sessions.import(vec![new.clone(), bad]).await.unwrap_err().to_string();
        assert!(refusal.contains(why), "{refusal}");
    }
    assert!(matches!(rig.sessions.header(&"new".into()).await, Err(SessionError::NotFound(_))));
    assert_eq!(rig.events("here").await, here.events);
}
