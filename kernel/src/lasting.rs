//! Entries that belong to a row and not to one of its lives, so that its crash holds up no reader.

use std::any::TypeId;
use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::scope::Registration;
use crate::{Ctx, Entry, Error};

/// A row's lasting entries by registry and name, each with the life that last gave it.
#[derive(Default)]
pub(crate) struct Lasting(Mutex<HashMap<(TypeId, String), (u32, Registration)>>);

impl Ctx {
    /// As [`Ctx::register`], but the entry stays while its row restarts after a crash, so nobody waits for it.
    /// The next life that starts replaces it or, if it registers no such name, removes it.
    ///
    /// The entry must cope with being used while its row is down. Outside a row's own cell and scope, this
    /// is [`Ctx::register`].
    pub fn register_lasting<T: Entry>(&self, entry: T) -> Result<(), Error> {
        let Some(row) = self.own_slot().filter(|row| row.is_in(self.scope())) else { return self.register(entry) };
        row.note_lasting(TypeId::of::<T>());
        let (key, life) = ((TypeId::of::<T>(), entry.name().to_owned()), self.cell().status().epoch);
        let mut lasting = row.lasting.0.lock();
        match lasting.get_mut(&key) {
            Some((given_by, _)) if *given_by != life => {
                *given_by = life;
                self.scope().replace(Arc::new(entry));
            }
            _ => drop(lasting.insert(key, (life, self.scope().insert(Arc::new(entry))?))),
        }
        Ok(())
    }

    /// Removes this row's lasting entries, except those that the life `keep` gave.
    pub(crate) fn drop_lasting(&self, keep: Option<u32>) {
        if let Some(row) = self.own_slot() {
            // They are dropped outside the lock.
            let _gone: Vec<_> = row.lasting.0.lock().extract_if(|_, (life, _)| Some(*life) != keep).collect();
        }
    }
}
