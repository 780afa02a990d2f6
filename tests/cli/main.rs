//! Tests through the real binary. Only the model is scripted.

mod compaction;
mod exec;
mod files;
mod headless;
mod profiles;
mod providers;
mod replay;
mod resume;
mod sdk;
mod sessions;
mod steering;
mod subagents;
mod workflow;

use troupe_lab::{Provider, World};

/// A scripted model, and a scratch world whose commands use it.
fn world() -> (Provider, World) {
    let provider = Provider::start();
    let world = World::new(env!("CARGO_BIN_EXE_troupe"), &provider);
    (provider, world)
}
