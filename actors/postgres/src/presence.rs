//! Showing others that this process lives, so that they leave its sessions alone.
//!
//! It holds an advisory lock on a connection of its own, which the server frees when the process dies.
//! Nothing expires and nothing is renewed. This is a courtesy: the epoch is what keeps a log safe.

use std::sync::{Arc, Weak};
use std::time::Duration;

use sqlx::{Connection, PgConnection};
use tokio::sync::OnceCell;
use tokio::time::sleep;
use troupe_messages::session::SessionError;

use crate::database::{Database, within};
use crate::failure::Failure;

/// How soon a lost connection is noticed, and so how long this process may seem dead after a restart of the server.
const WATCH: Duration = Duration::from_millis(500);
const ANSWER_LIMIT: Duration = Duration::from_secs(20);

pub(crate) struct Presence {
    pub(crate) database: Arc<Database>,
    /// The key of the lock.
    pub(crate) holder: i64,
    announced: OnceCell<()>,
}

/// A number that no other process will pick.
pub(crate) fn token() -> i64 {
    let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
    (high ^ low).cast_signed()
}

impl Presence {
    pub(crate) fn new(database: Arc<Database>) -> Arc<Self> {
        Arc::new(Self { database, holder: token(), announced: OnceCell::new() })
    }

    /// Takes the lock, and keeps it until the store and its writers are gone. A viewer never does.
    pub(crate) async fn announce(self: &Arc<Self>) -> Result<(), SessionError> {
        let first = || async {
            let connection = self.database.retry_outages(|| self.connect()).await?;
            self.database.runtime.spawn(keep_alive(Arc::downgrade(self), connection));
            Ok(())
        };
        self.announced.get_or_try_init(first).await.copied()
    }

    /// A connection that holds the lock.
    async fn connect(&self) -> Result<PgConnection, Failure> {
        let mut connection = self.database.connect().await?;
        // Shared, since the server may not have noticed yet that the previous connection is dead.
        let lock = sqlx::query("SELECT pg_advisory_lock_shared($1)").bind(self.holder);
        within(ANSWER_LIMIT, async { Ok(lock.execute(&mut connection).await?) }).await?;
        Ok(connection)
    }
}

async fn keep_alive(presence: Weak<Presence>, mut connection: PgConnection) {
    loop {
        sleep(WATCH).await;
        let Some(presence) = presence.upgrade() else { return };
        if within(ANSWER_LIMIT, async { Ok(connection.ping().await?) }).await.is_err()
            && let Ok(again) = presence.connect().await
        {
            connection = again;
        }
    }
}
