//! The JSON API, as docs/http-api.md describes it. The page uses nothing else.

mod inspect;
mod sessions;
mod setup;
mod streams;
mod work;

use actix_web::error::JsonPayloadError;
use actix_web::http::StatusCode;
use actix_web::web::{self, delete, get, patch, post, put};
use serde_json::{Value, json};
use troupe_messages::ids::SessionId;

use crate::backend::Backend;
use crate::error::{Problem, Result};

type Shared = web::Data<Backend>;
type Id = web::Path<SessionId>;
type Answer = Result<web::Json<Value>>;

pub(crate) fn routes(routes: &mut web::ServiceConfig, body_limit: usize) {
    let session = web::scope("/api/sessions/{id}")
        .route("", get().to(sessions::show))
        .route("", patch().to(sessions::rename))
        .route("", delete().to(sessions::remove))
        .route("/fork", post().to(sessions::fork))
        .route("/export", get().to(inspect::export))
        .route("/events", get().to(inspect::events))
        .route("/requests/{seq}", get().to(inspect::request))
        .route("/agents", get().to(inspect::agents))
        .route("/stream", get().to(streams::events))
        .route("/messages", post().to(work::send))
        .route("/cancel", post().to(work::cancel))
        .route("/continue", post().to(work::resume))
        .route("/commands", get().to(work::commands))
        .route("/commands", post().to(work::command))
        .route("/workflows", get().to(inspect::workflows))
        .route("/workflows", post().to(work::workflow));
    routes
        .app_data(web::JsonConfig::default().limit(body_limit).error_handler(|error, _| unreadable(error).into()))
        .app_data(web::QueryConfig::default().error_handler(|error, _| Problem::invalid(error).into()))
        .app_data(web::PathConfig::default().error_handler(|error, _| Problem::invalid(error).into()))
        .route("/health", get().to(inspect::health))
        .route("/metrics", get().to(inspect::metrics))
        .route("/api/setup", get().to(setup::choices))
        .route("/api/keys/{provider}", put().to(setup::store_key))
        .route("/api/directories", get().to(setup::directories))
        .route("/api/actors", get().to(inspect::actors))
        .route("/api/asks", get().to(work::asks))
        .route("/api/asks/{id}", post().to(work::answer))
        .route("/api/watch", get().to(streams::watch))
        .route("/api/sessions", get().to(sessions::list))
        .route("/api/sessions", post().to(sessions::create))
        .service(session);
}

fn unreadable(error: JsonPayloadError) -> Problem {
    match error {
        JsonPayloadError::Overflow { limit } | JsonPayloadError::OverflowKnownLength { limit, .. } => {
            let message = format!("a request may have at most {limit} bytes; put long text in a file");
            Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "TOO_LARGE", message)
        }
        JsonPayloadError::ContentType => Problem::invalid("send JSON, with `Content-Type: application/json`"),
        other => Problem::invalid(other),
    }
}

fn answer(value: Value) -> Answer {
    Ok(web::Json(value))
}

fn done() -> Answer {
    answer(json!({}))
}
