//! A response that a provider has accepted, read as a reply's chunks.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use reqwest::Response;
use tokio::time::{Instant, Sleep, sleep};
use troupe_messages::llm::{Chunk, Failure, Price, code};

use super::credentials::{Key, redact};
use super::gather::gather;
use super::network::{Lease, root_cause};
use crate::wire::Decoder;

/// How long the end of the body may lag the end of the reply. Reading it keeps the connection usable.
const LINGER: Duration = Duration::from_millis(50);

/// Idle time is reset by any byte, and the time without progress only by content.
struct Watchdog {
    /// Set for the earliest that either can run out, and moved only when it fires.
    timer: Pin<Box<Sleep>>,
    idle: Duration,
    progress: Duration,
    heard: Instant,
    progressed: Instant,
}

impl Watchdog {
    fn poll_expired(&mut self, task: &mut Context<'_>) -> Poll<Failure> {
        loop {
            ready!(self.timer.poll_unpin(task));
            let (now, silent_at, stuck_at) = (Instant::now(), self.heard + self.idle, self.progressed + self.progress);
            if now >= silent_at {
                return Poll::Ready(silent(self.idle));
            } else if now >= stuck_at {
                let message = format!("the provider sent no content for {:?} (streamProgressTimeoutMs)", self.progress);
                return Poll::Ready(Failure::new(code::TIMEOUT, message));
            }
            self.timer.as_mut().reset(silent_at.min(stuck_at));
        }
    }
}

pub(super) struct Reading {
    body: Option<(BoxStream<'static, reqwest::Result<Vec<u8>>>, Lease)>,
    decoder: Decoder,
    watchdog: Watchdog,
    /// The reply is whole, and the timer now bounds the wait for the end of the body.
    lingering: bool,
    key: Option<Arc<Key>>,
    /// The model's price, if it depends on the prompt's length. Such a cost cannot be worked out from sums later.
    tiered: Option<Box<Price>>,
}

impl Stream for Reading {
    type Item = Result<Chunk, Failure>;

    fn poll_next(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = &mut *self;
        loop {
            if this.lingering {
                ready!(this.poll_linger(task));
            }
            if let Some(item) = this.decoder.pop() {
                this.watchdog.progressed = this.watchdog.heard;
                return Poll::Ready(Some(this.review(item)));
            }
            let Some((body, _)) = &mut this.body else { return Poll::Ready(None) };
            let cause = match body.poll_next_unpin(task) {
                Poll::Ready(Some(Ok(bytes))) => {
                    this.watchdog.heard = Instant::now();
                    this.decoder.feed(&bytes);
                    if this.decoder.has_ended() {
                        this.lingering = true;
                        this.watchdog.timer.as_mut().reset(this.watchdog.heard + LINGER);
                    }
                    continue;
                }
                Poll::Ready(Some(Err(error))) => Some(Failure::new(
                    code::TRANSPORT,
                    format!("the connection broke during the reply: {}", root_cause(&error)),
                )),
                Poll::Ready(None) => None,
                Poll::Pending => Some(ready!(this.watchdog.poll_expired(task))),
            };
            this.decoder.end(cause);
            this.body = None;
        }
    }
}

impl Reading {
    pub(super) fn new(
        response: Response,
        lease: Lease,
        decoder: Decoder,
        (idle, progress): (Duration, Duration),
        key: Option<Arc<Key>>,
        price: Option<Price>,
    ) -> Self {
        let (timer, now) = (Box::pin(sleep(idle.min(progress))), Instant::now());
        Self {
            body: Some((gather(response.bytes_stream()), lease)),
            decoder,
            watchdog: Watchdog { timer, idle, progress, heard: now, progressed: now },
            lingering: false,
            key,
            tiered: price.filter(|price| price.long_prompt.is_some()).map(Box::new),
        }
    }

    fn poll_linger(&mut self, task: &mut Context<'_>) -> Poll<()> {
        while let Some((body, _)) = &mut self.body {
            match body.poll_next_unpin(task) {
                Poll::Ready(Some(Ok(_))) => continue,
                Poll::Ready(_) => {}
                Poll::Pending => ready!(self.watchdog.timer.poll_unpin(task)),
            }
            self.body = None;
        }
        Poll::Ready(())
    }

    fn review(&self, mut item: Result<Chunk, Failure>) -> Result<Chunk, Failure> {
        match (&mut item, &self.tiered) {
            (Err(failure), _) => failure.message = redact(&failure.message, self.key.as_deref()),
            (Ok(Chunk::Usage { usage }), Some(price)) if usage.nano_dollars.is_none() => {
                *usage = usage.costing(price.for_prompt(usage.prompt_tokens()).of(usage));
            }
            _ => {}
        }
        item
    }
}

pub(super) fn silent(idle: Duration) -> Failure {
    Failure::new(code::TIMEOUT, format!("the provider sent nothing for {idle:?} (streamIdleTimeoutMs)"))
}
