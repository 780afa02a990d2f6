//! Where an agent's hooks come from: the user's settings, which never change, or a project's, which can.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::watch;
use troupe_kernel::{Actor, ActorCtx, Address, Ctx, Fault, OnLimit, Reply, Spec};

use super::Shared;
use super::settings::Settings;
use crate::trusted;

pub(super) struct Source {
    /// For a project's file, what it said when it was last found trusted.
    settings: watch::Receiver<Arc<Settings>>,
    project: Option<(Arc<ProjectFile>, Address<Reader>)>,
}

/// A settings file in a project, which must be trusted whenever one of its hooks runs.
pub(super) struct ProjectFile {
    pub(super) shared: Arc<Shared>,
    pub(super) folder: PathBuf,
    pub(super) path: PathBuf,
}

impl Source {
    /// Starts with the hooks that are `known`. A project's `file` gets a reader in the agent's scope.
    pub(super) fn new(agent: &Ctx, known: Arc<Settings>, file: Option<Arc<ProjectFile>>) -> Self {
        let (trusted, settings) = watch::channel(known);
        let project = file.map(|file| {
            let read = file.clone();
            let start = move |ctx| std::future::ready(Ok(Reader { ctx, file: read.clone(), trusted: trusted.clone() }));
            (file, agent.spawn_actor(Spec::new("project-hooks").on_limit(OnLimit::Persist), start))
        });
        Self { settings, project }
    }

    /// The same hooks for a child, whose scope may outlive its parent's.
    pub(super) fn inherit(&self, child: &Ctx) -> Self {
        Self::new(child, self.settings(), self.project.as_ref().map(|(file, _)| file.clone()))
    }

    pub(super) fn folder(&self) -> Option<&Path> {
        self.project.as_ref().map(|(file, _)| &*file.folder)
    }

    pub(super) fn settings(&self) -> Arc<Settings> {
        self.settings.borrow().clone()
    }

    /// What the file says now. It fails unless that is trusted.
    pub(super) async fn refresh(&self) -> Refreshed {
        match &self.project {
            Some((_, reader)) => reader.ask(Message::Refresh).await?,
            None => Ok(self.settings()),
        }
    }
}

type Refreshed = Result<Arc<Settings>, Fault>;

enum Message {
    Refresh(Reply<Refreshed>),
    Read(Refreshed, Reply<Refreshed>),
}

/// Reads one project file for one agent, and publishes each trusted version.
struct Reader {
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
