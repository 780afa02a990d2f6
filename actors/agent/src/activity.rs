//! Who keeps an agent busy or loaded. Each hold counts on the agent and on all above it.

use std::sync::Arc;

use tokio::sync::watch;

pub(crate) struct Activity {
    counts: watch::Sender<Counts>,
    parent: Option<Arc<Activity>>,
}

#[derive(Default)]
struct Counts {
    busy: usize,
    held: usize,
    closed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Busy,
    Pin,
}

pub(crate) struct Hold {
    activity: Arc<Activity>,
    kind: Kind,
    /// False if the agent, or one above it, was already closing.
    pub(crate) in_time: bool,
}

impl Activity {
    pub(crate) fn new(parent: Option<Arc<Activity>>) -> Arc<Self> {
        Arc::new(Self { counts: watch::Sender::default(), parent })
    }

    pub(crate) fn hold(self: &Arc<Self>, kind: Kind) -> Hold {
        let mut in_time = true;
        for activity in self.and_above() {
            activity.counts.send_if_modified(|counts| {
                counts.held += 1;
                counts.busy += usize::from(kind == Kind::Busy);
                in_time &= !counts.closed;
                counts.held == 1
            });
        }
        Hold { activity: self.clone(), kind, in_time }
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.counts.borrow().busy == 0
    }

    pub(crate) async fn quiet(&self) {
        let _ = self.counts.subscribe().wait_for(|counts| counts.busy == 0 || counts.closed).await;
    }

    /// Waits until nothing has held the agent for `idle`, and marks it closed in the same instant.
    pub(crate) async fn close_when_idle_for(&self, idle: std::time::Duration) {
        let mut counts = self.counts.subscribe();
        loop {
            let _ = counts.wait_for(|counts| counts.held == 0).await;
            let undisturbed = tokio::time::timeout(idle, counts.changed()).await.is_err();
            let close = |counts: &mut Counts| {
                counts.closed |= counts.held == 0;
                counts.closed
            };
            if undisturbed && self.counts.send_if_modified(close) {
                return;
            }
        }
    }

    pub(crate) fn close(&self) {
        self.counts.send_modify(|counts| counts.closed = true);
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.and_above().any(|activity| activity.counts.borrow().closed)
    }

    fn and_above(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |activity| activity.parent.as_deref())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        for activity in self.activity.and_above() {
            activity.counts.send_if_modified(|counts| {
                counts.held -= 1;
                counts.busy -= usize::from(self.kind == Kind::Busy);
                counts.busy == 0
            });
        }
    }
}
