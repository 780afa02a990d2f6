//! What a log accepts, and what it derives.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use troupe_messages::log::{Record, RecordType};
use troupe_messages::records::{AssistantAttempt, SystemMessage};
use troupe_messages::store::{Batch, ListStatus, Stored};

use super::*;

#[derive(Serialize, Deserialize)]
struct Vital {}

impl Record for Vital {
    const TYPE: &'static str = "plugin/vital";
    const IGNORABLE: bool = false;
}

fn system(text: &str) -> Draft {
    SystemMessage::new(1, 1, Message::new(Role::System, vec![Block::text(text)], Source::new("test")).into()).into()
}

#[tokio::test]
async fn a_batch_with_one_bad_event_is_refused_whole() {
    let rig = Disk::memory().boot().await;
    let open = rig.create("s").await;
    open.commit(begin(1)).await;
    open.commit(vec![reply("", &["a", "b"]), call("a"), result("a", "one")]).await;
    let before = open.state();
    let cases = [
        (TurnStart::new(2).into(), "a turn is still open"),
        (StepStart(At::new(1, 2)).into(), r#"call "b" has no result yet"#),
        (StepEnd(At::new(1, 1)).into(), r#"call "b" has no result yet"#),
        (user("between a call and its result"), r#"call "b" has no result yet"#),
        (result("a", "twice"), "no such unanswered call"),
        (call("unknown"), "no such unanswered call"),
        (InboxSpliced::new(Queue::NextStep, 0, 1, Vec::new()).into(), "it reaches past the queue"),
        (user("summary").replacing(0, 3), "event 0 is not on the surface"),
        (user("summary").replacing(5, 3), "its range runs backwards"),
        (user("summary").replacing(3, 5), "it would part a call from its result"),
        (user("summary").replacing(5, 5), "it would part a call from its result"),
        (Draft::raw("note", &0).citing([99]), "it cites a later event"),
        (Draft::raw("turn/end", &"junk"), "its data is malformed"),
        (Draft::raw("user/message", &Message::user("unseen")), "a message needs a `surfaceOp`"),
        (Draft::raw("note", &BTreeMap::from([((), ())])), "key must be a string"),
        (Vital {}.into(), "its type is unknown"),
    ];
    for (bad, why) in cases {
        let batch = vec![chunk("good"), user("also good").replacing(2, 2), bad];
        let error = open.session.append_all(Durability::Synced, batch).await.unwrap_err();
        assert!(matches!(&error, SessionError::Invalid(text) if text.contains(why)), "{error}, and not {why}");
        assert_eq!(open.state(), before);
    }
    open.commit(vec![result("b", "two"), user("summary").replacing(2, 6), reply("end", &[])]).await;
    assert_eq!(texts(&open.state()), ["summary", "end"]);
    assert_eq!(rig.state("s").await, open.state());
    assert_eq!(rig.events("s").await[8].source_event_seqs, [0; 0]);
}

#[tokio::test]
async fn steps_nest_in_turns_and_both_only_count_up() {
    let rig = Disk::memory().boot().await;
    let open = rig.create("s").await;
    open.commit(turn(1)).await;
    let (turn, step) = (|number| TurnStart::new(number).into(), |turn, step| StepStart(At::new(turn, step)).into());
    let close = |number| TurnEnd::new(number, Ending::Completed).into();
    let cases: [(Vec<Draft>, _); 7] = [
        (vec![turn(1)], "that turn has been before"),
        (vec![close(1)], "that turn is not open"),
        (vec![step(1, 2)], "its turn is not open"),
        (vec![reply("unasked", &[])], "no turn is open"),
        (vec![turn(2), step(2, 1), step(2, 2)], "a step is still open"),
        (vec![turn(2), step(2, 1), close(2)], "a step is still open"),
        (vec![turn(2), step(2, 1), StepEnd(At::new(2, 1)).into(), step(2, 1)], "that step has been before"),
    ];
    for (batch, why) in cases {
        let error = open.session.append_all(Durability::Buffered, batch).await.unwrap_err().to_string();
        assert!(error.ends_with(why), "{error}, and not {why}");
    }
}

#[tokio::test]
async fn an_unknown_type_is_kept_if_ignorable_and_else_needs_its_plugin() {
    let disk = Disk::zstd();
    let rig = disk.boot().await;
    rig.kernel.root().register(RecordType::of::<Vital>()).unwrap();
    for (id, event) in [("vital", Vital {}.into()), ("optional", Draft::raw("plugin/note", &[1]))] {
        let open = rig.create(id).await;
        open.commit(vec![event]).await;
        open.close().await;
        rig.open(id).await.close().await;
    }

    let without = disk.boot().await;
    assert_eq!(without.open("optional").await.state().records["plugin/note"][0].data.get(), "[1]");
    let error = without.try_open("vital").await.err().unwrap().to_string();
    assert!(error.starts_with("cannot load session vital: event 0 (`plugin/vital`): its type is unknown"), "{error}");
    assert_eq!(without.events("vital").await.len(), 1);
    rig.open("vital").await;
}

#[tokio::test]
async fn replacements_may_name_nodes_that_the_history_leaves_out() {
    let rig = Disk::memory().boot().await;
    let open = rig.create("s").await;
    open.commit(begin(1)).await;
    let empty = reply("", &[]);
    open.commit(vec![system("old"), reply("", &["a"]), result("a", "long"), empty, user("latest")]).await;
    open.commit(vec![result("a", "pruned").replacing(5, 5), system("new").replacing(3, 3)]).await;
    assert_eq!(texts(&open.state()), ["q1", "", "pruned", "latest"]);

    open.commit(vec![user("summary").replacing(2, 6)]).await;
    let state = open.state();
    assert_eq!(texts(&state), ["summary", "latest"]);
    assert_eq!((state.system.unwrap().message.text(), state.usage.total_tokens), ("new".into(), 22));
}

#[tokio::test]
async fn each_attempt_cites_its_own_chunks() {
    let rig = Disk::memory().boot().await;
    let open = rig.create("s").await;
    open.commit(begin(1)).await;
    let failed = AssistantAttempt::new(1, 1, None).into();
    open.commit(vec![chunk("lost"), failed, chunk("a"), Draft::raw("note", &0), chunk("b"), reply("ab", &[])]).await;
    let events = rig.events("s").await;
    assert_eq!((&events[4].source_event_seqs[..], &events[8].source_event_seqs[..]), (&[3][..], &[5, 7][..]));
    assert_eq!(texts(&open.state()), ["q1", "ab"]);
}

#[tokio::test]
async fn nothing_is_accepted_that_a_later_load_would_choke_on() {
    let disk = Disk::plain();
    let rig = disk.boot().await;
    let open = rig.create("s").await;
    let deep = (0..200).fold(Value::Null, |inner, _| json!([inner]));
    let in_a_message = UserMessage(Message::notice(Source::new("user").with("deep", deep.clone()), "hi").into());
    assert!(matches!(open.session.append(in_a_message).await, Err(SessionError::Invalid(_))));

    let mut with_meta = ToolResult::new(1, 1, Message::tool_result(&"a".into(), Vec::new(), false).into());
    with_meta.meta = Some(deep);
    let pretty = RawValue::from_string("{\r\n  \"a\": \"x\\ny\"\n}".into()).unwrap();
    open.commit(begin(1)).await;
    open.commit(vec![reply("", &["a"]), with_meta.into(), Draft::raw("note", &pretty)]).await;
    open.close().await;
    assert_eq!(rig.open("s").await.state(), open.state());
}

#[tokio::test]
async fn a_limit_that_cannot_be_read_is_refused_on_append_on_import_and_on_load() {
    let rig = Disk::memory().boot().await;
    let unreadable = || Draft::raw("budget/set", &json!({"maxSteps": "five"}));
    let is_refused = |error: SessionError| error.to_string().contains("(`budget/set`): its data is malformed");
    assert!(is_refused(rig.create("new").await.session.append(unreadable()).await.unwrap_err()));

    let events = vec![Event::new("budget/set", 0, 0, unreadable().data.unwrap())];
    let log = Stored::new(header("imported"), events.clone(), 1);
    assert!(is_refused(rig.sessions.import(vec![log]).await.unwrap_err()));

    let batch = Batch::new(vec![events.into()], ListStatus::default(), Durability::Synced);
    rig.raw().create(header("stored")).await.unwrap().append(batch.into()).await.unwrap();
    assert!(rig.try_open("stored").await.is_err_and(is_refused));
}

#[tokio::test]
async fn a_plugin_can_have_its_own_records_checked() {
    let rig = Disk::memory().boot().await;
    rig.kernel.root().register(RecordType::strict::<Vital>()).unwrap();
    let open = rig.create("s").await;
    open.commit(vec![Vital {}.into()]).await;
    assert!(matches!(open.session.append(Draft::raw(Vital::TYPE, &7)).await, Err(SessionError::Invalid(_))));
}
