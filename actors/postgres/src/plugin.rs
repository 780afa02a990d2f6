//! The plugin: its config, the check that keeps a stale worker from running tools, and its line in `troupe doctor`.

use std::iter::successors;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_kernel::{Ctx, Fault, Next, Plugin, Service};
use troupe_messages::agent::Agent;
use troupe_messages::host::{Check, Host};
use troupe_messages::log::Record;
use troupe_messages::notes::Notes;
use troupe_messages::session::SessionError;
use troupe_messages::store::Store;
use troupe_messages::tools::{Call, Execute, ToolError};

use crate::database::Database;
use crate::presence::Presence;
use crate::store::PostgresStore;
use crate::{address, claim, migrations};

const PROBE: &str = "
    SELECT current_setting('server_version'),
           coalesce((SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()), false),
           has_table_privilege('events', 'INSERT') AND NOT pg_is_in_recovery()";

/// Keeps session logs in PostgreSQL, where other machines can read and continue them.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct PostgresPlugin {
    /// Like `postgres://user@host/database`, without a password. Default: `TROUPE_POSTGRES_URL`, which may have one.
    url: Option<String>,
    /// The schema of its tables. It is made if need be.
    schema: String,
    /// The most connections for statements. A process that writes has one more.
    max_connections: NonZeroU16,
    /// How long opening, reading and listing wait for an outage to end. Appends wait without limit.
    patience_ms: u32,
}

impl Default for PostgresPlugin {
    fn default() -> Self {
        let max_connections = const { NonZeroU16::new(8).expect("it is not zero") };
        Self { url: None, schema: "troupe".into(), max_connections, patience_ms: 30_000 }
    }
}

/// Proves, before a tool starts, that the session is still this writer's. Only logged when a look did not show that.
#[derive(Serialize, Deserialize)]
struct Confirmed {}

impl Record for Confirmed {
    const TYPE: &'static str = "session/confirmed";
}

impl Plugin for PostgresPlugin {
    const NAME: &'static str = "session-persistence-postgres";
    const INJECT: &'static [&'static str] = &[Host::KEY];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        if !migrations::is_schema_name(&self.schema) {
            return Err("`schema` must be up to 63 of a-z, 0-9 and _, and start with a letter".into());
        }
        let options = address::resolve(self.url.as_deref(), &*ctx.service::<Host>()?)?;
        let patience = Duration::from_millis(self.patience_ms.into());
        let database = Database::new(options, self.schema, self.max_connections, patience);
        let presence = Presence::new(database.clone());
        let store = Arc::new(PostgresStore { database: database.clone(), presence: presence.clone() });
        ctx.provide::<dyn Store>(store.clone())?;
        ctx.provide::<dyn Notes>(store)?;

        // The call's own event does not suffice: a harmless one is not synced, and an approval or a hook
        // may take any time. So this is the innermost wrapper, and not a guard.
        ctx.last().around(move |execute: Execute, next: Next<Execute>| {
            let presence = presence.clone();
            async move {
                let refusal = match execute.call.cancel.run_until_cancelled(confirm(&presence, &execute.call)).await {
                    Some(Err(error)) => ToolError::new("SESSION_LOST", format!("the call was not run: {error}")),
                    None => ToolError::new("ABORTED_BEFORE_DISPATCH", "the call was cancelled, and had no effect"),
                    Some(Ok(())) => return next.run(execute).await,
                };
                Ok(refusal.into())
            }
        });
        Ok(ctx.register(Check::new("sessions", move || probe(database.clone())))?)
    }
}

/// Checks that this process still has the caller's session, and those of the agents above it that run here.
async fn confirm(presence: &Presence, call: &Call) -> Result<(), SessionError> {
    let runs_here = |agent: &&Agent| agent.is_local();
    let agents: Vec<_> = successors(Some(&call.agent), |agent| agent.parent()).take_while(runs_here).collect();
    for agent in agents {
        // Its own writer has the last word: that outwaits an outage, and may be from an earlier life of this plugin.
        if !claim::is_held(presence, agent.id()).await
            && let Err(error) = agent.session().commit(Confirmed {}).await
        {
            if matches!(error, SessionError::Store(_)) {
                let lost = agent.clone();
                presence.database.runtime.spawn(async move { lost.close().await });
            }
            return Err(error);
        }
    }
    Ok(())
}

async fn probe(database: Arc<Database>) -> Result<String, String> {
    let found = database.attempt::<(String, bool, bool)>(|| sqlx::query(PROBE)).await;
    let found = found.map_err(|failure| database.describe(&failure))?.pop();
    let (version, encrypted, writable) = found.unwrap_or_default();
    let Database { place, schema, .. } = &*database;
    if !writable {
        return Err(format!("the schema `{schema}` at {place} can be read, but not written"));
    }
    let tls = if encrypted { "over TLS" } else { "without TLS" };
    Ok(format!("sessions are in the schema `{schema}` of PostgreSQL {version} at {place}, {tls}"))
}
