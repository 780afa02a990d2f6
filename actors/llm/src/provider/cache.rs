//! What has been found out about a provider: its HTTP version, and what its server says of each model.
//!
//! One actor owns this and publishes it whole, so a request reads it without a message. After a crash it is empty,
//! and the next request finds everything out again.

use std::collections::HashMap;
use std::sync::Arc;

use reqwest::Version;
use tokio::runtime::Handle;
use tokio::sync::watch;
use troupe_kernel::{Actor, ActorCtx, Address, Ctx, OnLimit, Reply, Spec};

use super::discovery::{Probe, ServerInfo};
use super::endpoint::Endpoint;

/// Agents can name models, so past this many all are forgotten.
const KEPT_MODELS: usize = 256;

#[derive(Clone, Default)]
pub(super) struct Known {
    pub(super) models: HashMap<String, ServerInfo>,
    /// That of the latest response. Until there is one, the address is more likely wrong than down.
    pub(super) http_version: Option<Version>,
    /// A proxy in front of Ollama passes on only its OpenAI paths.
    pub(super) lacks_ollama_api: bool,
}

pub(super) enum Change {
    HttpVersion(Version),
    LacksOllamaApi,
    /// The server may have been restarted with other settings.
    ForgetModel(String),
}

/// Each reply is sent once its outcome has been published.
pub(super) enum Message {
    Apply(Change, Reply<()>),
    /// All who ask about a model at once wait for the same probe. It runs on the runtime of the first, whose
    /// request can then use the same connection.
    Discover(String, Handle, Reply<()>),
    /// Without info if the server was not ready, so that it is asked again.
    Discovered(String, Option<Box<ServerInfo>>),
}

pub(super) struct Cache {
    ctx: ActorCtx<Self>,
    endpoint: Arc<Endpoint>,
    known: Known,
    published: watch::Sender<Arc<Known>>,
    /// Who waits for each model's probe.
    waiting: HashMap<String, Vec<Reply<()>>>,
}

impl Actor for Cache {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        let replies = match message {
            Message::Discover(model, _, reply) if self.known.models.contains_key(&model) => vec![reply],
            Message::Discover(model, runtime, reply) => return self.discover(model, &runtime, reply),
            Message::Discovered(model, info) => {
                if self.known.models.len() >= KEPT_MODELS {
                    self.known.models.clear();
                }
                self.known.models.extend(info.map(|info| (model.clone(), *info)));
                self.waiting.remove(&model).unwrap_or_default()
            }
            Message::Apply(change, reply) => {
                self.apply(change);
                vec![reply]
            }
        };
        self.published.send_replace(Arc::new(self.known.clone()));
        for reply in replies {
            let _ = reply.send(());
        }
    }
}

impl Cache {
    pub(super) fn spawn(ctx: &Ctx, endpoint: Arc<Endpoint>, published: watch::Sender<Arc<Known>>) -> Address<Self> {
        let spec = Spec::new(format!("provider:{}", endpoint.name)).on_limit(OnLimit::Persist);
        ctx.spawn_actor(spec, move |ctx| {
            published.send_replace(Arc::default());
            let endpoint = endpoint.clone();
            let published = published.clone();
            async { Ok(Self { ctx, endpoint, known: Known::default(), published, waiting: HashMap::new() }) }
        })
    }

    fn discover(&mut self, model: String, runtime: &Handle, reply: Reply<()>) {
        let waiting = self.waiting.entry(model.clone()).or_default();
        waiting.push(reply);
        if waiting.len() == 1 {
            let probe = runtime.spawn(Probe { endpoint: self.endpoint.clone(), model: model.clone() }.ask());
            self.ctx.pipe(async { Message::Discovered(model, probe.await.ok().flatten().map(Box::new)) });
        }
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::HttpVersion(version) => self.known.http_version = Some(version),
            Change::LacksOllamaApi if self.known.lacks_ollama_api => {}
            Change::LacksOllamaApi => {
                self.known.lacks_ollama_api = true;
                tracing::warn!(
                    "the server at {} has no /api/chat, so Ollama may cut a long prompt unnoticed; \
                     set OLLAMA_CONTEXT_LENGTH for both it and troupe",
                    self.endpoint.url_setting()
                );
            }
            Change::ForgetModel(model) => _ = self.known.models.remove(&model),
        }
    }
}
