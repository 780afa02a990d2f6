//! Bringing the tables up to date.

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

use crate::failure::Failure;

/// Version N is the first N of these. One that has been released never changes.
const MIGRATIONS: [&str; 1] = [include_str!("../migrations/1-sessions.sql")];
/// The first half of the key of the advisory lock; the schema's name gives the second.
const LOCK_SPACE: i32 = i32::from_be_bytes(*b"trpe");

const HISTORY: &str = "
    CREATE TABLE IF NOT EXISTS troupe_migrations (
        version    integer PRIMARY KEY,
        applied_at timestamptz NOT NULL DEFAULT now()
    )";

/// Whether `name` can stand between double quotes, and means the same without them.
pub(crate) fn is_schema_name(name: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    name.len() < 64 && name.starts_with(|c: char| c.is_ascii_lowercase()) && name.chars().all(plain)
}

/// Applies all that is missing, or nothing. With nothing missing it only reads, so a viewer needs no more rights.
pub(crate) async fn apply(connection: &mut PgConnection, schema: &str) -> Result<(), Failure> {
    if version(connection, schema).await? == MIGRATIONS.len() {
        return Ok(());
    }
    // Taken before the transaction, which would otherwise miss the tables that were made while it
    // waited. A failure ends the connection, and the lock with it.
    let lock = |statement| sqlx::query(statement).bind(LOCK_SPACE).bind(schema);
    lock("SELECT pg_advisory_lock($1, hashtext($2))").execute(&mut *connection).await?;
    let mut transaction = connection.begin().await?;
    let applied = version(&mut transaction, schema).await?;
    // `IF NOT EXISTS` would need the right to create schemas even when an administrator has made this one.
    if sqlx::query_scalar("SELECT current_schema() IS NULL").fetch_one(&mut *transaction).await? {
        transaction.execute(AssertSqlSafe(format!(r#"CREATE SCHEMA "{schema}""#))).await?;
    }
    transaction.execute(HISTORY).await?;
    for (version, migration) in (1_i32..).zip(MIGRATIONS).skip(applied) {
        transaction.execute(migration).await?;
        sqlx::query("INSERT INTO troupe_migrations VALUES ($1)").bind(version).execute(&mut *transaction).await?;
    }
    transaction.commit().await?;
    lock("SELECT pg_advisory_unlock($1, hashtext($2))").execute(connection).await?;
    Ok(())
}

async fn version(connection: &mut PgConnection, schema: &str) -> Result<usize, Failure> {
    if sqlx::query_scalar("SELECT to_regclass('troupe_migrations') IS NULL").fetch_one(&mut *connection).await? {
        return Ok(0);
    }
    let newest = sqlx::query_scalar("SELECT coalesce(max(version), 0) FROM troupe_migrations");
    let found: i32 = newest.fetch_one(connection).await?;
    let known = MIGRATIONS.len();
    usize::try_from(found).ok().filter(|found| *found <= known).ok_or_else(|| {
        Failure::Unusable(format!(
            "a newer troupe took the schema `{schema}` to version {found}, and this one knows {known}; update troupe"
        ))
    })
}
