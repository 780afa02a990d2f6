//! The values that all processes of a fleet share, as this one reads and changes them: in order, in batches, and
//! through any outage. Each is a note in the store, which holds it as JSON.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::mpsc;
use troupe_kernel::{Actor, ActorCtx, Address, Ctx, Fault, Reply, Spec, describe};
use troupe_messages::notes::{NoteKey, Notes};
use troupe_messages::session::Query;
use troupe_messages::store::{Store, WriteError};

const THROUGH_AN_OUTAGE: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(2))
    .without_max_times();

/// Refuses a store that other machines cannot use, or that cannot be reached.
pub(crate) async fn check_store(ctx: &Ctx) -> Result<(), Fault> {
    let store = ctx.await_service::<dyn Store>().await?;
    if !store.is_shared() {
        return Err("a fleet keeps its logs in PostgreSQL; enable the row `session-persistence-postgres`".into());
    }
    let mut nothing = Query::default();
    nothing.limit = Some(0);
    store.list(nothing).await?;
    ctx.await_service::<dyn Notes>().await?;
    Ok(())
}

#[derive(Clone)]
pub(crate) struct SharedValues {
    ctx: Ctx,
    writer: Address<Writer>,
}

impl SharedValues {
    pub(crate) fn spawn(ctx: &Ctx, spec: impl Into<Spec>) -> Self {
        let writer = ctx.spawn_actor(spec, |ctx| async { Ok(Writer { ctx, queued: HashMap::new() }) });
        Self { ctx: ctx.clone(), writer }
    }

    pub(crate) async fn read<T: DeserializeOwned>(&self, key: &NoteKey) -> Result<Option<T>, Fault> {
        let note = with_notes(&self.ctx, |notes| async move { notes.read(key).await }).await?;
        Ok(note.map(|note| serde_json::from_str(&note.text)).transpose()?)
    }

    pub(crate) async fn write(&self, key: NoteKey, value: &impl Serialize) -> Result<(), Fault> {
        let new = serde_json::to_value(value)?;
        self.update(key, move |value: &mut serde_json::Value| value.clone_from(&new)).await
    }

    pub(crate) async fn remove(&self, key: &NoteKey) -> Result<(), Fault> {
        with_notes(&self.ctx, |notes| async move { notes.remove(key).await }).await
    }

    /// Changes a value, and gives what `change` last gave: it runs again if another process came first. It is queued
    /// by this call, so changes to one value keep their order, and dropping the future does not undo it.
    pub(crate) fn update<T, R, F>(
        &self,
        key: NoteKey,
        mut change: F,
    ) -> impl Future<Output = Result<R, Fault>> + Send + use<T, R, F>
    where
        T: Default + Serialize + DeserializeOwned,
        R: Send + 'static,
        F: FnMut(&mut T) -> R + Send + 'static,
    {
        let (keep, mut results) = mpsc::unbounded_channel();
        let edit = Box::new(move |text: &mut String| {
            let mut value = if text.is_empty() { T::default() } else { serde_json::from_str(text)? };
            let _ = keep.send(change(&mut value));
            *text = serde_json::to_string(&value)?;
            Ok(())
        });
        let stored = self.writer.ask(|reply| Message::Update(key, Change { edit, reply }));
        async move {
            stored.await??;
            Ok(std::iter::from_fn(|| results.try_recv().ok()).last().ok_or("the change was never applied")?)
        }
    }
}

struct Writer {
    ctx: ActorCtx<Self>,
    /// For each value that is being written, the changes that have come since.
    queued: HashMap<NoteKey, Vec<Change>>,
}

enum Message {
    Update(NoteKey, Change),
    Written(NoteKey),
}

type Edit = Box<dyn FnMut(&mut String) -> serde_json::Result<()> + Send>;

struct Change {
    edit: Edit,
    reply: Reply<Result<(), String>>,
}

impl Actor for Writer {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Update(key, change) => match self.queued.get_mut(&key) {
                Some(queued) => queued.push(change),
                None => self.write(key, vec![change]),
            },
            Message::Written(key) => {
                if let Some(batch) = self.queued.remove(&key).filter(|batch| !batch.is_empty()) {
                    self.write(key, batch);
                }
            }
        }
    }
}

impl Writer {
    /// All the changes that have gathered share one write, so a busy value is contended by workers and not by agents.
    fn write(&mut self, key: NoteKey, mut batch: Vec<Change>) {
        self.queued.insert(key.clone(), Vec::new());
        let ctx = Ctx::clone(&self.ctx);
        self.ctx.pipe(async move {
            let stored = compare_and_swap(&ctx, &key, &mut batch).await.map_err(|fault| describe(&*fault));
            for change in batch {
                let _ = change.reply.send(stored.clone());
            }
            Message::Written(key)
        });
    }
}

async fn compare_and_swap(ctx: &Ctx, key: &NoteKey, batch: &mut [Change]) -> Result<(), Fault> {
    loop {
        let note = with_notes(ctx, |notes| async move { notes.read(key).await }).await?;
        let (version, before) = note.map_or((0, String::new()), |note| (note.version, note.text));
        let mut after = before.clone();
        for change in &mut *batch {
            (change.edit)(&mut after)?;
        }
        let after = &after;
        if *after == before || with_notes(ctx, |notes| async move { notes.replace(key, version, after).await }).await? {
            return Ok(());
        }
    }
}

async fn with_notes<T, F>(ctx: &Ctx, call: impl Fn(Arc<dyn Notes>) -> F) -> Result<T, Fault>
where
    F: Future<Output = Result<T, WriteError>>,
{
    let attempt = || async { Ok::<T, Fault>(call(ctx.await_service::<dyn Notes>().await?).await?) };
    attempt.retry(THROUGH_AN_OUTAGE).when(|fault| matches!(fault.downcast_ref(), Some(WriteError::Transient(_)))).await
}

#[cfg(test)]
mod tests {
    use async_trait::async_trait;
    use tokio::sync::{Notify, Semaphore, watch};
    use troupe_kernel::Kernel;
    use troupe_messages::notes::Note;

    use super::*;

    /// One note, whose writes wait at a gate.
    struct Gated {
        note: watch::Sender<Option<Note>>,
        writing: Notify,
        gate: Semaphore,
    }

    #[async_trait]
    impl Notes for Gated {
        async fn read(&self, _: &NoteKey) -> Result<Option<Note>, WriteError> {
            Ok(self.note.borrow().clone())
        }

        async fn replace(&self, _: &NoteKey, version: u64, text: &str) -> Result<bool, WriteError> {
            self.writing.notify_one();
            let _open = self.gate.acquire().await;
            self.note.send_replace(Some(Note::new(version + 1, text.to_owned())));
            Ok(true)
        }

        async fn remove(&self, _: &NoteKey) -> Result<(), WriteError> {
            self.note.send_replace(None);
            Ok(())
        }
    }

    #[tokio::test]
    async fn a_crash_fails_the_changes_in_hand_and_later_ones_start_from_the_store() -> Result<(), Fault> {
        let kernel = Kernel::builder().start()?;
        let note = watch::Sender::new(Some(Note::new(1, "5".into())));
        let notes = Arc::new(Gated { note, writing: Notify::new(), gate: Semaphore::new(0) });
        kernel.root().provide::<dyn Notes>(notes.clone())?;
        let values = SharedValues::spawn(kernel.root(), "shared-values");
        let add = |more: u32| {
            values.update(NoteKey::new(None, "sum"), move |sum: &mut u32| {
                *sum += more;
                *sum
            })
        };
        let lost = add(100);
        notes.writing.notified().await;

        values.writer.cell().crash("injected");

        assert!(lost.await.is_err());
        let later = [add(1), add(1), add(1)];
        notes.gate.add_permits(1);
        assert_eq!(futures::future::try_join_all(later).await?, [6, 7, 8]);
        assert_eq!(values.read(&NoteKey::new(None, "sum")).await?, Some(8));
        kernel.shutdown().await;
        Ok(())
    }
}
