//! Fault injection. One [`play`] is run again and again, with an actor crashed or the process lost at
//! some point, and each time the [`promise`] is checked against what the model and the tools saw.
//!
//! `TROUPE_FAULTS=all` tries every point, and a number that many for each kind of fault.
//! `TROUPE_FAULT_SEED` picks other points, and `TROUPE_FAULT_ACTOR` one kind of actor.

mod crashes;
mod cuts;
mod play;
mod poison;
mod promise;

use std::env;

/// Which of `points` to try: a seeded sample of `usual`, unless the environment asks for more.
fn sample(points: usize, usual: usize, random: &mut fastrand::Rng) -> Vec<usize> {
    let wanted = match env::var("TROUPE_FAULTS").as_deref() {
        Ok("all") => points,
        Ok(count) => count.parse().expect("TROUPE_FAULTS is `all` or a number"),
        Err(_) => usual,
    };
    random.choose_multiple(0..points, wanted)
}

fn seeded() -> fastrand::Rng {
    let seed = env::var("TROUPE_FAULT_SEED").map_or(1, |seed| seed.parse().expect("TROUPE_FAULT_SEED is a number"));
    fastrand::Rng::with_seed(seed)
}
