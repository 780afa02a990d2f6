//! One request to a provider, up to its acceptance. A refusal that has a known cure is mended on the spot.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::StreamExt;
use reqwest::Response;
use tokio::time::{sleep, timeout};
use troupe_messages::llm::{Chunks, Failure, Request, code};

use super::credentials::Key;
use super::discovery::discover;
use super::endpoint::Endpoint;
use super::network::{Lease, out_of_descriptors, root_cause};
use super::reading::{Reading, silent};
use super::refusal;
use crate::wire::{Dialect, Prompt, Wire, errors};

/// With less room than this for output, compacting serves better than a lower cap.
const SMALLEST_CAP: u64 = 4096;
const BYTES_PER_TOKEN: u64 = 4;

/// Sends the request, and gives the reply once the provider has accepted it.
pub(super) async fn open(endpoint: Arc<Endpoint>, request: Request) -> Result<Chunks, Failure> {
    let (key, model) = (endpoint.key().await?, request.config.model.clone());
    if let Some(asking) = discover(&endpoint, &model) {
        asking.await;
    }
    // The user may now restart the server as the message says.
    refusal::check_tools(&endpoint, &request).inspect_err(|_| endpoint.answers.forget(&model))?;

    let lease = endpoint.network().await?.lease().await?;
    let dialect = endpoint.dialect(&model);
    let prompt = dialect.prompt(&request);
    let mut post = Post { endpoint: &endpoint, lease: &lease, key: key.as_deref(), request, dialect, prompt };
    let response = post.send_mending().await.map_err(|failure| post.give_up(failure))?;

    let decoder = post.dialect.decoder(&post.request.config, post.prompt);
    Ok(Reading::new(response, lease, decoder, endpoint.timeouts(&model), key, endpoint.facts(&model).price).boxed())
}

struct Post<'a> {
    endpoint: &'a Endpoint,
    lease: &'a Lease,
    key: Option<&'a Key>,
    request: Request,
    dialect: Dialect,
    prompt: Prompt,
}

impl Post<'_> {
    /// Each cure is tried once at most.
    async fn send_mending(&mut self) -> Result<Response, Failure> {
        let mut cures: Vec<fn(&mut Self, &Failure) -> bool> =
            vec![Self::leave_ollama_api, Self::start_afresh, Self::shorten_reply];
        loop {
            let failure = match self.send().await {
                Ok(response) => return Ok(response),
                Err(failure) => failure,
            };
            let Some(applied) = cures.iter().position(|cure| cure(self, &failure)) else { return Err(failure) };
            cures.swap_remove(applied);
        }
    }

    async fn send(&self) -> Result<Response, Failure> {
        let Self { endpoint, dialect, request: Request { config, .. }, .. } = self;
        let (url, network, (idle, _)) =
            (endpoint.url_for(dialect.wire)?, endpoint.network().await?, endpoint.timeouts(&config.model));
        let sending = async {
            loop {
                let request = self.lease.client.post(url.clone()).headers(endpoint.headers(self.key));
                let body = dialect.body(config, &self.prompt, endpoint.settings.extra_body(&config.model));
                match request.body(reqwest::Body::wrap(body)).send().await {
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
                    let setting = endpoint.url_setting();
                    Failure::new(
                        code::TRANSPORT,
                        format!("cannot connect to {origin}: {cause}; check the network and {setting}"),
                    )
                }
                (false, _) => Failure::new(code::TRANSPORT, format!("the request to {origin} failed: {cause}")),
            }
        })?;
        network.answered(&response);
        if response.status().is_success() { Ok(response) } else { Err(refusal::read(response, self.key).await) }
    }

    fn give_up(&self, failure: Failure) -> Failure {
        let failure = refusal::advise(failure, self.endpoint, self.key, &self.request);
        // What the server said under a wrong key, or before it was restarted, may no longer hold.
        if [code::AUTH, crate::code::UNREACHABLE].contains(&failure.code.as_str()) {
            self.endpoint.answers.forget(&self.request.config.model);
        }
        if failure.code == code::AUTH {
            self.endpoint.forget_key();
        }
        failure
    }

    /// Ollama itself answers 404 only for a model that it lacks, and then says so.
    fn leave_ollama_api(&mut self, failure: &Failure) -> bool {
        let lacks_model = failure.message.contains("model") && failure.message.contains("not found");
        if self.dialect.wire != Wire::Ollama || failure.status != Some(404) || lacks_model {
            return false;
        }
        if !self.endpoint.lacks_ollama_api.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "the server at {} has no /api/chat, so Ollama may cut a long prompt unnoticed; \
                 set OLLAMA_CONTEXT_LENGTH for both it and troupe",
                self.endpoint.url_setting()
            );
        }
        self.dialect = self.endpoint.dialect(&self.request.config.model);
        self.prompt = self.dialect.prompt(&self.request);
        true
    }

    /// A signature can go stale in ways that the log does not show, such as a change of account, and a server may
    /// have rules for ids that we do not know.
    fn start_afresh(&mut self, failure: &Failure) -> bool {
        let applies = errors::refuses_history(failure);
        if applies {
            self.prompt = self.dialect.prompt_afresh(&self.request);
        }
        applies
    }

    fn shorten_reply(&mut self, failure: &Failure) -> bool {
        self.lower_cap(failure).inspect(|cap| self.request.config.max_tokens = Some(*cap)).is_some()
    }

    /// A smaller output cap, if the prompt fits the window and only the two together do not.
    fn lower_cap(&self, failure: &Failure) -> Option<u64> {
        let config = &self.request.config;
        let cap = config.max_tokens.filter(|_| failure.code == code::CONTEXT_WINDOW_EXCEEDED)?;
        let room = errors::room_for_output(&failure.message, cap).or_else(|| {
            // Without the provider's figures the prompt's size is a guess, so take only half of the room.
            let room =
                self.endpoint.facts(&config.model).window?.checked_sub(self.prompt.size() as u64 / BYTES_PER_TOKEN)?;
            (room < cap).then_some(room / 2)
        })?;
        (SMALLEST_CAP..cap).contains(&room).then_some(room)
    }
}
