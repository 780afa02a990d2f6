//! A response that a provider has accepted, read as a reply's chunks.

use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::Response;
use tokio::time::{Instant, timeout, timeout_at};
use troupe_messages::llm::{Chunk, Chunks, Failure, Price, code};

use super::credentials::{Key, redact};
use super::gather::gather;
use super::model::Model;
use super::network::{Lease, root_cause};
use super::settings::Timeouts;
use crate::wire::Decoder;

/// How long the end of the body may lag the end of the reply. Reading it keeps the connection usable.
const LINGER: Duration = Duration::from_millis(50);

pub(super) fn read(response: Response, lease: Lease, decoder: Decoder, key: Option<Key>, model: &Model) -> Chunks {
    let reader = Box::new(Reader {
        body: Some((gather(response.bytes_stream().map_ok(Vec::from)), lease)),
        decoder,
        timeouts: model.timeouts(),
        last_bytes: Instant::now(),
        last_content: Instant::now(),
        key,
        tiered: model.facts().price.filter(|price| price.long_prompt.is_some()),
    });
    stream::unfold(reader, |mut reader| async move { Some((reader.next().await?, reader)) }).boxed()
}

struct Reader {
    body: Option<(BoxStream<'static, reqwest::Result<Vec<u8>>>, Lease)>,
    decoder: Decoder,
    timeouts: Timeouts,
    last_bytes: Instant,
    last_content: Instant,
    key: Option<Key>,
    /// The model's price, if it depends on the prompt's length. Such a cost cannot be worked out from sums later.
    tiered: Option<Price>,
}

impl Reader {
    async fn next(&mut self) -> Option<Result<Chunk, Failure>> {
        loop {
            if let Some(item) = self.decoder.pop() {
                self.last_content = self.last_bytes;
                return Some(self.redact_and_price(item));
            }
            let (body, _) = self.body.as_mut()?;
            let silent_at = self.last_bytes + self.timeouts.idle;
            let stuck_at = self.last_content + self.timeouts.progress;
            match timeout_at(silent_at.min(stuck_at), body.next()).await {
                Ok(Some(Ok(bytes))) => {
                    self.last_bytes = Instant::now();
                    self.decoder.feed(&bytes);
                    if !self.decoder.has_ended() {
                        continue;
                    }
                    let _ = timeout(LINGER, body.count()).await;
                }
                Ok(None) => self.decoder.end(None),
                Ok(Some(Err(error))) => {
                    let message = format!("the connection broke during the reply: {}", root_cause(&error));
                    self.decoder.end(Some(Failure::new(code::TRANSPORT, message)));
                }
                Err(_) if silent_at <= stuck_at => self.decoder.end(Some(self.timeouts.idle_failure())),
                Err(_) => self.decoder.end(Some(self.timeouts.progress_failure())),
            }
            self.body = None;
        }
    }

    fn redact_and_price(&self, mut item: Result<Chunk, Failure>) -> Result<Chunk, Failure> {
        match (&mut item, &self.tiered) {
            (Err(failure), _) => failure.message = redact(&failure.message, self.key.as_ref()),
            (Ok(Chunk::Usage { usage }), Some(price)) if usage.nano_dollars.is_none() => {
                *usage = usage.costing(price.for_prompt(usage.prompt_tokens()).of(usage));
            }
            _ => {}
        }
        item
    }
}
