//! Where an agent's hooks come from: the user's settings, which never change, or a project's, which can.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::watch;
use troupe_kernel::{Actor, ActorCtx, Address, Ctx, Fault, OnLimit, Reply, Spec};

use super::Shared;
use super::settings::Settings;
use crate::trusted;

pub(super) enum Source {
    User(Arc<Settings>),
    Project { file: Arc<ProjectFile>, reader: Address<Reader>, trusted: watch::Receiver<Arc<Settings>> },
}

/// A settings file in a project, which must be trusted whenever one of its hooks runs.
pub(super) struct ProjectFile {
    pub(super) shared: Arc<Shared>,
    pub(super) folder: PathBuf,
    pub(super) path: PathBuf,
}

impl Source {
    /// Starts the reader of `file` in the agent's scope, with the hooks that are `known` of it so far.
    pub(super) fn project(agent: &Ctx, file: Arc<ProjectFile>, known: Arc<Settings>) -> Self {
        let (publisher, trusted) = watch::channel(known);
        let read = file.clone();
        let reader = agent.spawn_actor(Spec::new("project-hooks").on_limit(OnLimit::Persist), move |ctx| {
            std::future::ready(Ok(Reader { ctx, file: read.clone(), trusted: publisher.clone() }))
        });
        Self::Project { file, reader, trusted }
    }

    /// The same hooks for a child, whose scope may outlive its parent's.
    pub(super) fn inherit(&self, child: &Ctx) -> Self {
        match self {
            Self::User(settings) => Self::User(settings.clone()),
            Self::Project { file, .. } => Self::project(child, file.clone(), self.settings()),
        }
    }

    pub(super) fn folder(&self) -> Option<&Path> {
        match self {
            Self::User(_) => None,
            Self::Project { file, .. } => Some(&file.folder),
        }
    }

    /// For a project's file, what it said when it was last found trusted.
    pub(super) fn settings(&self) -> Arc<Settings> {
        match self {
            Self::User(settings) => settings.clone(),
            Self::Project { trusted, .. } => trusted.borrow().clone(),
        }
    }

    /// What the file says now. It fails unless that is trusted.
    pub(super) async fn refresh(&self) -> Refreshed {
        match self {
            Self::User(settings) => Ok(settings.clone()),
            Self::Project { reader, .. } => reader.ask(Message::Refresh).await?,
        }
    }
}

type Refreshed = Result<Arc<Settings>, Fault>;

pub(super) enum Message {
    Refresh(Reply<Refreshed>),
    Read(Refreshed, Reply<Refreshed>),
}

/// Reads one project file for one agent, and publishes each trusted version.
pub(super) struct Reader {
    ctx: ActorCtx<Self>,
    file: Arc<ProjectFile>,
    /// The last version stays in force through a restart. To forget a guard would be to switch it off.
    trusted: watch::Sender<Arc<Settings>>,
}

impl Actor for Reader {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Refresh(reply) => {
                let file = self.file.clone();
                self.ctx.pipe(async move { Message::Read(file.read().await, reply) });
            }
            Message::Read(read, reply) => {
                if let Ok(settings) = &read {
                    self.trusted.send_replace(settings.clone());
                }
                let _ = reply.send(read);
            }
        }
    }
}

impl ProjectFile {
    async fn read(&self) -> Refreshed {
        let Self { shared, folder, path } = self;
        let bytes = match trusted::read(&shared.ctx, folder, path).await {
            // The user has removed the file, and trusted what is left.
            Err(_) if !path.exists() && trusted::check(&shared.ctx, folder).await.is_ok() => Vec::new(),
            read => read?,
        };
        Ok(Arc::new(shared.parse(path, &bytes)?))
    }
}
