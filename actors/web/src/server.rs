//! The plugin: its settings, its arguments, and the life of the server.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, TcpListener};
use std::num::NonZeroUsize;

use actix_web::middleware::{DefaultHeaders, from_fn};
use actix_web::{HttpServer, web};
use clap::Parser;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_client::{Stop, provide_app, signalled};
use troupe_kernel::{Ctx, Fault, Plugin};
use troupe_messages::host::Host;

use crate::access::{self, Access};
use crate::attach::{self, Unfinished};
use crate::backend::Backend;
use crate::{api, page};

const PORT: u16 = 3080;
const BODY_LIMIT: usize = 8 << 20;
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                                       connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// Serves the web app and its HTTP API.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct WebServer {
    /// The address to listen on. Default: 127.0.0.1.
    host: Option<String>,
    /// Default: 3080. With 0 the system picks one.
    port: Option<u16>,
    /// More names by which browsers may reach it, such as a proxy's.
    trusted_hosts: Vec<String>,
    /// Whether to open the page in a browser. Default: true.
    open_browser: Option<bool>,
    /// Whose unfinished work goes on at start. Default: `own`.
    continue_unfinished: Unfinished,
    /// The largest body of a request. Default: 8 MiB.
    max_body_bytes: Option<NonZeroUsize>,
}

/// Serve the web app and its HTTP API, and print the link that opens it
#[derive(Parser)]
#[command(name = "troupe web", no_binary_name = true, bin_name = "troupe web")]
struct Arguments {
    /// The port to listen on; 0 picks a free one [default: 3080]
    #[arg(long)]
    port: Option<u16>,
    /// The address to listen on [default: 127.0.0.1]
    #[arg(long, value_name = "ADDRESS")]
    host: Option<String>,
    /// One more name by which browsers may reach the server (repeatable)
    #[arg(long, value_name = "NAME")]
    trusted_host: Vec<String>,
    /// Do not open a browser
    #[arg(long)]
    no_open: bool,
}

impl Plugin for WebServer {
    const NAME: &'static str = "host-webserver";

    // It injects nothing, so that open pages outlive the restart of any service.
    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        provide_app(&ctx, |ctx, arguments, stop| async move {
            match Arguments::try_parse_from(arguments) {
                Ok(arguments) => self.with(arguments).serve(ctx, stop).await,
                Err(error) => {
                    let _ = error.print();
                    Ok(error.use_stderr().into())
                }
            }
        })
    }
}

impl WebServer {
    fn with(mut self, arguments: Arguments) -> Self {
        self.host = arguments.host.or(self.host);
        self.port = arguments.port.or(self.port);
        self.trusted_hosts.extend(arguments.trusted_host);
        self.open_browser = if arguments.no_open { Some(false) } else { self.open_browser };
        self
    }

    async fn serve(self, ctx: Ctx, stop: Stop) -> Result<u8, Fault> {
        let host = self.host.as_deref().unwrap_or("127.0.0.1");
        let port = self.port.unwrap_or(PORT);
        let listener = TcpListener::bind((host, port))
            .map_err(|error| format!("cannot listen on {host}:{port}: {error}; choose another with --port"))?;
        let mut address = listener.local_addr()?;
        if !address.ip().is_loopback() {
            tracing::warn!("other machines can reach {address}, and the token travels to it unencrypted");
        }
        let folder = ctx.service::<Host>()?.home.join("web");
        let access = Access::load(&folder, address, &self.trusted_hosts)
            .map_err(|error| format!("cannot keep the token in {}: {error}", folder.display()))?;
        if address.ip().is_unspecified() {
            address.set_ip(IpAddr::V4(Ipv4Addr::LOCALHOST));
        }
        let link = format!("http://{address}/?token={}", access.token());

        let backend = web::Data::new(Backend::start(&ctx));
        let client = backend.client.clone();
        let access = web::Data::new(access);
        let body_limit = self.max_body_bytes.map_or(BODY_LIMIT, usize::from);
        let server = HttpServer::new(move || {
            let headers = DefaultHeaders::new()
                .add(("content-security-policy", CONTENT_SECURITY_POLICY))
                .add(("x-content-type-options", "nosniff"))
                .add(("referrer-policy", "no-referrer"))
                .add(("cross-origin-opener-policy", "same-origin"))
                .add(("cross-origin-resource-policy", "same-origin"))
                .add(("cache-control", "no-store"));
            actix_web::App::new()
                .app_data(backend.clone())
                .app_data(access.clone())
                .wrap(from_fn(access::guard))
                .wrap(headers)
                .configure(|routes| api::routes(routes, body_limit))
                .configure(page::routes)
        });
        // Without half-closed connections, a stream ends as soon as its reader has gone.
        let server = server.workers(1).disable_signals().tcp_nodelay(true).h1_allow_half_closed(false);
        let mut server = server.listen(listener)?.run();

        let _ = writeln!(std::io::stdout(), "troupe web: {link}");
        if self.open_browser != Some(false) {
            tokio::task::spawn_blocking(move || {
                if let Err(error) = page::open_in_browser(&folder, &link) {
                    tracing::warn!("no browser could be opened ({error}); open the link yourself");
                }
            });
        }
        ctx.detach(attach::continue_unfinished(client, self.continue_unfinished));
        let signal = tokio::select! {
            ended = &mut server => return Err(ended.err().map_or("the server stopped".into(), Fault::from)),
            signal = stop => signal,
        };
        // Streams never end by themselves, and all that was acknowledged is on disk.
        tokio::join!(server.handle().stop(false), server).1?;
        Ok(signalled(signal))
    }
}
