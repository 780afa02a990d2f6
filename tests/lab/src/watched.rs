//! State that one thread changes and another waits on.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// How long any wait lasts before it fails the test. Generous, for heavily loaded machines.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Watched<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> Watched<T> {
    pub(crate) fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.value.lock())
    }

    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.value.lock());
        self.changed.notify_all();
        result
    }

    /// Sleeps until `find` gives something, or returns `None` after [`PATIENCE`].
    pub(crate) fn wait<R>(&self, mut find: impl FnMut(&mut T) -> Option<R>) -> Option<R> {
        let deadline = Instant::now() + PATIENCE;
        let mut value = self.value.lock();
        loop {
            if let Some(found) = find(&mut value) {
                return Some(found);
            }
            if self.changed.wait_until(&mut value, deadline).timed_out() {
                return find(&mut value);
            }
        }
    }
}

/// Polls for something that announces itself with no event, such as a file or a process's end.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
