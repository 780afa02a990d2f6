//! Server-sent events. Each stream is pulled by its reader, so a slow one holds up nobody and queues nothing.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use actix_web::web::{self, Bytes};
use actix_web::{HttpRequest, HttpResponse};
use futures::stream::{self, LocalBoxStream, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::sleep;
use troupe_messages::ids::{Seq, SessionId};
use troupe_messages::records::AssistantChunk;

use super::work::pending_asks;
use super::{Id, Shared};
use crate::error::{Problem, Result};
use crate::tail::Tail;
use crate::view::Conversation;

const HEARTBEAT: Duration = Duration::from_secs(10);
/// The least time between two updates of the conversation, and between two of anything else.
const UPDATE_INTERVAL: Duration = Duration::from_millis(50);
const CHANGE_INTERVAL: Duration = Duration::from_millis(250);
/// How often a page looks again at a store that other machines write to.
const REFRESH: Duration = Duration::from_secs(2);
const SHOWN: usize = 200;

type Frames = LocalBoxStream<'static, Result<String>>;

#[derive(Deserialize)]
pub(super) struct Resumed {
    #[serde(default)]
    from: Seq,
}

#[derive(Deserialize)]
pub(super) struct Watched {
    session: Option<SessionId>,
    #[serde(default)]
    from: Seq,
    last: Option<usize>,
}

/// A session's raw events.
pub(super) async fn events(
    backend: Shared,
    id: Id,
    at: web::Query<Resumed>,
    request: HttpRequest,
) -> Result<HttpResponse> {
    backend.client.header(&id).await?;
    let seen = request.headers().get("last-event-id").and_then(|seq| seq.to_str().ok()?.parse::<Seq>().ok());
    let tail = Tail::new(backend.into_inner(), id.into_inner(), seen.map_or(at.from, |seq| seq.saturating_add(1)));
    let batches = stream::try_unfold(tail, |mut tail| async move {
        let mut frames = String::new();
        for event in tail.next().await? {
            // A crash may lose the newest chunks and reuse their seqs, so a chunk is no place to resume from.
            if !event.is::<AssistantChunk>() {
                frames += &format!("id: {}\n", event.seq);
            }
            frames += &frame("event", &event)?;
        }
        Ok(Some((frames, tail)))
    });
    Ok(respond([batches.boxed_local()]))
}

/// All that a page needs, on one connection: browsers allow only six to a host.
pub(super) async fn watch(backend: Shared, watched: web::Query<Watched>) -> Result<HttpResponse> {
    let Watched { session, from, last } = watched.into_inner();
    let asker = backend.clone();
    let asks = changes(backend.asks.clone(), UPDATE_INTERVAL).then(move |()| {
        let backend = asker.clone();
        async move { frame("asks", &pending_asks(backend).await?) }
    });
    let changed = changes(backend.changed.clone(), CHANGE_INTERVAL).map(|()| frame("changed", &json!({})));
    let mut parts = vec![asks.boxed_local(), changed.boxed_local()];
    if backend.client.is_store_shared() {
        parts.push(stream::repeat(()).then(|()| sleep(REFRESH)).map(|()| frame("changed", &json!({}))).boxed_local());
    }
    if let Some(id) = session {
        backend.client.header(&id).await?;
        let conversation = Conversation::new(from, last.unwrap_or(SHOWN));
        parts.push(updates(backend, id, conversation));
    }
    Ok(respond(parts))
}

fn updates(backend: Shared, id: SessionId, conversation: Conversation) -> Frames {
    let start = (Tail::new(backend.clone().into_inner(), id, 0), conversation, Duration::ZERO);
    let updates = stream::try_unfold(start, move |(mut tail, mut conversation, pause)| {
        let backend = backend.clone();
        async move {
            sleep(pause).await;
            let events = tail.next().await?;
            let began = Instant::now();
            let render = move || (conversation.advance(&events, &backend.markdown), conversation);
            let (update, conversation) = web::block(render).await?;
            // A reply is rendered whole each time, so a long one is rendered less often.
            let pause = (began.elapsed() * 4).clamp(UPDATE_INTERVAL, 10 * UPDATE_INTERVAL);
            Ok(Some((frame("conversation", &update)?, (tail, conversation, pause))))
        }
    });
    updates.boxed_local()
}

/// One item now, and one after each change, at least `gap` apart.
fn changes<T: 'static>(mut watched: watch::Receiver<T>, gap: Duration) -> impl futures::Stream<Item = ()> {
    watched.mark_changed();
    stream::unfold((watched, Duration::ZERO), move |(mut watched, pause)| async move {
        sleep(pause).await;
        watched.changed().await.ok()?;
        Some(((), (watched, gap)))
    })
}

fn frame(name: &str, data: &impl Serialize) -> Result<String> {
    // JSON escapes the line breaks in strings. Any others are an imported log's spacing.
    let data = serde_json::to_string(data).map_err(Problem::internal)?.replace(['\r', '\n'], " ");
    Ok(format!("event: {name}\ndata: {data}\n\n"))
}

/// Merges the parts with a heartbeat. The first failure is the last frame.
fn respond(parts: impl IntoIterator<Item = Frames>) -> HttpResponse {
    let beats = stream::unfold(Duration::ZERO, |pause| async move {
        sleep(pause).await;
        Some((Ok(": alive\n\n".to_owned()), HEARTBEAT))
    });
    let all = stream::select_all(parts.into_iter().chain([beats.boxed_local()]));
    let frames = stream::unfold(Some(all), |all| async move {
        let mut all = all?;
        match all.next().await? {
            Ok(frames) => Some((frames, Some(all))),
            Err(problem) => Some((frame("failure", &problem.body()).ok()?, None)),
        }
    });
    let bytes = frames.filter(|frames| std::future::ready(!frames.is_empty())).map(Bytes::from);
    let mut response = HttpResponse::Ok();
    response.content_type("text/event-stream").insert_header(("x-accel-buffering", "no"));
    response.streaming(bytes.map(Ok::<_, Infallible>))
}
