//! Restarts, lost answers, and connections that must not be made.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use troupe_conformance::*;
use troupe_messages::notes::{NoteKey, Notes};
use troupe_messages::session::{Durability, Query, SessionError};
use troupe_messages::store::Paused;

use crate::assert_has;
use crate::server::Schema;

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn writers_and_readers_outwait_a_restart_or_a_crash() {
    let mut schema = Schema::apart();
    schema.config["patienceMs"] = 600_000.into();
    let (rig, other) = (schema.boot().await, schema.boot().await);
    let mut paused = rig.hear(|paused: &Paused| paused.cause.clone());
    let open = rig.create("s").await;
    for (number, ending) in [(1, "stop"), (2, "crash")] {
        other.store(ending, 1).await;
        schema.server.run(ending, &[]);
        let written = open.session.append_all(Durability::Synced, turn(number));
        let starting = async {
            assert_has(paused.recv().await.unwrap().unwrap(), "PostgreSQL at 127.0.0.1");
            schema.server.run("start", &[]);
        };
        let (reopened, listed, ()) = tokio::join!(other.open(ending), other.list(|_| {}), starting);
        written.await.unwrap();
        assert_eq!((reopened.state().next_seq, listed.len() - 1), (7, number as usize));
        assert_eq!(paused.recv().await.unwrap(), None);
    }
    assert_eq!(texts(&other.state("s").await), ["q1", "a1", "q2", "a2"]);

    let holding = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND mode = 'ShareLock'";
    troupe_lab::eventually("both processes to show again", || schema.sql(holding) == "2");
    assert!(matches!(other.try_open("s").await, Err(SessionError::InUse { .. })));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_reader_gives_up_in_the_end_and_says_why() {
    let mut schema = Schema::apart();
    schema.config["patienceMs"] = 100.into();
    let rig = schema.boot().await;
    rig.store("s", 1).await;
    schema.server.run("stop", &[]);
    assert_has(rig.sessions.list(Query::default()).await.unwrap_err(), "/troupe: Connection refused");
    assert!(matches!(rig.try_open("s").await, Err(SessionError::Store(_))));
    schema.server.run("start", &[]);
    assert_eq!(rig.open("s").await.state().next_seq, 7);
}

type Doomed = Arc<Mutex<Option<&'static str>>>;

/// Passes bytes on, but hangs up in place of the answer to the first request that holds the doomed text.
async fn relay(mut client: TcpStream, mut server: TcpStream, doomed: Doomed) -> std::io::Result<()> {
    let (mut up, mut down, mut cut) = ([0; 8192], [0; 8192], false);
    loop {
        tokio::select! {
            read = client.read(&mut up) => {
                let bytes @ [_, ..] = &up[..read?] else { return Ok(()) };
                cut |= doomed.lock().unwrap().take_if(|text| String::from_utf8_lossy(bytes).contains(*text)).is_some();
                server.write_all(bytes).await?;
            }
            read = server.read(&mut down) => {
                let (bytes @ [_, ..], false) = (&down[..read?], cut) else { return Ok(()) };
                client.write_all(bytes).await?;
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_change_whose_answer_is_lost_is_made_once() {
    let (schema, listener) = (Schema::shared(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (server, doomed) = (format!("127.0.0.1:{}", schema.server.fact("port")), Doomed::default());
    let url = schema.url.replace(&server, &listener.local_addr().unwrap().to_string()) + "?sslmode=disable";
    let watched = doomed.clone();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, TcpStream::connect(&server).await.unwrap(), watched.clone()));
        }
    });
    let rig = schema.at(url).boot().await;
    let doom = |text| assert_eq!(doomed.lock().unwrap().replace(text), None, "an answer was to be lost");

    doom("first-id");
    let open = rig.create("first-id").await;
    doom("turn/start");
    open.commit(turn(1)).await;
    doom("second-id");
    rig.fork("first-id", None, "second-id").await;
    doom("second-id");
    let fork = rig.open("second-id").await;
    doom("a note's text");
    let notes = rig.kernel.root().service::<dyn Notes>().unwrap();
    assert!(notes.replace(&NoteKey::new(None, "note"), 0, "a note's text").await.unwrap());
    doom("nothing more");

    assert_eq!(texts(&fork.state()), ["q1", "a1"]);
    assert_eq!(schema.sql("SELECT count(*) FROM events"), "8");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn verify_full_wants_the_right_signer_and_the_right_name() {
    let mut schema = Schema::apart();
    schema.config["patienceMs"] = u32::MAX.into(); // No refusal here may pass for an outage.
    let hba = schema.server.folder.join("data/pg_hba.conf");
    std::fs::write(hba, "local all all trust\nhostssl all all 127.0.0.1/32 scram-sha-256\n").unwrap();
    schema.server.run("restart", &[]);
    let signer = |schema: &Schema| format!("&sslrootcert={}", schema.server.folder.join("ca.crt").display());
    let url = |host, mode, signer: &str| format!("{}?sslmode={mode}{signer}", schema.url.replace("127.0.0.1", host));

    let rig = schema.at(url("localhost", "verify-full", &signer(&schema))).boot().await;
    rig.store("s", 1).await;
    assert_eq!(schema.at(url("127.0.0.1", "require", "")).boot().await.events("s").await.len(), 7);
    for (url, why) in [
        (url("localhost", "verify-full", ""), "UnknownIssuer"),
        (url("localhost", "verify-full", &signer(&Schema::shared())), "invalid peer certificate"),
        (url("127.0.0.1", "verify-full", &signer(&schema)), "not valid for name"),
        (url("localhost", "disable", ""), "no encryption"),
        (schema.url.replace("troupe:", "troupe:x"), "password authentication failed"),
    ] {
        let refusal = schema.at(url).boot().await.sessions.list(Query::default()).await.unwrap_err().to_string();
        assert_has(&refusal, why);
        assert!(!refusal.contains(&schema.server.fact("password")));
    }
}
