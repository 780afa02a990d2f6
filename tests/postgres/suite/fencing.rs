//! Who may write a session, and what becomes of a writer that no longer may.

use std::sync::Arc;

use serde_json::value::to_raw_value;
use troupe_conformance::*;
use troupe_messages::log::{Event, Header};
use troupe_messages::session::{Durability, SessionError};
use troupe_messages::store::{Batch, Detail, ListStatus, WriteError};

use crate::assert_has;
use crate::server::Schema;

pub(crate) fn batch(seqs: std::ops::Range<u64>, text: &str) -> Arc<Batch> {
    let events = seqs.map(|seq| {
        let mut event = Event::new("test/note", seq, 0, to_raw_value(text).unwrap());
        event.ignorable = true;
        event
    });
    Arc::new(Batch::new(vec![events.collect()], ListStatus::default(), Durability::Synced))
}

fn child(id: &str, parent: &str) -> Header {
    let mut header = header(id);
    (header.parent_session, header.delegation_depth) = (Some(parent.into()), 1);
    header
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_stale_writer_writes_nothing_and_learns_so_even_from_an_empty_batch() {
    let schema = Schema::shared();
    let (old, new) = (schema.boot().await, schema.boot().await);
    let stale = old.raw().create(header("s")).await.unwrap();
    stale.append(batch(0..2, "before")).await.unwrap();
    new.raw().take_over(&"s".into()).await.unwrap();
    assert_has(old.try_open("s").await.err().unwrap(), "in use by a worker that has taken it over");
    let (_, fresh) = new.raw().open(&"s".into()).await.unwrap();

    for late in [batch(0..0, ""), batch(2..3, "stale"), batch(0..2, "before")] {
        let Err(WriteError::Permanent(why)) = stale.append(late).await else { panic!("it must fail for good") };
        assert_has(why, "taken over");
    }
    drop(stale);
    fresh.append(batch(2..3, "fresh")).await.unwrap();
    assert_has(old.try_open("s").await.err().unwrap(), "in use by process");
    drop(fresh);
    assert_eq!(old.open("s").await.state().next_seq, 3);
    assert_eq!(
        schema.sql("SELECT string_agg(event::json->>'data', ' ' ORDER BY seq) FROM events"),
        "before before fresh"
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_batch_that_comes_again_is_stored_once_and_one_out_of_place_never() {
    let rig = Schema::shared().boot().await;
    let writer = rig.raw().create(header("s")).await.unwrap();
    for fine in [batch(0..0, ""), batch(0..2, "a"), batch(0..2, "a"), batch(0..0, "")] {
        writer.append(fine).await.unwrap();
    }
    for wrong in [batch(0..2, "b"), batch(1..3, "a"), batch(3..4, "a")] {
        assert!(matches!(writer.append(wrong).await, Err(WriteError::Permanent(_))));
    }
    assert_eq!(rig.events("s").await.len(), 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_takeover_in_mid_stream_reads_exactly_what_was_acknowledged() {
    let schema = Schema::shared();
    let rigs = (schema.boot().await, schema.boot().await);
    let (old, new) = (rigs.0.raw(), rigs.1.raw());
    for round in 0..20 {
        let id = format!("s{round}");
        let writer = old.create(header(&id)).await.unwrap();
        let writing = async {
            let mut acknowledged = 0;
            while writer.append(batch(acknowledged..acknowledged + 1, "x")).await.is_ok() {
                acknowledged += 1;
            }
            acknowledged
        };
        let id = id.into();
        let taking = async {
            new.take_over(&id).await.unwrap();
            new.open(&id).await.unwrap().0
        };
        let (acknowledged, found) = tokio::join!(writing, taking);
        assert_eq!((found.next_seq, &found), (acknowledged, &new.read(&id, Detail::All).await.unwrap()));
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_takeover_reaches_the_subagents_of_the_same_process_and_no_others() {
    let schema = Schema::shared();
    let (old, other, new) = (schema.boot().await, schema.boot().await, schema.boot().await);
    let open = [
        old.create("root").await,
        old.create_with(child("beside", "root")).await.unwrap(),
        old.create_with(child("below", "beside")).await.unwrap(),
        other.create_with(child("placed", "root")).await.unwrap(),
        old.create("unrelated").await,
    ];
    new.raw().take_over(&"root".into()).await.unwrap();

    let appended = futures::future::join_all(open.iter().map(|open| open.session.commit(user("late")))).await;
    assert_eq!(appended.iter().map(Result::is_ok).collect::<Vec<_>>(), [false, false, false, true, true]);
    assert_has(open[0].session.sync().await.unwrap_err(), "taken over");
    assert_eq!(new.open("below").await.state().next_seq, 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_process_that_takes_a_session_back_can_open_its_subagents_again() {
    let schema = Schema::shared();
    let (first, second) = (schema.boot().await, schema.boot().await);
    let stale = [
        first.create("root").await,
        first.create_with(child("beside", "root")).await.unwrap(),
        first.create_with(child("below", "beside")).await.unwrap(),
    ];
    second.raw().take_over(&"root".into()).await.unwrap();
    let meanwhile = second.open("beside").await;
    assert_has(first.raw().open(&"below".into()).await.err().unwrap(), "a worker that has taken it over");

    first.raw().take_over(&"root".into()).await.unwrap();

    first.raw().open(&"below".into()).await.unwrap();
    meanwhile.session.commit(user("it was placed apart")).await.unwrap();
    assert!(stale[2].session.commit(user("late")).await.is_err());
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn of_many_that_open_at_once_one_wins() {
    let schema = Schema::shared();
    let rigs = futures::future::join_all((0..4).map(|_| schema.boot())).await;
    rigs[0].store("s", 1).await;
    let opened = futures::future::join_all(rigs.iter().chain(&rigs).map(|rig| rig.try_open("s"))).await;
    let refused = opened.iter().filter(|opened| matches!(opened, Err(SessionError::InUse { .. })));
    assert_eq!((opened.iter().flatten().count(), refused.count()), (1, 7));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_stale_writer_cannot_reach_a_new_session_of_the_same_id() {
    let rig = Schema::shared().boot().await;
    let stale = rig.raw().create(header("s")).await.unwrap();
    rig.raw().take_over(&"s".into()).await.unwrap();
    rig.sessions.remove(&"s".into()).await.unwrap();
    let _new = rig.raw().create(header("s")).await.unwrap();
    assert!(matches!(stale.append(batch(0..1, "stale")).await, Err(WriteError::Permanent(_))));
    assert_eq!(rig.events("s").await, []);
}
