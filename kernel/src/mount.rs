//! Mounting rows, and the audit that each one started.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;

use crate::plugin::Body;
use crate::policy::Slot;
use crate::service::{Needs, Realm};
use crate::{Cell, Ctx, Error, Row, State};

const BOOT_DEADLINE: Duration = Duration::from_secs(60);

/// Where a context stands in the profile.
#[derive(Clone, Default)]
pub(crate) struct Place {
    pub(crate) realm: Arc<Realm>,
    pub(crate) slot: Option<Arc<Slot>>,
    pub(crate) rank: Rank,
    /// Sorts as the rows stand in the profile.
    position: String,
}

#[derive(Clone, Copy, Default)]
pub(crate) enum Rank {
    First,
    #[default]
    InOrder,
    Last,
}

/// A row with the policy slots of its whole subtree, which are made before any of it starts.
struct Plan {
    row: Row,
    slot: Arc<Slot>,
    inner: Vec<Arc<Plan>>,
}

impl Plan {
    fn reserve(row: Row, ctx: &Ctx) -> Arc<Self> {
        let slot = Slot::new(row.id(), ctx.scope());
        if row.policy {
            slot.reserve();
        }
        let inner = match &row.body {
            Body::Group(rows) => rows.iter().map(|row| Self::reserve(row.clone(), ctx)).collect(),
            Body::Plugin(_) => Vec::new(),
        };
        Arc::new(Self { row, slot, inner })
    }

    fn release(&self) {
        self.slot.release();
        self.inner.iter().for_each(|plan| plan.release());
    }

    fn start(self: &Arc<Self>, owner: &Ctx) -> Cell {
        let realm = owner.place.realm.isolating(&self.row.isolate);
        let mut ctx = owner.child(self.row.spec.clone());
        let _ = ctx.cell().0.needs.set(Box::new(Needs { realm: realm.clone(), keys: self.row.inject.clone() }));
        let (slot, position) = (Some(self.slot.clone()), owner.next_position());
        ctx.place = Arc::new(Place { realm, slot, rank: Rank::InOrder, position });
        self.slot.fill(ctx.cell().clone());
        let plan = self.clone();
        ctx.adopt::<()>(Box::new(move |ctx| plan.clone().load(ctx).map(|loaded| loaded.map(Some)).boxed_local()));
        ctx.cell().clone()
    }

    async fn load(self: Arc<Self>, ctx: Ctx) -> Result<(), crate::Fault> {
        if let Some(needs) = ctx.cell().0.needs.get() {
            needs.satisfy(ctx.cell()).await;
        }
        match &self.row.body {
            Body::Plugin(start) => start(ctx).await?,
            Body::Group(_) => self.inner.iter().for_each(|plan| drop(plan.start(&ctx))),
        }
        Ok(())
    }
}

/// A mounted row.
#[derive(Clone)]
pub struct Mounted {
    cell: Cell,
    plan: Arc<Plan>,
}

impl Mounted {
    /// The row's cell. Merely stopping a policy's cell denies everything; [`Mounted::unload`] lifts the policy.
    pub fn cell(&self) -> &Cell {
        &self.cell
    }

    /// Removes the row and all that it registered.
    pub async fn unload(&self) {
        self.cell.stop().await;
        self.plan.release();
    }
}

impl Ctx {
    /// Mounts rows as children of this cell, without waiting for them to start.
    pub fn mount(&self, rows: impl IntoIterator<Item = Row>) -> Vec<Mounted> {
        let plans: Vec<_> = rows.into_iter().map(|row| Plan::reserve(row, self)).collect();
        let reserved = plans.clone();
        self.defer(async move { reserved.iter().for_each(|plan| plan.release()) });
        plans.into_iter().map(|plan| Mounted { cell: plan.start(self), plan }).collect()
    }

    /// Mounts rows and waits until all are active. If one fails or can never start, all are unloaded.
    pub async fn mount_all(&self, rows: impl IntoIterator<Item = Row>) -> Result<Vec<Mounted>, Error> {
        let mounted = self.mount(rows);
        let too_slow = |_| Err(Error::TimedOut { what: "starting the plugins".into(), limit: BOOT_DEADLINE });
        let (reply, audited) = tokio::sync::oneshot::channel();
        let rows = mounted.clone();
        // On our own arbiter, as the caller's runtime may have no timers.
        self.reply_with(reply, async move {
            tokio::time::timeout(BOOT_DEADLINE, audit(&rows)).await.unwrap_or_else(too_slow)
        });
        if let Err(error) = audited.await.unwrap_or_else(|_| Err(Error::Gone { actor: self.cell().path() })) {
            for row in mounted.iter().rev() {
                row.unload().await;
            }
            return Err(error);
        }
        Ok(mounted)
    }

    /// The same context, whose listeners run before (in a waterfall, around) the ordinary ones.
    pub fn first(&self) -> Self {
        self.ranked(Rank::First)
    }

    /// The same context, whose listeners run after (in a waterfall, inside) the ordinary ones.
    pub fn last(&self) -> Self {
        self.ranked(Rank::Last)
    }

    fn ranked(&self, rank: Rank) -> Self {
        let mut ctx = self.clone();
        Arc::make_mut(&mut ctx.place).rank = rank;
        ctx
    }

    pub(crate) fn next_position(&self) -> String {
        let mut effects = self.cell().0.effects.lock();
        effects.positions += 1;
        format!("{}.{:08x}", self.place.position, effects.positions)
    }
}

async fn audit(mounted: &[Mounted]) -> Result<(), Error> {
    let missing = |cell: &Cell| cell.0.needs.get().map(|needs| needs.missing()).unwrap_or_default();
    loop {
        let mut rows: VecDeque<_> = mounted.iter().map(|row| row.cell.clone()).collect();
        let mut waiting = Vec::new();
        while let Some(cell) = rows.pop_front() {
            let status = cell.status();
            match (status.state, &status.fault) {
                (_, Some(cause)) => return Err(Error::Crashed { actor: cell.name().into(), cause: cause.to_string() }),
                (State::Pending, _) if !missing(&cell).is_empty() => waiting.push(cell),
                (State::Running | State::Stopped, _) => {
                    rows.extend(cell.children().into_iter().filter(|child| child.0.needs.get().is_some()));
                }
                _ => {
                    cell.wait_for(|now| *now != status).await;
                    rows.push_front(cell);
                }
            }
        }
        // A row that started during the pass may have unblocked one that was seen before it.
        let rows: Vec<_> = waiting.iter().map(|cell| (cell.name().to_owned(), missing(cell))).collect();
        if rows.iter().all(|(_, missing)| !missing.is_empty()) {
            return if rows.is_empty() { Ok(()) } else { Err(Error::NeverActivated { rows }) };
        }
    }
}
