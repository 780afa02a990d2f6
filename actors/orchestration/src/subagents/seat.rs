//! A child's claim on one of its tree's slots. It holds one only while it works, so that agents that
//! wait for their children can never fill the slots that those children need.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) struct Seat {
    slots: Arc<Semaphore>,
    held: Mutex<Held>,
    /// The child and its runner may both ask, and must not queue twice.
    asking: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Held {
    slot: Option<OwnedSemaphorePermit>,
    waits: usize,
}

/// While one exists, the seat's owner waits for children and holds no slot.
pub(super) struct Waiting(Arc<Seat>);

impl Seat {
    pub(super) fn new(slots: Arc<Semaphore>) -> Arc<Self> {
        Arc::new(Self { slots, held: Mutex::default(), asking: tokio::sync::Mutex::default() })
    }

    /// Queues for a slot, first come first served.
    pub(super) async fn take(&self) {
        let _one_at_a_time = self.asking.lock().await;
        if self.held.lock().lacks_slot() {
            let slot = self.slots.clone().acquire_owned().await.ok();
            let mut held = self.held.lock();
            held.slot = slot.filter(|_| held.lacks_slot());
        }
    }

    pub(super) fn leave(&self) {
        self.leave_if(|| true);
    }

    /// `idle` is asked under the lock, so that a turn which starts just then takes a slot anew.
    pub(super) fn leave_if(&self, idle: impl FnOnce() -> bool) {
        self.held.lock().slot.take_if(|_| idle());
    }

    pub(super) fn wait(self: &Arc<Self>) -> Waiting {
        let mut held = self.held.lock();
        held.waits += 1;
        held.slot = None;
        Waiting(self.clone())
    }
}

impl Held {
    fn lacks_slot(&self) -> bool {
        self.slot.is_none() && self.waits == 0
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.held.lock().waits -= 1;
    }
}
