//! Connections, and statements that ride out an outage.
//!
//! Every change is one statement that is safe to repeat, so no transaction is ever left open by a
//! process that freezes, and a lost answer is met by asking again.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use crossbeam_queue::SegQueue;
use sqlx::postgres::{PgArguments, PgConnectOptions, PgRow};
use sqlx::{Connection, FromRow, PgConnection, Postgres};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};
use troupe_messages::session::SessionError;
use troupe_messages::store::WriteError;

use crate::failure::Failure;
use crate::{address, migrations};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
/// Includes the wait for a free connection.
const STATEMENT_LIMIT: Duration = Duration::from_secs(60);
const LONGEST_RETRY: Duration = Duration::from_millis(500);
pub(crate) const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(20))
    .with_max_delay(LONGEST_RETRY)
    .without_max_times();

/// A commit that is acknowledged must last, and the statements count on seeing the newest row. With
/// these keepalives the server drops a machine that has vanished, and its locks, within a minute.
/// The planner overrates a walk down a tree, and would take longer to compile it than to run it.
const SETTINGS: &str = "
    SELECT current_setting('server_encoding'),
           set_config('search_path', quote_ident($1), false),
           set_config('default_transaction_isolation', 'read committed', false),
           set_config('synchronous_commit',
                      coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), false),
           set_config('jit', 'off', false),
           set_config('tcp_keepalives_idle', '20', false),
           set_config('tcp_keepalives_interval', '10', false),
           set_config('tcp_keepalives_count', '3', false),
           set_config('tcp_user_timeout', '50000', false)";

pub(crate) type Statement = sqlx::query::Query<'static, Postgres, PgArguments>;

/// What a statement gives for each row.
pub(crate) trait Row: for<'r> FromRow<'r, PgRow> {}

impl<T: for<'r> FromRow<'r, PgRow>> Row for T {}

/// A pool of connections. sqlx's own reports an outage as a timeout without its cause, and pings after every use.
///
/// It is no actor, because the writers that use it must outlive a restart of the store's row.
pub(crate) struct Database {
    options: PgConnectOptions,
    pub(crate) schema: String,
    /// For messages.
    pub(crate) place: String,
    patience: Duration,
    /// Sockets belong to the runtime that made them, and a caller's may end before this one.
    pub(crate) runtime: Handle,
    permits: Semaphore,
    idle: SegQueue<PgConnection>,
}

impl Database {
    pub(crate) fn new(options: PgConnectOptions, schema: String, most: NonZeroU16, patience: Duration) -> Arc<Self> {
        let place = address::describe(&options);
        let permits = Semaphore::new(most.get().into());
        Arc::new(Self { options, schema, place, patience, runtime: Handle::current(), permits, idle: SegQueue::new() })
    }

    /// A new connection, to a schema that is up to date.
    pub(crate) async fn connect(&self) -> Result<PgConnection, Failure> {
        let options = self.options.clone();
        let schema = self.schema.clone();
        let connecting = self.runtime.spawn(async move {
            let mut connection =
                within(CONNECT_LIMIT, async { Ok(PgConnection::connect_with(&options).await?) }).await?;
            within(STATEMENT_LIMIT, prepare(&mut connection, &schema)).await?;
            Ok(connection)
        });
        connecting.await.map_err(|_| Failure::Unusable("the runtime has stopped".into()))?
    }

    /// Runs a statement, without waiting for an outage to end.
    pub(crate) async fn attempt<R: Row>(&self, statement: impl Fn() -> Statement) -> Result<Vec<R>, Failure> {
        let run = async |mut connection: PgConnection, statement: Statement| {
            let rows = statement.fetch_all(&mut connection).await?;
            self.idle.push(connection);
            Ok::<_, Failure>(rows)
        };
        let rows = within(STATEMENT_LIMIT, async {
            let _permit = self.permits.acquire().await;
            if let Some(connection) = self.idle.pop() {
                match run(connection, statement()).await {
                    // It may have died long ago, unnoticed, and the others with it.
                    Err(failure) if failure.is_outage() => self.drop_idle(),
                    outcome => return outcome,
                }
            }
            run(self.connect().await?, statement()).await
        });
        let rows = rows.await.inspect_err(|_| self.drop_idle())?;
        Ok(rows.iter().map(R::from_row).collect::<Result<_, _>>()?)
    }

    fn drop_idle(&self) {
        while self.idle.pop().is_some() {}
    }

    /// Runs a statement, and again for as long as an outage lasts and patience does.
    pub(crate) async fn rows<R: Row>(&self, statement: impl Fn() -> Statement) -> Result<Vec<R>, SessionError> {
        self.retry_outages(|| self.attempt(&statement)).await
    }

    pub(crate) async fn row<R: Row>(&self, statement: impl Fn() -> Statement) -> Result<Option<R>, SessionError> {
        Ok(self.rows(statement).await?.pop())
    }

    pub(crate) async fn execute(&self, statement: impl Fn() -> Statement) -> Result<(), SessionError> {
        self.rows::<()>(statement).await.map(drop)
    }

    pub(crate) async fn retry_outages<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, SessionError>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let began = Instant::now();
        let mut warned = false;
        let warn_once = |failure: &Failure, pause| {
            if pause == LONGEST_RETRY && !std::mem::replace(&mut warned, true) {
                tracing::warn!("{}; trying again for up to {} s", self.describe(failure), self.patience.as_secs());
            }
        };
        let may_pass = |failure: &Failure| failure.is_outage() && began.elapsed() < self.patience;
        let outcome = attempt.retry(RETRIES).when(may_pass).notify(warn_once).await;
        outcome.map_err(|failure| SessionError::Store(self.describe(&failure).into()))
    }

    /// A writer outwaits whatever an operator could mend, since giving up would lose work.
    pub(crate) fn write_error(&self, failure: &Failure) -> WriteError {
        let cause = self.describe(failure).into();
        if failure.is_permanent() { WriteError::Permanent(cause) } else { WriteError::Transient(cause) }
    }

    pub(crate) fn describe(&self, failure: &Failure) -> String {
        format!("PostgreSQL at {}: {failure}", self.place)
    }
}

async fn prepare(connection: &mut PgConnection, schema: &str) -> Result<(), Failure> {
    let encoding: String = sqlx::query_scalar(SETTINGS).bind(schema).fetch_one(&mut *connection).await?;
    if !matches!(&*encoding, "UTF8" | "SQL_ASCII") {
        let why =
            format!("its encoding is {encoding}, which cannot hold all text; create a database with ENCODING 'UTF8'");
        return Err(Failure::Unusable(why));
    }
    migrations::apply(connection, schema).await
}

pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(limit, work).await.unwrap_or(Err(Failure::TimedOut(limit)))
}
