//! Appending. One statement checks the epoch and the next seq and writes, so a stale writer writes nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use async_trait::async_trait;
use sqlx::query;
use troupe_messages::store::{Batch, WriteError, Writer};

use crate::claim::Claim;
use crate::database::Statement;
use crate::failure::Failure;

/// The row's lock orders it with a takeover: whichever comes second sees what the first has done.
const APPEND: &str = "
    WITH advanced AS (
        UPDATE sessions
        SET next_seq = next_seq + cardinality($2::text[]), title = $3, unfinished = $4,
            updated_at = CASE WHEN (title, unfinished) IS DISTINCT FROM ($3, $4) THEN clock_timestamp()
                              ELSE updated_at END
        WHERE log = $5 AND epoch = $6 AND next_seq = $7
        RETURNING log
    ), added AS (
        INSERT INTO events (log, seq, type, event)
        SELECT log, $7 + place - 1, type, event
        FROM advanced, unnest($1::text[], $2::text[]) WITH ORDINALITY AS batch (type, event, place)
    )
    SELECT FROM advanced";

/// Whether the log already ends with the batch. It writes, so that it waits for standbys as an append would.
const CONFIRM: &str = "
    UPDATE sessions
    SET epoch = epoch
    WHERE log = $1 AND epoch = $2
    RETURNING next_seq, coalesce((SELECT event = $3 FROM events WHERE log = $1 AND seq = next_seq - 1), false)";

/// A batch as the tables hold it.
pub(crate) struct EncodedBatch {
    types: Vec<String>,
    events: Vec<String>,
    title: Option<String>,
    unfinished: bool,
}

impl EncodedBatch {
    pub(crate) fn new(batch: &Batch) -> serde_json::Result<Self> {
        Ok(Self {
            // Only for looking events up, and `text` cannot hold a NUL. In JSON it is escaped.
            types: batch.events().map(|event| event.kind.replace('\0', "\u{fffd}")).collect(),
            events: batch.events().map(serde_json::to_string).collect::<Result<_, _>>()?,
            title: batch.status.title.as_ref().map(serde_json::to_string).transpose()?,
            unfinished: batch.status.unfinished,
        })
    }

    /// Binds four parameters: the types, the events, the title and whether work is unfinished.
    pub(crate) fn bind(&self, statement: Statement) -> Statement {
        statement.bind(&self.types).bind(&self.events).bind(&self.title).bind(self.unfinished)
    }
}

pub(crate) struct PostgresWriter {
    claim: Claim,
    /// Where a batch without events expects the log to end.
    next_seq: AtomicI64,
}

impl PostgresWriter {
    pub(crate) fn boxed(claim: Claim, next_seq: i64) -> Box<dyn Writer> {
        Box::new(Self { claim, next_seq: next_seq.into() })
    }

    async fn write(&self, batch: &EncodedBatch, first: i64) -> Result<(), Failure> {
        let Claim { log, epoch, .. } = &self.claim;
        let database = self.claim.database();
        let end = first + batch.events.len() as i64;
        let append = || batch.bind(query(APPEND)).bind(log).bind(epoch).bind(first);
        if database.attempt::<()>(append).await?.is_empty() {
            let confirm = || query(CONFIRM).bind(log).bind(epoch).bind(batch.events.last());
            match database.attempt::<(i64, bool)>(confirm).await?.pop() {
                Some((next_seq, true)) if next_seq == end => {} // An earlier answer was lost.
                Some((next_seq, _)) => {
                    let why =
                        format!("the log has {next_seq} events, and not {first}; the database may have been restored");
                    return Err(Failure::Unusable(why));
                }
                None => return Err(Failure::Unusable("the session has been taken over, or removed".into())),
            }
        }
        self.next_seq.store(end, Ordering::Relaxed);
        Ok(())
    }
}

#[async_trait]
impl Writer for PostgresWriter {
    /// Every batch is synced: one that a crash of the server took back would leave a hole before the next.
    async fn append(&self, batch: Arc<Batch>) -> Result<(), WriteError> {
        let encoded = EncodedBatch::new(&batch).map_err(|error| WriteError::Permanent(error.into()))?;
        let first = batch.events().next().map(|event| event.seq.cast_signed());
        let written = self.write(&encoded, first.unwrap_or(self.next_seq.load(Ordering::Relaxed))).await;
        written.map_err(|failure| self.claim.database().write_error(&failure))
    }
}
