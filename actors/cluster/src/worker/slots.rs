//! An agent's claim on one of the worker's slots. It holds one only while it works, so agents that
//! wait can never fill the slots that those they wait for need.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use troupe_kernel::Entry;
use troupe_messages::agent::{Agent, Guard};

/// It lives in the agent's scope, so an agent that unloads gives its slot back.
pub(super) struct Seat {
    slots: Arc<Semaphore>,
    /// The tenancy's count of the agents at work, as a channel's receivers.
    at_work: watch::Sender<()>,
    claim: watch::Sender<Claim>,
}

#[derive(Default)]
struct Claim {
    slot: Option<(OwnedSemaphorePermit, watch::Receiver<()>)>,
    waits: usize,
}

impl Claim {
    fn is_met(&self) -> bool {
        self.slot.is_some() || self.waits > 0
    }
}

impl Entry for Seat {
    fn name(&self) -> &str {
        "seat"
    }
}

impl Seat {
    pub(super) fn of(agent: &Agent) -> Option<Arc<Self>> {
        agent.ctx().entries::<Self>().first().cloned()
    }

    /// The agent's seat, made if need be. That of an agent which is unloading is its caller's alone.
    pub(super) fn get_or_make(agent: &Agent, slots: &Arc<Semaphore>, at_work: &watch::Sender<()>) -> Arc<Self> {
        let make = || Self { slots: slots.clone(), at_work: at_work.clone(), claim: watch::Sender::default() };
        let register = || {
            let _ = agent.ctx().register(make());
            Self::of(agent)
        };
        Self::of(agent).or_else(register).unwrap_or_else(|| Arc::new(make()))
    }

    /// Queues for a slot, unless the agent has one or needs none.
    pub(super) async fn take(&self) {
        let mut claim = self.claim.subscribe();
        let met = async { drop(claim.wait_for(Claim::is_met).await) };
        tokio::select! {
            biased;
            () = met => {}
            Ok(slot) = self.slots.clone().acquire_owned() => self.offer(slot, || true),
        }
    }

    /// `needed` is asked under the lock, so that an agent which goes idle just then keeps no slot.
    pub(super) fn offer(&self, slot: OwnedSemaphorePermit, needed: impl FnOnce() -> bool) {
        self.claim.send_modify(|claim| {
            if !claim.is_met() && needed() {
                claim.slot = Some((slot, self.at_work.subscribe()));
            }
        });
    }

    pub(super) fn leave(&self) {
        self.claim.send_modify(|claim| claim.slot = None);
    }

    /// While the guard lives, the agent holds no slot and needs none.
    pub(super) fn step_aside(self: Arc<Self>) -> Guard {
        struct Aside(Arc<Seat>);

        impl Drop for Aside {
            fn drop(&mut self) {
                self.0.claim.send_modify(|claim| claim.waits -= 1);
            }
        }

        self.claim.send_modify(|claim| *claim = Claim { slot: None, waits: claim.waits + 1 });
        Guard::new(Box::new(Aside(self)))
    }
}
