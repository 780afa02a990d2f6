//! The PostgreSQL store against real servers. Every test is ignored but under `tests/postgres/run`.

#![allow(clippy::disallowed_types, reason = "test rigs are not actors")]
#![allow(clippy::unwrap_used, reason = "it is all test code")]

mod binary;
#[expect(dead_code, reason = "the tests of the web app use the rest")]
#[path = "../../cli/web/client.rs"]
mod client;
mod fencing;
mod outages;
mod server;
mod tables;

troupe_conformance::suite!(#[ignore = "needs PostgreSQL"] mod conformance: crate::server::Schema::shared());

#[track_caller]
fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
