//! Changing a list of rows while it runs: all of a change or none, and never without a policy.

use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;

use crate::cell::{Cell, Vacancy};
use crate::ctx::Ctx;
use crate::error::Error;
use crate::mount::{BOOT_DEADLINE, Mounted, Plan, audit, rows_below};
use crate::plugin::{Body, Row};
use crate::spec::Restart;

/// Mounted rows that a new list can take the place of.
pub struct Roster {
    owner: Ctx,
    rows: Arc<Mutex<Vec<Mounted>>>,
    /// Held for the length of a change.
    turn: tokio::sync::Mutex<()>,
}

/// A row to start, and where its listeners stand.
type Successor = (Row, String);

/// What separates the running rows from the wanted ones.
#[derive(Default)]
struct Difference {
    kept: Vec<Mounted>,
    outgoing: Vec<Mounted>,
    incoming: Vec<Successor>,
}

impl Roster {
    /// Mounts the first list, as [`Ctx::mount_all`] does.
    pub async fn mount(owner: &Ctx, rows: Vec<Row>) -> Result<Self, Error> {
        let current = Arc::<Mutex<Vec<Mounted>>>::default();
        let (last, cell) = (current.clone(), owner.cell().clone());
        owner.defer(async move {
            let rows = std::mem::take(&mut *last.lock());
            rows.iter().for_each(|row| row.plan.release(&cell));
        });
        *current.lock() = owner.mount_all(rows).await?;
        Ok(Self { owner: owner.clone(), rows: current, turn: tokio::sync::Mutex::default() })
    }

    /// The rows now, in order.
    pub fn rows(&self) -> Vec<Mounted> {
        self.rows.lock().clone()
    }

    /// Makes `rows` the list, and gives the ids of those that were added, replaced or removed.
    ///
    /// A row with the id and [version](Row::with_version) of a running one is left alone. Events
    /// wait for the length of the change. If a row or a dependant then fails to start, the earlier list is
    /// put back. A change that would restart the provider of a `pinned` service is refused.
    pub async fn replace(self: &Arc<Self>, rows: Vec<Row>, pinned: &'static [&str]) -> Result<Vec<String>, Error> {
        let (roster, (reply, answer)) = (self.clone(), tokio::sync::oneshot::channel());
        // A change that has begun must end, even if it unloads the caller.
        self.owner.detach(async move { drop(reply.send(roster.change(rows, pinned).await)) });
        answer.await.unwrap_or_else(|_| Err(Error::Gone { actor: self.owner.cell().path() }))
    }

    async fn change(&self, rows: Vec<Row>, pinned: &[&str]) -> Result<Vec<String>, Error> {
        let _turn = self.turn.lock().await;
        let Difference { mut kept, outgoing, incoming } = self.compare(rows);
        let changed = incoming.iter().map(|(row, ..)| row).chain(outgoing.iter().map(|old| &old.plan.row));
        let mut changed: Vec<_> = changed.map(|row| row.id().to_owned()).collect();
        changed.sort();
        changed.dedup();
        if changed.is_empty() {
            return Ok(changed);
        }
        for key in pinned {
            let needed = self.owner.place.realm.foundation_of(key);
            if let Some(old) = outgoing.iter().find(|old| needed.contains(old.cell())) {
                return Err(Error::Pinned { row: old.cell().name().to_owned(), key: (*key).to_owned() });
            }
        }
        join_all(incoming.iter().map(|(row, ..)| self.rehearse(row))).await.into_iter().collect::<Result<(), _>>()?;

        // The change and its undoing may each take as long as a boot.
        let gate = Vacancy::for_all_events("reload", 2 * BOOT_DEADLINE, self.owner.scope());
        let bystanders = rows_below(kept.iter().map(|row| row.cell().clone()));
        let earlier: Vec<_> = outgoing.iter().map(|old| (old.plan.row.clone(), old.position.clone())).collect();
        let mut ended = outgoing;
        let (mut started, outcome) = self.swap(&ended, incoming, &bystanders).await;
        if outcome.is_err() {
            ended.append(&mut started);
            let (restored, outcome) = self.swap(&ended, earlier, &bystanders).await;
            if let Err(error) = outcome {
                tracing::error!("an earlier row did not start again: {error}");
            }
            started = restored;
        }
        kept.append(&mut started);
        kept.sort_by(|a, b| a.position.cmp(&b.position));
        *self.rows.lock() = kept;
        ended.iter().for_each(|old| old.plan.release(self.owner.cell()));
        drop(gate);
        outcome.map(|()| changed)
    }

    fn compare(&self, rows: Vec<Row>) -> Difference {
        let (mut difference, mut unmatched) = (Difference::default(), self.rows());
        let mut previous = format!("{}.00000000", self.owner.place.position);
        for row in rows {
            let old = unmatched.iter().position(|old| old.plan.row.id() == row.id());
            let old = old.map(|index| unmatched.remove(index));
            let in_order = old.as_ref().filter(|old| old.position > previous);
            previous = in_order.map_or_else(|| self.owner.position_after(&previous), |old| old.position.clone());
            match in_order.filter(|old| old.plan.row.version() == row.version()) {
                Some(same) => difference.kept.push(same.clone()),
                None => {
                    difference.outgoing.extend(old);
                    difference.incoming.push((row, previous.clone()));
                }
            }
        }
        difference.outgoing.append(&mut unmatched);
        difference
    }

    /// Starts and stops foreign code where nobody sees it. Its old files are gone, so once the old row
    /// has stopped there is nothing to go back to.
    async fn rehearse(&self, row: &Row) -> Result<(), Error> {
        let mut rows = vec![row];
        while let Some(row) = rows.pop() {
            match &row.body {
                Body::Group(members) => rows.extend(members),
                Body::Plugin(_) if !row.foreign => {}
                Body::Plugin(_) => {
                    let once = row.clone().supervise(|spec| spec.restart(Restart::Temporary));
                    match self.owner.in_scope(&self.owner.scope().child()).mount_all([once]).await {
                        Ok(trial) => drop(join_all(trial.iter().map(Mounted::unload)).await),
                        Err(Error::NeverActivated { .. }) => {} // What it lacks may come with the change.
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        Ok(())
    }

    /// Stops `from`, starts `to`, and audits those and the `bystanders` that had to restart for them.
    async fn swap(
        &self,
        from: &[Mounted],
        to: Vec<Successor>,
        bystanders: &[Cell],
    ) -> (Vec<Mounted>, Result<(), Error>) {
        let before: Vec<_> = bystanders.iter().map(Cell::status).collect();
        for old in from.iter().rev() {
            old.cell().stop().await;
        }
        let earlier: Vec<_> = from.iter().map(|old| old.plan.clone()).collect();
        let succeed = |(row, position)| (Plan::reserve(row, &self.owner, &earlier), position);
        let plans: Vec<_> = to.into_iter().map(succeed).collect();
        // What is left has no successor to wait for.
        earlier.iter().for_each(|plan| plan.give_up());
        let started: Vec<_> = plans.into_iter().map(|(plan, position)| plan.start(&self.owner, position)).collect();
        let disturbed = bystanders.iter().zip(&before).filter(|(cell, before)| {
            let now = cell.status();
            now.epoch != before.epoch || now.state != before.state
        });
        let cells: Vec<_> = started.iter().map(Mounted::cell).chain(disturbed.map(|(cell, _)| cell)).cloned().collect();
        let old_faults: Vec<_> = before.iter().filter_map(|status| status.fault.clone()).collect();
        let outcome = audit(&cells, &old_faults).await;
        (started, outcome)
    }
}
