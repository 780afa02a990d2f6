//! Seeded properties: what is written is what is read, whatever happens to the bytes in between.

use std::fs;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use troupe_messages::ids::SessionId;
use troupe_messages::store::{Detail, Store};

use super::*;

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

/// A move whose meaning depends on the state. Many are illegal, and must be refused without a trace.
fn draft(state: &State, (kind, number, text): &(u8, usize, String)) -> Draft {
    let At { turn, step, .. } = state.at;
    let node = |offset: usize| state.history.get((number + offset) % state.history.len().max(1)).map_or(0, |n| n.seq);
    let id = ["a", "b"][number % 2];
    match kind {
        0 => TurnStart::new(turn + 1).into(),
        1 => TurnEnd::new(turn, Ending::Completed).into(),
        2 => StepStart(At::new(turn, step + 1)).into(),
        3 => StepEnd(state.at).into(),
        4 => user(text),
        5 => chunk(text),
        6 => reply(text, &["a", "b"][..number % 3]),
        7 => call(id),
        8 | 9 => result(id, text),
        10 => queue(text),
        11 => InboxSpliced::new(Queue::NextTurn, number % 2, 1, Vec::new()).into(),
        12 => user(text).replacing(node(0), node(text.len())),
        13 => result(id, text).replacing(node(0), node(0)),
        _ => Draft::raw(format!("x{text}"), &json!({"sum": "12345678", text: number})),
    }
}

/// Checks that each result in the history follows its call, and that no other call is left out.
fn is_paired(state: &State) -> bool {
    let mut owed = Vec::new();
    let in_order = state.history.iter().all(|node| match &node.message.tool_call_id {
        Some(id) => owed.iter().position(|call| call == id).map(|at| owed.remove(at)).is_some(),
        None => std::mem::replace(&mut owed, node.message.calls().map(|call| call.id.clone()).collect()).is_empty(),
    });
    in_order && owed.len() == state.open.as_ref().map_or(0, |open| open.unanswered.len())
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn any_accepted_log_loads_to_the_state_that_wrote_it(
        batches in prop::collection::vec(prop::collection::vec((0..15_u8, 0..64_usize, "(?s).{0,12}"), 1..3), 0..200),
    ) {
        for disk in [Disk::memory(), Disk::zstd(), Disk::plain()] {
            tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
                let rig = disk.boot().await;
                let mut heard = rig.hear(|logged: &troupe_messages::session::Logged| logged.events.to_vec());
                let open = rig.create("s").await;
                for (index, moves) in batches.iter().enumerate() {
                    let before = open.state();
                    let drafts = moves.iter().map(|step| draft(&before, step)).collect();
                    let durability = if index % 50 == 49 { Durability::Synced } else { Durability::Buffered };
                    if open.session.append_all(durability, drafts).await.is_err() {
                        assert_eq!(open.state(), before);
                    }
                    assert!(is_paired(&open.state()));
                }
                open.close().await;
                rig.kernel.root().drain().await;
                assert_eq!(rig.events("s").await, std::iter::from_fn(|| heard.try_recv().ok()).flatten().collect::<Vec<_>>());
                assert_eq!(rig.open("s").await.state(), open.state());
                rig.kernel.shutdown().await;
            });
        }
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn the_reader_takes_any_bytes(
        start in prop::sample::select(vec![&b""[..], b"\x28\xB5\x2F\xFD", br#"{"type":"session","version":4}"#]),
        rest in prop::collection::vec(any::<u8>(), 0..200),
    ) {
        prop_assert_eq!(crate::read_log(&[start, &rest].concat()), 0);
    }
}

/// Every cut and a flip in every byte, of a log whose batches are whole turns.
#[tokio::test]
async fn harm_to_any_byte_leaves_whole_batches_and_is_noticed() {
    for disk in [Disk::zstd(), Disk::plain()] {
        let rig = disk.boot().await;
        let (store, id) = (rig.kernel.root().service::<dyn Store>().unwrap(), SessionId::from("s"));
        rig.store("s", 2).await;
        let (bytes, events) = (fs::read(disk.log("s")).unwrap(), rig.events("s").await);
        assert_eq!(crate::read_log(&bytes), 14);
        let file = fs::File::options().write(true).open(disk.log("s")).unwrap();
        for at in 1..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1 << (at % 8);
            for (harmed, cut) in [(&bytes[..at], true), (&flipped[..], false)] {
                std::os::unix::fs::FileExt::write_all_at(&file, harmed, 0).unwrap();
                file.set_len(harmed.len() as u64).unwrap();
                let stored = store.read(&id, Detail::All).await.unwrap();
                let count = stored.events.len();
                assert!(count % 7 == 0 && stored.events == events[..count], "byte {at} changed events");
                if cut {
                    assert!(stored.damage.is_none() || count == 0, "a cut at {at} passed for damage");
                } else {
                    // Only harm to the last batch can pass for a torn tail, whose bytes are kept too.
                    assert!(stored.damage.is_some() || count >= 7, "a flip at {at} went unnoticed");
                }
            }
        }
    }
}
