//! Opening one session with a server, over either transport.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};
use rmcp::model::{ClientCapabilities, ClientConfig, Implementation, ProtocolVersion};
use rmcp::service::{ClientInitializeError, NotificationContext, RunningService};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{ClientHandler, RoleClient, ServiceExt};
use tokio::sync::Notify;
use tokio::time::timeout;
use troupe_http::{Certificates, Connector};
use troupe_kernel::{Ctx, Fault};
use troupe_messages::host::Host;
use troupe_messages::mcp::Transport;
use troupe_messages::subprocess::{Command, ProcessTree, Subprocess};
use troupe_screen::Tail;

use super::config::Settings;
use crate::trusted;

/// The largest message from a server. A larger one fails its own call alone.
const MAX_MESSAGE_BYTES: usize = 16 << 20;
const GRACE: Duration = Duration::from_millis(500);

pub(super) type Session = RunningService<RoleClient, Client>;

/// Hears that a server's tools have changed.
pub(super) struct Client(pub(super) Arc<Notify>);

impl ClientHandler for Client {
    fn get_info(&self) -> ClientConfig {
        ClientConfig::new(ClientCapabilities::default(), Implementation::new("troupe", env!("CARGO_PKG_VERSION")))
            .with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE)
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.0.notify_one();
    }
}

/// The program behind a session, if there is one.
#[derive(Default)]
pub(super) struct Program(Option<(Arc<dyn ProcessTree>, Tail)>);

impl Program {
    /// Waits for it to exit, which a child that holds its pipes open would otherwise hide.
    pub(super) async fn exit(&self) {
        match &self.0 {
            Some((tree, _)) => drop(tree.exit().await),
            None => std::future::pending().await,
        }
    }

    /// How it ended and the end of its standard error, if it has ended.
    pub(super) async fn exit_report(&self) -> Option<String> {
        let (tree, stderr) = self.0.as_ref()?;
        let status = timeout(GRACE, tree.exit()).await.ok()?;
        let _ = timeout(GRACE, stderr.closed()).await;
        let printed = stderr.text();
        Some(format!("it ended ({status}){}{printed}", if printed.is_empty() { "" } else { ": " }))
    }
}

/// Shakes hands with the server. What this starts ends with `ctx`.
pub(super) async fn open(
    ctx: &Ctx,
    settings: &Settings,
    client: Client,
    program: &mut Program,
) -> Result<Session, Fault> {
    if let Some(folder) = &settings.project {
        trusted::check(ctx, folder).await?;
    }
    match &settings.server.transport {
        Transport::Stdio { command, args, env } => {
            let mut command = Command::new(command, &settings.cwd).args(args).interactive().local();
            command.env.extend(env.iter().map(|(name, value)| (name.clone(), value.into())));
            let child = ctx.await_service::<dyn Subprocess>().await?.spawn(command).await?;
            let tree: Arc<dyn ProcessTree> = child.tree.into();
            let (stderr, reading) = Tail::of(child.stderr);
            *program = Program(Some((tree.clone(), stderr)));
            ctx.defer(async move { tree.terminate(GRACE).await });
            ctx.detach(reading);
            let pipes = AsyncRwTransport::new_client(child.stdout, child.stdin.ok_or("it has no standard input")?);
            client.serve(pipes.with_max_line_length(MAX_MESSAGE_BYTES)).await.map_err(root_cause)
        }
        Transport::Http { url, headers } => {
            let address = Url::parse(url).map_err(|why| format!("bad url: {why}"))?;
            let http = http_client(&address, &*ctx.service::<Host>()?).await?;
            let transport = StreamableHttpClientTransport::with_client(http, http_config(url, headers)?);
            client.serve(transport).await.map_err(root_cause)
        }
        _ => Err("its transport is not supported".into()),
    }
}

/// The failure without the names of the library's types.
fn root_cause(error: ClientInitializeError) -> Fault {
    match error {
        ClientInitializeError::TransportError { error, .. } => error.error,
        error => error.into(),
    }
}

fn http_config(url: &str, headers: &BTreeMap<String, String>) -> Result<StreamableHttpClientTransportConfig, Fault> {
    let mut config = StreamableHttpClientTransportConfig::with_uri(url).max_concurrent_requests(256);
    config.max_sse_event_size = MAX_MESSAGE_BYTES;
    config.max_json_response_size = MAX_MESSAGE_BYTES;
    for (name, value) in headers {
        let invalid = || format!("the header `{name}` has a character that HTTP does not allow");
        let mut value = HeaderValue::from_str(value.trim()).map_err(|_| invalid())?;
        value.set_sensitive(true);
        config.custom_headers.insert(HeaderName::try_from(name).map_err(|_| invalid())?, value);
    }
    Ok(config)
}

async fn http_client(url: &Url, host: &Host) -> Result<reqwest::Client, Fault> {
    let connector = match url.scheme() {
        "https" => Connector::new(url, &host.env, &Certificates::default()).await?,
        "http" => Connector::direct(url).await?,
        _ => return Err("its url must start with http:// or https://".into()),
    };
    Ok(connector.client().redirect(same_origin_only(url)).connect_timeout(Duration::from_secs(15)).build()?)
}

/// Servers often redirect `/mcp` to `/mcp/`. Any further would carry the headers to another host.
fn same_origin_only(url: &Url) -> reqwest::redirect::Policy {
    let origin = url.origin();
    reqwest::redirect::Policy::custom(move |attempt| {
        if attempt.url().origin() == origin && attempt.previous().len() < 4 { attempt.follow() } else { attempt.stop() }
    })
}

/// `text` without whatever in the settings may be a key.
pub(super) fn redact(mut text: String, transport: &Transport) -> String {
    let secrets: Vec<&str> = match transport {
        Transport::Stdio { env, .. } => env.values().map(String::as_str).collect(),
        Transport::Http { url, headers } => {
            let past_the_host = url.splitn(4, '/').nth(3);
            headers.values().flat_map(|value| value.split_whitespace()).chain(past_the_host).collect()
        }
        _ => Vec::new(),
    };
    // A shorter value is too likely to occur by chance.
    for secret in secrets.into_iter().filter(|secret| secret.len() >= 8) {
        text = text.replace(secret, "…");
    }
    text
}
