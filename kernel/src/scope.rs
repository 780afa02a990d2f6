//! Layers of registrations. A scope sees its own and its ancestors'; the nearest name wins.

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::RwLock;

use crate::{Ctx, Error};

/// Something that plugins register by name, such as a tool. Each type is a registry of its own.
pub trait Entry: Send + Sync + 'static {
    /// Unique within one scope; it shadows the same name further up.
    fn name(&self) -> &str;
}

/// What a scope sees of one registry: an immutable snapshot, sorted by name.
pub struct Entries<T>(Option<Arc<[Arc<T>]>>);

impl<T: Entry> Entries<T> {
    /// The entry with this name.
    pub fn named(&self, name: &str) -> Option<&Arc<T>> {
        self.binary_search_by(|entry| entry.name().cmp(name)).ok().map(|index| &self[index])
    }
}

impl<T> Entries<T> {
    /// Whether both are the very same snapshot, so that what was derived from one holds for the other.
    pub fn same_as(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

impl<T> Deref for Entries<T> {
    type Target = [Arc<T>];

    fn deref(&self) -> &[Arc<T>] {
        self.0.as_deref().unwrap_or_default()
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
    shelves: RwLock<BTreeMap<TypeId, Box<dyn AnyShelf>>>,
}

type Filter<T> = Arc<dyn Fn(&T) -> bool + Send + Sync>;

/// One registry's part of a layer. Most layers have none, and share their parent's snapshot.
struct Shelf<T> {
    own: BTreeMap<String, Arc<T>>,
    filters: Vec<Filter<T>>,
    /// The parent's snapshot, and ours as derived from it.
    merged: Option<(Entries<T>, Entries<T>)>,
}

trait AnyShelf: Any + Send + Sync {
    fn size(&self) -> usize;
}

impl<T: Entry> AnyShelf for Shelf<T> {
    fn size(&self) -> usize {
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
        Self(Arc::new(Layer { parent: RwLock::default(), shelves: RwLock::default() }))
    }

    /// A new, empty layer below this one. Use it through [`Ctx::in_scope`].
    pub fn child(&self) -> Self {
        Self(Arc::new(Layer { parent: RwLock::new(Some(self.clone())), shelves: RwLock::default() }))
    }

    /// Moves this layer below `parent`, which must not itself be below this one.
    pub fn join(&self, parent: &Scope) {
        *self.0.parent.write() = Some(parent.clone());
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// How many entries, listeners and restrictions this layer itself holds.
    pub fn registrations(&self) -> usize {
        self.0.shelves.read().values().map(|shelf| shelf.size()).sum()
    }

    /// The entries of one type that are visible here. The cost does not depend on other scopes.
    pub fn entries<T: Entry>(&self) -> Entries<T> {
        let inherited = self.0.parent.read_recursive().as_ref().map_or(Entries(None), Scope::entries);
        let shelves = self.0.shelves.read();
        let shelf = shelves.get(&TypeId::of::<T>()).and_then(|shelf| (&**shelf as &dyn Any).downcast_ref::<Shelf<T>>());
        match shelf.map(|shelf| &shelf.merged) {
            None => return inherited,
            Some(Some((from, merged))) if from.same_as(&inherited) => return merged.clone(),
            Some(_) => drop(shelves),
        }
        self.edit(|shelf: &mut Shelf<T>| {
            let allowed = inherited.iter().filter(|entry| shelf.filters.iter().all(|keep| keep(entry)));
            let by_name: BTreeMap<_, _> =
                allowed.chain(shelf.own.values()).map(|entry| (entry.name(), entry)).collect();
            let merged = Entries(Some(by_name.into_values().cloned().collect()));
            shelf.merged = Some((inherited.clone(), merged.clone()));
            merged
        })
        .unwrap_or(inherited)
    }

    /// Whether no restriction here or above would hide `entry`, were it inherited from the top.
    /// For what is registered further down on the profile's behalf.
    pub fn admits<T: Entry>(&self, entry: &T) -> bool {
        let above = self.0.parent.read_recursive().as_ref().is_none_or(|parent| parent.admits(entry));
        let shelves = self.0.shelves.read();
        let shelf = shelves.get(&TypeId::of::<T>()).and_then(|shelf| (&**shelf as &dyn Any).downcast_ref::<Shelf<T>>());
        above && shelf.is_none_or(|shelf| shelf.filters.iter().all(|keep| keep(entry)))
    }

    pub(crate) fn insert<T: Entry>(&self, entry: Arc<T>) -> Result<Registration, Error> {
        let name = entry.name().to_owned();
        let added = self.edit(|shelf| {
            let free = !shelf.own.contains_key(&name);
            free.then(|| shelf.own.insert(name.clone(), entry)).is_some()
        });
        if added != Some(true) {
            return Err(Error::Duplicate { name });
        }
        Ok(self.undo_with(move |shelf: &mut Shelf<T>| shelf.own.remove(&name)))
    }

    /// Puts `entry` in the place of the one with its name, whose registration then stands for it.
    pub(crate) fn replace<T: Entry>(&self, entry: Arc<T>) {
        self.edit(|shelf| shelf.own.insert(entry.name().to_owned(), entry));
    }

    fn undo_with<T: Entry, R>(&self, remove: impl FnOnce(&mut Shelf<T>) -> R + Send + 'static) -> Registration {
        let scope = self.clone();
        Registration(Some(Box::new(move || drop(scope.edit(remove)))))
    }

    /// Changes a shelf, making or removing it as needed. Stale values are dropped outside the lock.
    fn edit<T: Entry, R>(&self, change: impl FnOnce(&mut Shelf<T>) -> R) -> Option<R> {
        let mut shelves = self.0.shelves.write();
        let empty = || Box::new(Shelf::<T> { own: BTreeMap::new(), filters: Vec::new(), merged: None }) as _;
        let shelf = shelves.entry(TypeId::of::<T>()).or_insert_with(empty);
        let shelf = (&mut **shelf as &mut dyn Any).downcast_mut::<Shelf<T>>()?;
        let _stale = shelf.merged.take();
        let result = change(shelf);
        let _emptied = (shelf.size() == 0).then(|| shelves.remove(&TypeId::of::<T>()));
        drop(shelves);
        Some(result)
    }
}

impl Ctx {
    /// Adds an entry to this scope until the cell's present life ends.
    pub fn register<T: Entry>(&self, entry: T) -> Result<(), Error> {
        self.note_shaping::<T>();
        self.keep(self.scope().insert(Arc::new(entry))?);
        Ok(())
    }

    /// Hides the inherited entries that fail `keep` from this scope and those below, as if they did
    /// not exist. `keep` must be quick, and give the same answer each time.
    pub fn restrict<T: Entry>(&self, keep: impl Fn(&T) -> bool + Send + Sync + 'static) {
        self.note_shaping::<T>();
        let filter: Filter<T> = Arc::new(keep);
        self.scope().edit(|shelf| shelf.filters.push(filter.clone()));
        let lift = move |shelf: &mut Shelf<T>| shelf.filters.retain(|other| !Arc::ptr_eq(other, &filter));
        self.keep(self.scope().undo_with(lift));
    }

    /// The entries of one type that this scope sees.
    pub fn entries<T: Entry>(&self) -> Entries<T> {
        self.scope().entries()
    }
}
