//! Notes as this process reads and changes them: in order, in batches, and through any outage.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;
use troupe_kernel::{Ctx, Fault, describe};
use troupe_messages::fleet::{Amendment, NoteKey, Notes};
use troupe_messages::store::WriteError;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Desk {
    ctx: Ctx,
    /// A note is in here while one task applies the changes to it.
    queued: Mutex<HashMap<NoteKey, Vec<Change>>>,
}

struct Change {
    apply: Amendment,
    done: oneshot::Sender<Result<(), String>>,
}

impl Desk {
    pub(crate) fn new(ctx: Ctx) -> Arc<Self> {
        Arc::new(Self { ctx, queued: Mutex::default() })
    }

    pub(crate) async fn read<T: DeserializeOwned>(&self, key: &NoteKey) -> Result<Option<T>, Fault> {
        let note = self.outwait(|notes| async move { notes.read(key).await }).await?;
        Ok(note.map(|note| serde_json::from_str(&note.text)).transpose()?)
    }

    pub(crate) async fn write(self: &Arc<Self>, key: NoteKey, value: &impl serde::Serialize) -> Result<(), Fault> {
        let new = serde_json::to_string(value)?;
        let overwrite = move |text: &mut String| {
            text.clone_from(&new);
            Ok(())
        };
        self.amend(key, Box::new(overwrite)).await
    }

    pub(crate) async fn remove(&self, key: &NoteKey) -> Result<(), Fault> {
        self.outwait(|notes| async move { notes.remove(key).await }).await
    }

    /// See [`troupe_messages::fleet::Fleet::amend_text`].
    pub(crate) fn amend(self: &Arc<Self>, key: NoteKey, apply: Amendment) -> BoxFuture<'static, Result<(), Fault>> {
        let (done, outcome) = oneshot::channel();
        match self.queued.lock().entry(key.clone()) {
            Entry::Occupied(mut waiting) => waiting.get_mut().push(Change { apply, done }),
            Entry::Vacant(idle) => {
                idle.insert(vec![Change { apply, done }]);
                self.ctx.detach(self.clone().work_through(key));
            }
        }
        outcome.map(|outcome| Ok(outcome.map_err(|_| "the worker is stopping")??)).boxed()
    }

    /// All the changes that have gathered share one write, so a busy note is contended by workers and not by agents.
    async fn work_through(self: Arc<Self>, key: NoteKey) {
        while let Some(mut batch) = self.next_batch(&key) {
            let outcome = self.apply(&key, &mut batch).await.map_err(|fault| describe(&*fault));
            batch.into_iter().for_each(|change| _ = change.done.send(outcome.clone()));
        }
    }

    fn next_batch(&self, key: &NoteKey) -> Option<Vec<Change>> {
        let mut queued = self.queued.lock();
        let batch = std::mem::take(queued.get_mut(key)?);
        if batch.is_empty() {
            queued.remove(key);
        }
        Some(batch).filter(|batch| !batch.is_empty())
    }

    async fn apply(&self, key: &NoteKey, batch: &mut [Change]) -> Result<(), Fault> {
        loop {
            let note = self.outwait(|notes| async move { notes.read(key).await }).await?;
            let (version, before) = note.map_or((0, String::new()), |note| (note.version, note.text));
            let mut after = before.clone();
            batch.iter_mut().try_for_each(|change| (change.apply)(&mut after))?;
            let after = &after;
            if *after == before || self.outwait(|notes| async move { notes.replace(key, version, after).await }).await?
            {
                return Ok(());
            }
        }
    }

    async fn outwait<T, F>(&self, call: impl Fn(Arc<dyn Notes>) -> F) -> Result<T, Fault>
    where
        F: Future<Output = Result<T, WriteError>>,
    {
        let mut pause = FIRST_PAUSE;
        loop {
            match call(self.ctx.await_service::<dyn Notes>().await?).await {
                Err(WriteError::Transient(_)) => tokio::time::sleep(pause).await,
                answer => return Ok(answer?),
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}
