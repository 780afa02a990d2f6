//! Migrations, rights, and what the tables hold.

use futures::future::join_all;
use troupe_conformance::*;
use troupe_messages::notes::{Note, NoteKey, Notes};
use troupe_messages::session::{Query, SessionError};
use troupe_messages::store::WriteError;

use crate::assert_has;
use crate::server::Schema;

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn many_workers_may_start_on_an_empty_database_at_once() {
    let schema = Schema::shared();
    let rigs = join_all((0..12).map(|_| schema.boot())).await;
    join_all(rigs.iter().enumerate().map(|(number, rig)| async move { rig.store(&format!("s{number}"), 1).await }))
        .await;
    assert_eq!(rigs[0].list(|_| {}).await.len(), 12);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_newer_schema_or_a_narrow_encoding_is_refused() {
    let schema = Schema::shared();
    schema.boot().await.store("s", 1).await;
    schema.sql("INSERT INTO troupe_migrations VALUES (999)");
    let create = format!("CREATE DATABASE {} OWNER troupe ENCODING 'LATIN1' TEMPLATE template0", schema.name);
    schema.server.run("psql", &["-c", &create]);
    let latin = schema.at(format!("{}?dbname={}", schema.url, schema.name));
    for (schema, why) in [(schema, "to version 999, and this one knows"), (latin, "its encoding is LATIN1")] {
        assert_has(schema.boot().await.sessions.list(Query::default()).await.unwrap_err(), why);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_writer_needs_only_its_schema_and_a_viewer_only_to_select() {
    let schema = Schema::shared();
    let (name, password) = (&schema.name, schema.server.fact("password"));
    let role = |role: &str| {
        schema.sql(&format!("CREATE ROLE {role} LOGIN PASSWORD '{password}'"));
        schema.at(format!("{}?user={role}", schema.url))
    };
    let (writer, viewer) = (role(&format!("w_{name}")), role(&format!("v_{name}")));
    schema.sql(&format!("CREATE SCHEMA {name} AUTHORIZATION w_{name}"));
    writer.boot().await.store("s", 1).await;
    schema.sql(&format!(
        "GRANT USAGE ON SCHEMA {name} TO v_{name}; GRANT SELECT ON ALL TABLES IN SCHEMA {name} TO v_{name}"
    ));

    let viewer = viewer.boot().await;
    assert_eq!((viewer.list(|_| {}).await.len(), viewer.events("s").await.len()), (1, 7));
    assert_has(viewer.sessions.remove(&"s".into()).await.unwrap_err(), "permission denied");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_fork_copies_no_event_and_the_last_removal_leaves_none() {
    let schema = Schema::shared();
    let rig = schema.boot().await;
    rig.store("source", 3).await;
    rig.fork("source", Some(2), "two").await;
    rig.fork("two", Some(1), "one").await;
    assert_eq!(schema.sql("SELECT count(*) FROM events"), "23");
    for (id, left) in [("source", "16"), ("two", "8"), ("one", "0")] {
        rig.sessions.remove(&id.into()).await.unwrap();
        assert_eq!(schema.sql("SELECT count(*) FROM events"), left);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_fork_that_races_the_removal_of_its_source_is_whole_or_absent() {
    let schema = Schema::shared();
    let (rig, other) = (schema.boot().await, schema.boot().await);
    let (source, fork) = (&"source".into(), &"fork".into());
    for _ in 0..30 {
        rig.store("source", 1).await;
        let (forked, removed) =
            tokio::join!(rig.sessions.fork(source, None, header("fork")), other.sessions.remove(source));
        removed.unwrap();
        if !matches!(forked, Err(SessionError::NotFound(_))) {
            assert_eq!(rig.events("fork").await.len(), 8);
            rig.sessions.remove(fork).await.unwrap();
        }
    }
    assert_eq!(schema.sql("SELECT count(*) FROM events"), "0");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_log_whose_rows_were_changed_is_not_continued_but_can_be_forked() {
    for (harm, why) in
        [("DELETE FROM events", "event 10 is missing"), ("UPDATE events SET event = '{'", "event 9 has been changed")]
    {
        let schema = Schema::shared();
        let rig = schema.boot().await;
        rig.store("s", 2).await;
        schema.sql(&format!("{harm} WHERE seq = {}", why.split(' ').nth(1).unwrap()));
        assert_has(rig.try_open("s").await.err().unwrap(), why);
        rig.fork("s", None, "saved").await;
        assert_eq!(texts(&rig.open("saved").await.state()), ["q1", "a1"]);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_note_changes_only_from_its_latest_version_and_goes_with_its_session() {
    let rig = Schema::shared().boot().await;
    let notes = rig.kernel.root().service::<dyn Notes>().unwrap();
    let (own, common) = (NoteKey::new(Some("s".into()), "note"), NoteKey::new(None, "note"));
    assert!(matches!(notes.replace(&own, 0, "early").await, Err(WriteError::Permanent(_))));
    rig.store("s", 1).await;
    for key in [&own, &common] {
        assert!(!notes.replace(key, 1, "of nothing").await.unwrap());
        for version in [0, 1] {
            let raced = join_all((0..6).map(|_| notes.replace(key, version, "nul\0"))).await;
            assert_eq!(raced.iter().filter(|won| *won.as_ref().unwrap()).count(), 1);
        }
    }
    rig.sessions.remove(&"s".into()).await.unwrap();
    assert_eq!(notes.read(&own).await.unwrap(), None);
    assert_eq!(notes.read(&common).await.unwrap(), Some(Note::new(2, "nul\0".into())));
    notes.remove(&common).await.unwrap();
    assert_eq!(notes.read(&common).await.unwrap(), None);
}
