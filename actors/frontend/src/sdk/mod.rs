//! The SDK server: JSON-RPC on standard input and output, a superset of dsh's protocol.

mod connection;
mod error;
mod feed;
mod server;
mod stream;
mod wire;

use std::io::Write;
use std::num::NonZeroU64;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_client::{Client, Stop, complain, provide_app, signalled};
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::agent::Agents;
use troupe_messages::host::Host;

use self::connection::Connection;
use self::feed::Feed;
use self::server::Server;
use crate::outbox::BACKLOG_LIMIT;
use crate::{flush_deadline, resume_command};

const LINE_LIMIT: u64 = 32 << 20;
const HELP: &str = "Serve JSON-RPC on standard input and output, one object a line. It takes no arguments.\n\n\
                    Usage: troupe --profile sdk [--patch FILE]...";

/// Serves the SDK protocol on standard input and output.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct SdkServer {
    /// Whether a subagent that was cut off at its output limit is reported as `ok`.
    /// Default: `TROUPE_MAX_TOKENS_AS_SUCCESS`, or else true.
    max_tokens_as_success: Option<bool>,
    /// Continues unfinished work at the first `initialize`. Default: none.
    continue_unfinished: Option<Unfinished>,
    /// The longest line that a client may send. Default: 32 MiB.
    max_line_bytes: Option<NonZeroU64>,
    /// How far a client may fall behind in reading before the server stops. Default: 4 GiB.
    max_backlog_bytes: Option<NonZeroU64>,
}

/// Whose unfinished work to continue.
#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Unfinished {
    /// The sessions of the directory that `initialize` names.
    Workspace,
    /// Every session in troupe's home.
    All,
}

impl Plugin for SdkServer {
    const NAME: &'static str = "sdk-jsonrpc-server";

    // It injects nothing, so that the connection outlives the restart of any service.
    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        provide_app(&ctx, move |ctx, arguments, stop| async move {
            match arguments.first().map(String::as_str) {
                None => serve(ctx, self, stop).await,
                Some("-h" | "--help") => Ok(writeln!(std::io::stdout(), "{HELP}").map(|()| 0)?),
                Some(word) => Err(format!("the SDK server takes no arguments, but was given `{word}`").into()),
            }
        })
    }
}

async fn serve(ctx: Ctx, config: SdkServer, stop: Stop) -> Result<u8, Fault> {
    let host = ctx.service::<Host>()?;
    ctx.service::<dyn Agents>()?;
    let max_tokens_as_success = match (config.max_tokens_as_success, host.setting("MAX_TOKENS_AS_SUCCESS")) {
        (None, Some(text)) => text.parse().map_err(|_| "TROUPE_ or DSH_MAX_TOKENS_AS_SUCCESS must be true or false")?,
        (configured, _) => configured.unwrap_or(true),
    };
    let backlog_limit = config.max_backlog_bytes.map_or(BACKLOG_LIMIT, NonZeroU64::get);
    let feed = Feed::start(&ctx, &host.home, backlog_limit, max_tokens_as_success)?;
    let client = Client::new(&ctx);
    let server = Server::spawn(client.clone(), feed.clone(), config.continue_unfinished);
    let line_limit = config.max_line_bytes.map_or(LINE_LIMIT, NonZeroU64::get);
    let mut connection = Connection::open(server, feed.clone(), line_limit)?;

    let (shutdown, outcome) = tokio::select! {
        served = connection.serve() => match served {
            Ok(shutdown) => (shutdown, Ok(0)),
            Err(error) => (None, Err(format!("cannot read the input: {error}"))),
        },
        signal = stop.clone() => (None, Ok(signalled(signal))),
        reason = feed.outbox.failed() => (None, Err(reason)),
    };
    match &connection.close(&client, shutdown).await[..] {
        [] => {}
        [only] => complain(&format!("stopped; to continue, run: {}", resume_command(&host, only))),
        several => complain(&format!(
            "stopped with {} sessions at work; `initialize` with `continueUnfinished`, or `troupe resume`, continues them",
            several.len()
        )),
    }
    let code = outcome?;
    tokio::select! {
        // A client that has said goodbye need not read the rest.
        _ = feed.outbox.flush() => Ok(code),
        code = flush_deadline(stop) => Ok(code),
    }
}
