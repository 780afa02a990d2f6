//! Who may use the server.
//!
//! A program shows the token. A browser swaps it for two secrets, and the API wants both. The cookie
//! alone would not do: browsers send it to every port of the host, so also to a server that an agent
//! has started. The page key stays in storage that belongs to our port alone.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use actix_web::body::BoxBody;
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::http::header::ContentType;
use actix_web::http::uri::{Authority, Uri};
use actix_web::http::{Method, StatusCode};
use actix_web::middleware::Next;
use actix_web::{HttpRequest, HttpResponse, ResponseError, web};
use maud::{DOCTYPE, html};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use serde::Deserialize;
use subtle::ConstantTimeEq;

use crate::error::{Problem, Result};

const TOKEN_BYTES: usize = 24;
/// A browser may drop a cookie without one when it closes, though it keeps the page key.
const COOKIE_SECONDS: u32 = 365 * 24 * 3600;

/// It has no `Debug`, so that it cannot reach a log by accident.
pub(crate) struct Access {
    token: String,
    /// As `name=value`. The name holds the port, so that two servers do not take each other's.
    cookie: String,
    page_key: String,
    address: IpAddr,
    trusted_hosts: Vec<String>,
}

pub(crate) struct BrowserSecrets<'a> {
    pub(crate) set_cookie: String,
    pub(crate) page_key: &'a str,
}

#[derive(Deserialize)]
struct Link {
    token: String,
}

impl Access {
    /// Reads the token from `folder`, or makes one there.
    pub(crate) fn load(folder: &Path, address: SocketAddr, trusted_hosts: &[String]) -> io::Result<Self> {
        let token = stored_token(folder)?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, token.as_bytes());
        let derive = |purpose: &str| hex(hmac::sign(&key, purpose.as_bytes()).as_ref());
        Ok(Self {
            cookie: format!("troupe-{}={}", address.port(), derive("cookie")),
            page_key: derive("page"),
            address: address.ip(),
            trusted_hosts: trusted_hosts.iter().map(|host| host.to_ascii_lowercase()).collect(),
            token,
        })
    }

    pub(crate) fn token(&self) -> &str {
        &self.token
    }

    /// The secrets for a request that came by the printed link.
    pub(crate) fn exchange_link(&self, request: &HttpRequest) -> Option<BrowserSecrets<'_>> {
        let link = web::Query::<Link>::from_query(request.query_string()).ok()?;
        let set_cookie = format!("{}; Path=/; Max-Age={COOKIE_SECONDS}; HttpOnly; SameSite=Strict", self.cookie);
        same(&link.token, &self.token).then_some(BrowserSecrets { set_cookie, page_key: &self.page_key })
    }

    fn admit(&self, request: &HttpRequest) -> Result<()> {
        let header = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
        let forbidden = |code, message| Problem::new(StatusCode::FORBIDDEN, code, message);
        let host = header("host").and_then(|host| host.parse().ok()).filter(|host| self.is_ours(host));
        let host =
            host.ok_or_else(|| forbidden("FOREIGN_HOST", "this host name is not trusted; see --trusted-host"))?;
        let is_own = |origin: Uri| origin.authority().is_some_and(|origin| *origin == host || self.trusts(origin));
        if header("origin").is_some_and(|origin| !origin.parse().is_ok_and(is_own)) {
            return Err(forbidden("FOREIGN_ORIGIN", "pages of other origins may not use this server"));
        }

        // As the router sees it: it decodes some escapes.
        let path = request.match_info().as_str();
        let bearer = header("authorization").and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let cookie = header("cookie").is_some_and(|all| all.split(';').any(|one| same(one.trim(), &self.cookie)));
        let is_static = request.method() == Method::GET && (path == "/" || path.starts_with("/assets/"));
        let admitted = path == "/health"
            || bearer.is_some_and(|(_, token)| same(token.trim(), &self.token))
            || (cookie && (is_static || header("x-troupe-page").is_some_and(|key| same(key, &self.page_key))))
            || (path == "/" && self.exchange_link(request).is_some());
        let advice = "open the link that `troupe web` printed, or send its token as `Authorization: Bearer <token>`";
        admitted.then_some(()).ok_or_else(|| Problem::new(StatusCode::UNAUTHORIZED, "UNAUTHORIZED", advice))
    }

    /// Any port will do, for a tunnel's sake. What matters is that no stranger's DNS name is let in.
    fn is_ours(&self, host: &Authority) -> bool {
        match host.host().trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() || ip == self.address || self.address.is_unspecified() => true,
            _ => host.host().eq_ignore_ascii_case("localhost") || self.trusts(host),
        }
    }

    fn trusts(&self, host: &Authority) -> bool {
        let names = [host.as_str(), host.host()].map(str::to_ascii_lowercase);
        self.trusted_hosts.iter().any(|trusted| names.contains(trusted))
    }
}

/// Stands before every route, known or not.
pub(crate) async fn guard(
    access: web::Data<Access>,
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> actix_web::Result<ServiceResponse> {
    match access.admit(request.request()) {
        Ok(()) => next.call(request).await,
        Err(problem) if request.path() == "/" => Ok(request.into_response(refusal(&problem))),
        Err(problem) => Ok(request.into_response(problem.error_response())),
    }
}

/// What a person sees who opens the page without the token. Even the style sheets are closed to them.
fn refusal(problem: &Problem) -> HttpResponse {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head { meta name="color-scheme" content="light dark"; title { "troupe is locked" } }
            body { main { h1 { "troupe is locked" } p { "To get in, " (problem) "." } } }
        }
    };
    HttpResponse::build(problem.status_code()).insert_header(ContentType::html()).body(page.into_string())
}

fn same(given: &str, secret: &str) -> bool {
    given.as_bytes().ct_eq(secret.as_bytes()).into()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The token outlives the process, so that an open page carries on after a restart. One that is too
/// short, or that other users could have read, is replaced.
fn stored_token(folder: &Path) -> io::Result<String> {
    let path = folder.join("token");
    let private = std::fs::metadata(&path).is_ok_and(|file| file.permissions().mode() & 0o077 == 0);
    let stored = std::fs::read_to_string(&path).unwrap_or_default();
    let stored = stored.trim();
    if private && stored.len() >= 32 && stored.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Ok(stored.to_owned());
    }
    let mut random = [0; TOKEN_BYTES];
    SystemRandom::new().fill(&mut random).map_err(|_| io::Error::other("the system gives no random numbers"))?;
    write_private(folder, "token", &format!("{}\n", hex(&random)))?;
    Ok(hex(&random))
}

/// Replaces a file with one of mode 600.
pub(crate) fn write_private(folder: &Path, name: &str, text: &str) -> io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(text.as_bytes())?;
    file.persist(folder.join(name)).map(drop).map_err(|error| error.error)
}
