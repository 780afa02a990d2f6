//! Mounting rows, and the audit that each one started.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;

use crate::effects::Effect;
use crate::outage::Absence;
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
    pub(crate) position: String,
}

#[derive(Clone, Copy, Default)]
pub(crate) enum Rank {
    First,
    #[default]
    InOrder,
    Last,
}

/// A row with the policy slots of its whole subtree, which are made before any of it starts.
pub(crate) struct Plan {
    pub(crate) row: Row,
    slot: Arc<Slot>,
    inner: Vec<Arc<Plan>>,
}

impl Plan {
    /// `earlier` is the row that this one replaces.
    pub(crate) fn reserve(row: Row, ctx: &Ctx, earlier: Option<&Self>) -> Arc<Self> {
        let member = |row: &Row| {
            let earlier = earlier.and_then(|group| group.inner.iter().find(|plan| plan.row.id() == row.id()));
            Self::reserve(row.clone(), ctx, earlier.map(|plan| &**plan))
        };
        let inner: Vec<_> = match &row.body {
            Body::Group(rows) => rows.iter().map(member).collect(),
            Body::Plugin(_) => Vec::new(),
        };
        let slot = Slot::new(row.id(), ctx.scope(), inner.iter().map(|plan| plan.slot.clone()).collect());
        if row.policy {
            slot.reserve();
        }
        if let Some(earlier) = earlier {
            slot.succeed(&earlier.slot);
        }
        Arc::new(Self { row, slot, inner })
    }

    pub(crate) fn release(&self) {
        self.slot.release();
        self.inner.iter().for_each(|plan| plan.release());
    }

    fn start(self: &Arc<Self>, owner: &Ctx) -> Mounted {
        self.launch(&self.prepare(owner, owner.next_position()))
    }

    /// The context of the row's cell, which does not run yet.
    pub(crate) fn prepare(&self, owner: &Ctx, position: String) -> Ctx {
        let realm = owner.place.realm.isolating(&self.row.isolate);
        let mut ctx = owner.child(self.row.spec.clone());
        let _ = ctx.cell().0.needs.set(Box::new(Needs { realm: realm.clone(), keys: self.row.inject.clone() }));
        ctx.place = Arc::new(Place { realm, slot: Some(self.slot.clone()), rank: Rank::InOrder, position });
        if self.slot.fill(ctx.cell().clone()) {
            ctx.begin_outage(Absence::Unloaded); // Its group has restarted, or it replaces a row.
        }
        ctx
    }

    pub(crate) fn launch(self: &Arc<Self>, ctx: &Ctx) -> Mounted {
        let plan = self.clone();
        ctx.adopt::<()>(Box::new(move |ctx| plan.clone().load(ctx).map(|loaded| loaded.map(Some)).boxed_local()));
        Mounted { cell: ctx.cell().clone(), plan: self.clone(), position: ctx.place.position.clone(), release: None }
    }

    async fn load(self: Arc<Self>, ctx: Ctx) -> Result<(), crate::Fault> {
        if let Some(needs) = ctx.cell().0.needs.get() {
            needs.satisfy(ctx.cell()).await;
        }
        match &self.row.body {
            Body::Plugin(start) => {
                start(ctx.clone()).await?;
                ctx.drop_lasting(Some(ctx.cell().status().epoch));
            }
            Body::Group(_) => self.inner.iter().for_each(|plan| drop(plan.start(&ctx))),
        }
        Ok(())
    }
}

/// A mounted row.
#[derive(Clone)]
pub struct Mounted {
    cell: Cell,
    pub(crate) plan: Arc<Plan>,
    pub(crate) position: String,
    /// The owner's effect that releases this row's slots, unless it also serves other rows.
    release: Option<u64>,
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
        if let Some((owner, key)) = self.cell.parent().zip(self.release) {
            owner.disown(key);
        }
    }
}

impl Ctx {
    /// Mounts rows as children of this cell, without waiting for them to start.
    pub fn mount(&self, rows: impl IntoIterator<Item = Row>) -> Vec<Mounted> {
        let plans: Vec<_> = rows.into_iter().map(|row| Plan::reserve(row, self, None)).collect();
        let reserved = plans.clone();
        let key = self.cell().own(Effect::Undo(async move { reserved.iter().for_each(|plan| plan.release()) }.boxed()));
        let release = (plans.len() == 1).then_some(key);
        plans.iter().map(|plan| Mounted { release, ..plan.start(self) }).collect()
    }

    /// Mounts rows and waits until all are active. If one fails or can never start, all are unloaded.
    pub async fn mount_all(&self, rows: impl IntoIterator<Item = Row>) -> Result<Vec<Mounted>, Error> {
        let mounted = self.mount(rows);
        let (reply, audited) = tokio::sync::oneshot::channel();
        let rows: Vec<_> = mounted.iter().map(|row| row.cell.clone()).collect();
        // On our own arbiter, as the caller's runtime may have no timers.
        self.reply_with(reply, async move { audit(&rows, &[]).await });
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

    /// A position after `previous` and its listeners, and before every other that follows it.
    pub(crate) fn position_after(&self, previous: &str) -> String {
        let mut effects = self.cell().0.effects.lock();
        effects.positions += 1;
        format!("{previous}~{:08x}", u32::MAX - effects.positions)
    }
}

fn members(group: &Cell) -> impl Iterator<Item = Cell> + use<> {
    group.children().into_iter().filter(|child| child.0.needs.get().is_some())
}

/// These rows, and the members of the groups among them.
pub(crate) fn rows_below(rows: impl Iterator<Item = Cell>) -> Vec<Cell> {
    let (mut all, mut pending) = (Vec::new(), Vec::from_iter(rows));
    while let Some(row) = pending.pop() {
        pending.extend(members(&row));
        all.push(row);
    }
    all
}

/// Waits until all of `cells` are active. They had the `old_faults` before, so those do not count.
pub(crate) async fn audit(cells: &[Cell], old_faults: &[Arc<str>]) -> Result<(), Error> {
    let too_slow = |_| Err(Error::TimedOut { what: "starting the plugins".into(), limit: BOOT_DEADLINE });
    tokio::time::timeout(BOOT_DEADLINE, settle(cells, old_faults)).await.unwrap_or_else(too_slow)
}

async fn settle(cells: &[Cell], old_faults: &[Arc<str>]) -> Result<(), Error> {
    let is_new = |fault: &&Arc<str>| !old_faults.iter().any(|old| Arc::ptr_eq(old, fault));
    let missing = |cell: &Cell| cell.0.needs.get().map(|needs| needs.missing()).unwrap_or_default();
    loop {
        let mut rows: VecDeque<_> = cells.iter().cloned().collect();
        let mut waiting = Vec::new();
        while let Some(cell) = rows.pop_front() {
            let status = cell.status();
            match (status.state, status.fault.as_ref().filter(is_new)) {
                (_, Some(cause)) => return Err(Error::Crashed { actor: cell.name().into(), cause: cause.to_string() }),
                (State::Pending, _) if !missing(&cell).is_empty() => waiting.push(cell),
                (State::Running | State::Stopped | State::Failed, _) => rows.extend(members(&cell)),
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
