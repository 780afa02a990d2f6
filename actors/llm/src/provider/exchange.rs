//! One HTTP request to a provider, and its streamed response.

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime};

use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use reqwest::header::HeaderMap;
use reqwest::{Response, StatusCode};
use rustix::io::Errno;
use tokio::time::{Instant, Sleep, sleep, timeout};
use troupe_messages::llm::{CallConfig, Chunk, Chunks, Failure, code};

use super::credentials::Key;
use super::endpoint::Endpoint;
use super::network::Lease;
use crate::wire::{Decoder, Dialect, Prompt, Vendor, errors};

const LARGEST_ERROR: usize = 64 << 10;
const ERROR_TIMEOUT: Duration = Duration::from_secs(10);
/// With less room than this for output, compacting serves better than a lower cap.
const SMALLEST_CAP: u64 = 4096;
/// How long the end of the body may lag the end of the reply. Reading it keeps the connection usable.
const LINGER: Duration = Duration::from_millis(50);
const BYTES_PER_TOKEN: u64 = 4;

/// Sends the request, and gives the reply once the provider has accepted it.
pub(super) async fn open(
    endpoint: Arc<Endpoint>,
    dialect: Dialect,
    mut config: CallConfig,
    prompt: Prompt,
) -> Result<Chunks, Failure> {
    let key = endpoint.key().await?;
    let lease = endpoint.network().await?.lease().await?;
    let post = Post { endpoint: &endpoint, lease: &lease, key: key.as_deref(), dialect, prompt: &prompt };
    let mut answer = post.send(&config).await;
    if let Some(cap) = answer.as_ref().err().and_then(|failure| post.lower_cap(failure, &config)) {
        config.max_tokens = Some(cap);
        answer = post.send(&config).await;
    }
    let body = super::gather::gather(answer?.bytes_stream());
    let ((idle, progress), now) = (endpoint.timeouts(), Instant::now());
    let watchdog = Watchdog { timer: Box::pin(sleep(idle.min(progress))), idle, progress, heard: now, progressed: now };
    let least_input = (dialect.vendor == Vendor::Ollama).then(|| prompt.size() as u64 / (2 * BYTES_PER_TOKEN));
    let decoder = dialect.decoder(&config, prompt);
    Ok(Reading { body: Some((body, lease)), decoder, watchdog, lingering: false, endpoint, key, least_input }.boxed())
}

struct Post<'a> {
    endpoint: &'a Endpoint,
    lease: &'a Lease,
    key: Option<&'a Key>,
    dialect: Dialect,
    prompt: &'a Prompt,
}

impl Post<'_> {
    async fn send(&self, config: &CallConfig) -> Result<Response, Failure> {
        let (url, network, (idle, _)) =
            (self.endpoint.url()?, self.endpoint.network().await?, self.endpoint.timeouts());
        let sending = async {
            loop {
                let request = self.lease.client.post(url.clone()).headers(self.endpoint.headers(self.key));
                match request.body(reqwest::Body::wrap(self.dialect.body(config, self.prompt))).send().await {
                    // Nothing tells when other code closes a file, so this looks again.
                    Err(error) if out_of_descriptors(&error) => {
                        sleep(Duration::from_millis(fastrand::u64(50..250))).await
                    }
                    sent => break sent,
                }
            }
        };
        let response = timeout(idle, sending).await.map_err(|_| silent(idle))?.map_err(|error| {
            let (origin, cause) = (url.origin().ascii_serialization(), root_cause(&error));
            match (error.is_connect(), network.was_reached()) {
                (true, true) => Failure::new(crate::code::UNREACHABLE, format!("cannot connect to {origin}: {cause}")),
                (true, false) => {
                    let setting = self.endpoint.url_setting();
                    Failure::new(
                        code::TRANSPORT,
                        format!("cannot connect to {origin}: {cause}; check the network and {setting}"),
                    )
                }
                (false, _) => Failure::new(code::TRANSPORT, format!("the request to {origin} failed: {cause}")),
            }
        })?;
        network.answered(&response);
        if response.status().is_success() { Ok(response) } else { Err(self.refusal(response).await) }
    }

    async fn refusal(&self, mut response: Response) -> Failure {
        let mut body = Vec::new();
        let read = async {
            while body.len() < LARGEST_ERROR
                && let Ok(Some(bytes)) = response.chunk().await
            {
                body.extend_from_slice(&bytes);
            }
        };
        let _ = timeout(ERROR_TIMEOUT, read).await;
        let (status, headers) = (response.status(), response.headers());
        let mut failure = errors::classify(Some(status.as_u16()), &redact(&String::from_utf8_lossy(&body), self.key));
        failure.retry_after = retry_after(headers).or(failure.retry_after);
        match (headers.get("x-should-retry").map(|value| value.as_bytes()), failure.code.as_str()) {
            (Some(b"true"), code::INVALID_REQUEST) => code::SERVER.clone_into(&mut failure.code),
            (Some(b"false"), code::SERVER) => code::INVALID_REQUEST.clone_into(&mut failure.code),
            _ => {}
        }
        let advice = match (failure.code.as_str(), self.key) {
            (code::AUTH, Some(key)) => format!("check the key from {}", key.source),
            (code::AUTH, None) => {
                format!("no key was sent; set {}", self.endpoint.key_name().as_deref().unwrap_or("apiKeyEnv"))
            }
            (code::QUOTA, _) => format!("check the balance and limits of the {} account", self.endpoint.name),
            _ if status == StatusCode::NOT_FOUND || status.is_redirection() => {
                format!("check the model's name and {}", self.endpoint.url_setting())
            }
            _ => return failure,
        };
        if failure.code == code::AUTH {
            self.endpoint.forget_key();
        }
        failure.message = format!("{} ({advice})", failure.message);
        failure
    }

    /// A smaller output cap, if the prompt fits the window and only the two together do not.
    fn lower_cap(&self, failure: &Failure, config: &CallConfig) -> Option<u64> {
        let cap = config.max_tokens.filter(|_| failure.code == code::CONTEXT_WINDOW_EXCEEDED)?;
        let room = errors::room_for_output(&failure.message, cap).or_else(|| {
            // Without the provider's figures the prompt's size is a guess, so take only half of the room.
            let room = self
                .endpoint
                .context_window(&config.model)?
                .checked_sub(self.prompt.size() as u64 / BYTES_PER_TOKEN)?;
            (room < cap).then_some(room / 2)
        })?;
        (SMALLEST_CAP..cap).contains(&room).then_some(room)
    }
}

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

struct Reading {
    body: Option<(BoxStream<'static, reqwest::Result<Vec<u8>>>, Lease)>,
    decoder: Decoder,
    watchdog: Watchdog,
    /// The reply is whole, and the timer now bounds the wait for the end of the body.
    lingering: bool,
    endpoint: Arc<Endpoint>,
    key: Option<Arc<Key>>,
    /// For a server that silently drops messages: an input count below this means that it has.
    least_input: Option<u64>,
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
        match &mut item {
            Err(failure) => failure.message = redact(&failure.message, self.key.as_deref()),
            Ok(Chunk::Usage { usage }) => {
                let read = usage.total_tokens.saturating_sub(usage.output_tokens);
                let cut = self.least_input.is_some_and(|least| (1..least).contains(&read));
                if cut && !self.endpoint.warned_of_truncation.swap(true, Ordering::Relaxed) {
                    tracing::warn!(
                        "Ollama read only {read} tokens and seems to drop messages; raise its OLLAMA_CONTEXT_LENGTH"
                    );
                }
            }
            Ok(_) => {}
        }
        item
    }
}

fn silent(idle: Duration) -> Failure {
    Failure::new(code::TIMEOUT, format!("the provider sent nothing for {idle:?} (streamIdleTimeoutMs)"))
}

/// Some servers quote the key that they refuse. A short one is a placeholder, and would match ordinary words.
fn redact(text: &str, key: Option<&Key>) -> String {
    key.filter(|key| key.secret.len() >= 8).map_or_else(|| text.to_owned(), |key| text.replace(&key.secret, "<key>"))
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    header("retry-after-ms").and_then(|millis| errors::wait(millis, 0.001)).or_else(|| {
        let value = header("retry-after")?;
        errors::wait(value, 1.0)
            .or_else(|| httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok())
    })
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |error| (*error).source())
}

/// The outermost message is left out, since it holds the whole URL and that may hold a secret.
fn root_cause(error: &reqwest::Error) -> String {
    causes(error).skip(1).last().map_or_else(|| "no cause was given".to_owned(), ToString::to_string)
}

fn out_of_descriptors(error: &reqwest::Error) -> bool {
    let mut numbers = causes(error).filter_map(|cause| Errno::from_io_error(cause.downcast_ref::<io::Error>()?));
    numbers.any(|number| number == Errno::MFILE || number == Errno::NFILE)
}
