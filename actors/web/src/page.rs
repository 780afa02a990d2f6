//! The page and its assets, which are built into the binary.

use std::io;
use std::path::Path;

use actix_web::http::header::{ContentType, SET_COOKIE};
use actix_web::{HttpRequest, HttpResponse, ResponseError, web};
use maud::{DOCTYPE, html};

use crate::access::{Access, write_private};
use crate::error::{Problem, Result};

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../assets/", $name)))),*] };
}

const INDEX: &str = include_str!("../assets/index.html");
const ASSETS: &[(&str, &str)] = embed![
    "agents.js",
    "api.js",
    "asks.js",
    "base.css",
    "composer.js",
    "conversation.css",
    "conversation.js",
    "dom.js",
    "format.js",
    "icon.svg",
    "layout.css",
    "main.js",
    "session.js",
    "settings.js",
    "sidebar.js",
    "start.js",
    "system.js",
    "timeline.js",
    "trajectory.js",
    "views.css",
];

pub(crate) fn routes(routes: &mut web::ServiceConfig) {
    routes.route("/", web::get().to(index)).route("/assets/{name}", web::get().to(asset));
    routes.default_service(web::to(|| async { Problem::not_found("there is no such route").error_response() }));
}

/// The link is answered with the page and not a redirect, which would lose a strict cookie if the
/// link was followed from another site.
async fn index(access: web::Data<Access>, request: HttpRequest) -> HttpResponse {
    let mut response = HttpResponse::Ok();
    let mut page_key = "";
    if let Some(secrets) = access.exchange_link(&request) {
        response.insert_header((SET_COOKIE, secrets.set_cookie));
        page_key = secrets.page_key;
    }
    response.insert_header(ContentType::html()).body(INDEX.replace("{page-key}", page_key))
}

async fn asset(name: web::Path<String>) -> Result<HttpResponse> {
    let found = ASSETS.iter().find(|(asset, _)| *asset == *name);
    let (name, text) = found.ok_or_else(|| Problem::not_found("there is no such asset"))?;
    let kind = match name.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Ok(HttpResponse::Ok().content_type(kind).body(*text))
}

/// Opens a private file that forwards to `link`, since any process can read a browser's arguments. It blocks.
pub(crate) fn open_in_browser(folder: &Path, link: &str) -> io::Result<()> {
    let page = html! {
        (DOCTYPE)
        meta http-equiv="refresh" content={ "0;url=" (link) };
        title { "troupe" }
        a href=(link) { "Open troupe" }
    };
    write_private(folder, "open.html", &page.into_string())?;
    open::that_detached(folder.join("open.html"))
}
