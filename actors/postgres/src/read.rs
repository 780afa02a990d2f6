//! Reading logs, and listing them. None of it takes a lock or changes a row.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use sqlx::query;
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::log::{Event, Header, Record};
use troupe_messages::records::AssistantChunk;
use troupe_messages::session::{Query, SessionError, Summary};
use troupe_messages::store::{Detail, Stored};

use crate::columns::{key, workspace};
use crate::database::Database;

/// How many events one statement reads. They never change, so pages need no transaction around them.
const PAGE: i64 = 4096;

/// One that is left out still gives its seq, which shows that none is missing.
const EVENTS: &str = "
    SELECT seq, CASE WHEN type IS DISTINCT FROM $4 THEN event END
    FROM parts JOIN events ON log = source AND seq >= $2 AND seq < least(until, $3)
    WHERE session = $1
    ORDER BY seq";

const LIST: &str = "
    SELECT header, title, unfinished, (extract(epoch FROM updated_at) * 1000)::bigint
    FROM sessions
    WHERE ($1::bytea IS NULL OR workspace = sha256($1)) AND ($2 OR owner IS NULL) AND (NOT $3 OR unfinished)
    ORDER BY updated_at DESC
    LIMIT $4";

/// A session's row.
pub(crate) struct Head {
    log: i64,
    pub(crate) header: Header,
    next_seq: i64,
}

pub(crate) async fn head(database: &Database, id: &SessionId) -> Result<Head, SessionError> {
    let ask = || query("SELECT log, header, next_seq FROM sessions WHERE key = sha256($1)").bind(key(id));
    let (log, header, next_seq): (_, String, _) =
        database.row(ask).await?.ok_or_else(|| SessionError::NotFound(id.clone()))?;
    let unreadable = |error| SessionError::Unreadable { id: id.clone(), reason: format!("its header: {error}") };
    Ok(Head { log, header: serde_json::from_str(&header).map_err(unreadable)?, next_seq })
}

pub(crate) async fn log(
    database: &Arc<Database>,
    id: &SessionId,
    from: Seq,
    detail: Detail,
) -> Result<Stored, SessionError> {
    let Head { log, header, next_seq: end } = head(database, id).await?;
    let left_out = (detail == Detail::WithoutChunks).then_some(AssistantChunk::TYPE);
    let mut stored = Stored::new(header, Vec::new(), from.min(end.cast_unsigned()));
    while stored.next_seq < end.cast_unsigned() && stored.damage.is_none() {
        let first = stored.next_seq.cast_signed();
        let until = end.min(first + PAGE);
        let rows = database.rows(|| query(EVENTS).bind(log).bind(first).bind(until).bind(left_out)).await?;
        let parsing = database.runtime.spawn_blocking(move || {
            stored.damage = extend(&mut stored, rows, until.cast_unsigned()).err();
            stored
        });
        stored = parsing.await.map_err(|error| SessionError::Store(error.into()))?;
    }
    // Events also go missing when the session is removed between two pages.
    if stored.damage.is_some() && head(database, id).await?.log != log {
        return Err(SessionError::NotFound(id.clone()));
    }
    Ok(stored)
}

/// Adds the events below `until`, or those before the first fault, which it then describes.
fn extend(stored: &mut Stored, rows: Vec<(i64, Option<String>)>, until: Seq) -> Result<(), String> {
    let mut rows = rows.into_iter();
    for seq in stored.next_seq..until {
        let row = rows.next().filter(|(found, _)| found.cast_unsigned() == seq);
        if let (_, Some(text)) = row.ok_or_else(|| format!("event {seq} is missing"))? {
            let event = serde_json::from_str::<Event>(&text).ok().filter(|event| event.seq == seq);
            stored.events.push(event.ok_or_else(|| format!("event {seq} has been changed"))?);
        }
        stored.next_seq += 1;
    }
    Ok(())
}

/// One statement, since pages would miss a session that moves to the top between two of them.
pub(crate) async fn list(database: &Database, wanted: &Query) -> Result<Vec<Summary>, SessionError> {
    let cwd = wanted.cwd.as_deref().map(workspace);
    let limit = wanted.limit.and_then(|limit| i64::try_from(limit).ok());
    // Not kept prepared: the best plan depends on which filters are in use.
    let list = || query(LIST).bind(&cwd).bind(wanted.children).bind(wanted.unfinished).bind(limit).persistent(false);
    let rows: Vec<(String, Option<String>, bool, i64)> = database.rows(list).await?;
    let summaries = rows.into_iter().filter_map(|(header, title, unfinished, updated_at)| {
        let mut summary = Summary::new(listed(&header)?, updated_at.cast_unsigned());
        summary.title = title.as_deref().and_then(listed);
        summary.unfinished = unfinished;
        Some(summary)
    });
    let summaries = database.runtime.spawn_blocking(|| summaries.collect());
    summaries.await.map_err(|error| SessionError::Store(error.into()))
}

/// One row that somebody has changed by hand does not hide the rest.
fn listed<T: DeserializeOwned>(json: &str) -> Option<T> {
    serde_json::from_str(json).inspect_err(|error| tracing::warn!("a row of `sessions` is damaged: {error}")).ok()
}
