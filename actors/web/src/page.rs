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
    let page_key = access.swap(&request).map_or("", |(cookie, page_key)| {
        response.insert_header((SET_COOKIE, cookie));
        page_key
    });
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

/// What a person sees who opens the page without the token. Even the style sheets are closed to them.
pub(crate) fn refusal(problem: &Problem) -> HttpResponse {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head { meta name="color-scheme" content="light dark"; title { "troupe is locked" } }
            body { main { h1 { "troupe is locked" } p { "To get in, " (problem) "." } } }
        }
    };
    HttpResponse::build(problem.status_code()).insert_header(ContentType::html()).body(page.into_string())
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
