//! One table of outcomes, through every front end.

mod acp;
mod headless;
mod library;
mod sdk;
mod terminal;
mod web;

use troupe_lab::outcomes::Case;
use troupe_lab::{Provider, World};

/// Runs `test` on each row, in a world of its own, with the id of a session that has answered once before.
fn each_case(test: impl Fn(&Case, &Provider, &World, &str)) {
    for case in Case::all() {
        println!("with {}", case.name);
        let (provider, world) = crate::world();
        let session = case.prepare(&world);
        let _other_process = case.start_elsewhere(&provider, &world, &session);
        test(&case, &provider, &world, &session);
    }
}
