//! Layers of registrations. A scope sees its own and its ancestors'; the nearest name wins.
//!
//! Every step of every agent reads these tables, so they are not behind a mailbox. As with an OTP process and
//! its ETS table, each entry belongs to one cell, and readers get an immutable snapshot.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;

use crate::error::Error;
use crate::outage::Outage;

/// Something that plugins register by name, such as a tool. Each type is a registry of its own.
pub trait Entry: Send + Sync + 'static {
    /// Unique within one scope; it shadows the same name further up.
    fn name(&self) -> &str;
}

/// What a scope sees of one registry: an immutable snapshot, sorted by name.
pub struct Entries<T>(Option<Arc<Snapshot<T>>>);

struct Snapshot<T> {
    entries: Vec<Arc<T>>,
    outages: Vec<Arc<Outage>>,
}

impl<T: Entry> Entries<T> {
    /// The entry with this name.
    pub fn named(&self, name: &str) -> Option<&Arc<T>> {
        self.binary_search_by(|entry| entry.name().cmp(name)).ok().map(|index| &self[index])
    }
}

impl<T> Entries<T> {
    pub(crate) fn new(entries: Vec<Arc<T>>, outages: Vec<Arc<Outage>>) -> Self {
        Self(Some(Arc::new(Snapshot { entries, outages })))
    }

    /// Whether both are the very same snapshot, so that what was derived from one holds for the other.
    pub fn same_as(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    /// The actors whose entries are missing from this snapshot because they are down.
    pub(crate) fn outages(&self) -> &[Arc<Outage>] {
        self.0.as_ref().map_or(&[], |snapshot| &snapshot.outages)
    }
}

impl<T> Deref for Entries<T> {
    type Target = [Arc<T>];

    fn deref(&self) -> &[Arc<T>] {
        self.0.as_ref().map_or(&[], |snapshot| &snapshot.entries)
    }
}

impl<T> Clone for Entries<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// One layer of visibility. Registrations are seen downward, so events are heard upward.
#[derive(Clone)]
pub struct Scope(Arc<Layer>);

struct Layer {
    parent: RwLock<Option<Scope>>,
    tables: RwLock<Tables>,
}

type Tables = BTreeMap<TypeId, Box<dyn AnyTable>>;
pub(crate) type Filter<T> = Arc<dyn Fn(&T) -> bool + Send + Sync>;

/// One registry's part of a layer. Most layers have none, and share their parent's snapshot.
struct Table<T> {
    own: BTreeMap<String, Owned<T>>,
    filters: Vec<Filter<T>>,
    outages: Vec<Arc<Outage>>,
    /// The parent's snapshot, and ours as derived from it.
    merged: Option<(Entries<T>, Entries<T>)>,
}

struct Owned<T> {
    entry: Arc<T>,
    /// For an entry that outlasts the life that gave it: once that has ended, another may take the name.
    life: Option<CancellationToken>,
}

impl<T: Entry> Table<T> {
    fn find(tables: &Tables) -> Option<&Self> {
        let table: &dyn Any = &**tables.get(&TypeId::of::<T>())?;
        table.downcast_ref()
    }

    fn is_taken(&self, name: &str) -> bool {
        self.own.get(name).is_some_and(|owned| !owned.life.as_ref().is_some_and(CancellationToken::is_cancelled))
    }

    fn admits(&self, entry: &T) -> bool {
        self.filters.iter().all(|keep| keep(entry))
    }

    fn merge(&mut self, inherited: &Entries<T>) -> Entries<T> {
        let admitted = inherited.iter().filter(|entry| self.admits(entry));
        let own = self.own.values().map(|owned| &owned.entry);
        let by_name: BTreeMap<_, _> = admitted.chain(own).map(|entry| (entry.name(), entry)).collect();
        let outages = [inherited.outages(), &self.outages].concat();
        let merged = Entries::new(by_name.into_values().cloned().collect(), outages);
        self.merged = Some((inherited.clone(), merged.clone()));
        merged
    }
}

trait AnyTable: Any + Send + Sync {
    fn registrations(&self) -> usize;
}

impl<T: Entry> AnyTable for Table<T> {
    fn registrations(&self) -> usize {
        self.own.len() + self.filters.len()
    }
}

/// Takes a registration back when dropped.
pub(crate) struct Registration(Option<Box<dyn FnOnce() + Send>>);

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(remove) = self.0.take() {
            remove();
        }
    }
}

impl Scope {
    pub(crate) fn global() -> Self {
        Self(Arc::new(Layer { parent: RwLock::default(), tables: RwLock::default() }))
    }

    /// A new, empty layer below this one. Use it through [`Ctx::in_scope`](crate::Ctx::in_scope).
    pub fn child(&self) -> Self {
        Self(Arc::new(Layer { parent: RwLock::new(Some(self.clone())), tables: RwLock::default() }))
    }

    /// Moves this layer below `parent`, which must not itself be below this one.
    pub fn join(&self, parent: &Scope) {
        *self.0.parent.write() = Some(parent.clone());
    }

    /// How many entries, listeners and restrictions this layer itself holds.
    pub fn registrations(&self) -> usize {
        self.0.tables.read().values().map(|table| table.registrations()).sum()
    }

    /// The entries of one type that are visible here. The cost does not depend on other scopes.
    pub fn entries<T: Entry>(&self) -> Entries<T> {
        let inherited = self.0.parent.read_recursive().as_ref().map_or(Entries(None), Scope::entries);
        match Table::<T>::find(&self.0.tables.read()).map(|table| &table.merged) {
            None => return inherited,
            Some(Some((from, merged))) if from.same_as(&inherited) => return merged.clone(),
            Some(_) => {}
        }
        self.edit(|table| table.merge(&inherited)).unwrap_or(inherited)
    }

    /// Whether no restriction here or above would hide `entry`, were it inherited from the top.
    /// For what is registered further down on the profile's behalf.
    pub fn admits<T: Entry>(&self, entry: &T) -> bool {
        let above = self.0.parent.read_recursive().as_ref().is_none_or(|parent| parent.admits(entry));
        above && Table::find(&self.0.tables.read()).is_none_or(|table| table.admits(entry))
    }

    pub(crate) fn insert<T: Entry>(&self, entry: T, life: Option<CancellationToken>) -> Result<Registration, Error> {
        let entry = Arc::new(entry);
        let name = entry.name().to_owned();
        let owned = Owned { entry: entry.clone(), life };
        let added = self.edit(|table| (!table.is_taken(&name)).then(|| table.own.insert(name, owned)));
        if added.flatten().is_none() {
            return Err(Error::Duplicate { name: entry.name().to_owned() });
        }
        Ok(self.undo_with(move |table: &mut Table<T>| {
            if table.own.get(entry.name()).is_some_and(|owned| Arc::ptr_eq(&owned.entry, &entry)) {
                table.own.remove(entry.name());
            }
            entry
        }))
    }

    pub(crate) fn add_filter<T: Entry>(&self, filter: Filter<T>) -> Registration {
        self.edit(|table| table.filters.push(filter.clone()));
        self.undo_with(move |table: &mut Table<T>| {
            table.filters.retain(|other| !Arc::ptr_eq(other, &filter));
            filter
        })
    }

    /// Tells the readers of this registry that some of it is missing.
    pub(crate) fn add_outage<T: Entry>(&self, outage: &Arc<Outage>) -> Registration {
        let outage = outage.clone();
        self.edit(|table: &mut Table<T>| table.outages.push(outage.clone()));
        self.undo_with(move |table: &mut Table<T>| table.outages.retain(|other| !Arc::ptr_eq(other, &outage)))
    }

    /// What `remove` gives back is dropped outside the lock, since a plugin's `Drop` may read the scope.
    fn undo_with<T: Entry, R>(&self, remove: impl FnOnce(&mut Table<T>) -> R + Send + 'static) -> Registration {
        let scope = self.clone();
        Registration(Some(Box::new(move || drop(scope.edit(remove)))))
    }

    /// Changes a table, making or removing it as needed. Stale values are dropped outside the lock.
    fn edit<T: Entry, R>(&self, change: impl FnOnce(&mut Table<T>) -> R) -> Option<R> {
        let empty = || Table::<T> { own: BTreeMap::new(), filters: Vec::new(), outages: Vec::new(), merged: None };
        let mut tables = self.0.tables.write();
        let table: &mut dyn Any = &mut **tables.entry(TypeId::of::<T>()).or_insert_with(|| Box::new(empty()));
        let table = table.downcast_mut::<Table<T>>()?;
        let _stale = table.merged.take();
        let result = change(table);
        let is_empty = table.registrations() == 0 && table.outages.is_empty();
        let _emptied = is_empty.then(|| tables.remove(&TypeId::of::<T>()));
        drop(tables);
        Some(result)
    }
}
