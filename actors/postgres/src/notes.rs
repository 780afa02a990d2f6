//! The notes that a fleet keeps beside its logs.

use async_trait::async_trait;
use sqlx::query;
use troupe_messages::notes::{Note, NoteKey, Notes};
use troupe_messages::session::SessionError;
use troupe_messages::store::WriteError;

use crate::columns::key;
use crate::database::{Row, Statement};
use crate::presence::token;
use crate::store::PostgresStore;

/// Gives whether the note's session exists, and whether the note is now as this call wants it.
const REPLACE: &str = "
    WITH home AS (
        SELECT log FROM sessions WHERE key = sha256($2) UNION ALL SELECT NULL WHERE $2 IS NULL
    ), made AS (
        INSERT INTO notes (session, key, version, text, claim)
        SELECT log, sha256($1), 1, $4, $5 FROM home WHERE $3 = 0
        ON CONFLICT (key) DO UPDATE SET claim = $5 WHERE notes.claim = $5
        RETURNING key
    ), changed AS (
        UPDATE notes SET version = $3 + 1, text = $4, claim = $5
        WHERE key = sha256($1) AND $3 > 0 AND (version = $3 OR claim = $5)
        RETURNING key
    )
    SELECT EXISTS (TABLE home), EXISTS (TABLE made) OR EXISTS (TABLE changed)";

/// What the server hashes to find a note.
fn name(note: &NoteKey) -> Vec<u8> {
    serde_json::json!([note.session, note.name]).to_string().into_bytes()
}

impl PostgresStore {
    async fn once<R: Row>(&self, statement: impl Fn() -> Statement) -> Result<Option<R>, WriteError> {
        let rows = self.database.attempt(statement).await;
        Ok(rows.map_err(|failure| self.database.write_error(&failure))?.pop())
    }
}

#[async_trait]
impl Notes for PostgresStore {
    async fn read(&self, note: &NoteKey) -> Result<Option<Note>, WriteError> {
        let read = || query("SELECT version, text FROM notes WHERE key = sha256($1)").bind(name(note));
        let Some((version, text)) = self.once::<(i64, Vec<u8>)>(read).await? else { return Ok(None) };
        let text = String::from_utf8(text).map_err(|error| WriteError::Permanent(error.into()))?;
        Ok(Some(Note::new(version.cast_unsigned(), text)))
    }

    async fn replace(&self, note: &NoteKey, version: u64, text: &str) -> Result<bool, WriteError> {
        let session = note.session.as_ref().map(key);
        let version = version.cast_signed();
        let token = token();
        let replace = || query(REPLACE).bind(name(note)).bind(session).bind(version).bind(text.as_bytes()).bind(token);
        match (self.once(replace).await?.unwrap_or_default(), &note.session) {
            ((false, _), Some(id)) => Err(WriteError::Permanent(SessionError::NotFound(id.clone()).into())),
            ((_, replaced), _) => Ok(replaced),
        }
    }

    async fn remove(&self, note: &NoteKey) -> Result<(), WriteError> {
        self.once::<()>(|| query("DELETE FROM notes WHERE key = sha256($1)").bind(name(note))).await.map(drop)
    }
}
