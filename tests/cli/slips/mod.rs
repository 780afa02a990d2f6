//! The slips that real models make, and how the harness meets them.

mod arguments;
mod files;
mod replies;

use serde_json::Value;
use troupe_lab::{Provider, Reply, World, script};

/// Makes the calls, one a step, and gives what the model was told.
fn told<const N: usize>(provider: &Provider, world: &World, calls: [(&str, Value); N]) -> [String; N] {
    let replies = calls.map(|(tool, arguments)| Reply::call(tool, arguments));
    world.headless([script("slips", replies)]).success();
    let request = provider.last_request();
    std::array::from_fn(|index| request.results()[index].to_owned())
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
