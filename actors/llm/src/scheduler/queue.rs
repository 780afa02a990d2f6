//! A queue that serves trees of agents in turn, so that none waits behind another's fan-out.

use std::collections::{HashMap, VecDeque};

use troupe_messages::ids::SessionId;

/// The root of the asking agent's tree. Requests of no agent share one place.
pub(super) type Tree = Option<SessionId>;

pub(super) struct FairQueue<T> {
    /// The trees that have waiters, the next to be served first.
    order: VecDeque<Tree>,
    waiters: HashMap<Tree, VecDeque<T>>,
}

impl<T> FairQueue<T> {
    pub(super) fn new() -> Self {
        Self { order: VecDeque::new(), waiters: HashMap::new() }
    }

    pub(super) fn push(&mut self, tree: Tree, waiter: T) {
        let waiters = self.waiters.entry(tree.clone()).or_default();
        if waiters.is_empty() {
            self.order.push_back(tree);
        }
        waiters.push_back(waiter);
    }

    pub(super) fn front(&self) -> Option<&T> {
        self.waiters.get(self.order.front()?)?.front()
    }

    /// Takes the next waiter, and sends its tree to the back.
    pub(super) fn pop(&mut self) -> Option<T> {
        let tree = self.order.pop_front()?;
        let waiters = self.waiters.get_mut(&tree)?;
        let waiter = waiters.pop_front();
        if waiters.is_empty() {
            self.waiters.remove(&tree);
        } else {
            self.order.push_back(tree);
        }
        waiter
    }
}
