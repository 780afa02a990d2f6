//! Opening a session, new or stored, with one set of checks.

use std::path::{Path, PathBuf};

use troupe_messages::agent::{Agent, AgentError, NewAgent, Resume};
use troupe_messages::ids::SessionId;
use troupe_messages::log::Draft;
use troupe_messages::machine::Machine;

use crate::settings::{Current, Settings};
use crate::{Client, Error, Result};

/// Which session to open, and how.
pub struct OpenOptions {
    id: SessionId,
    mode: Mode,
    workspace: Option<PathBuf>,
    settings: Settings,
    records: Vec<Draft>,
}

enum Mode {
    Create { fork: Option<(SessionId, Option<u32>)> },
    Resume(Resume),
    Wake,
}

/// The id of a session that a person starts, in dsh's form.
pub fn new_session_id() -> SessionId {
    format!("session-{}", SessionId::random()).into()
}

impl OpenOptions {
    fn new(id: SessionId, mode: Mode) -> Self {
        Self { id, mode, workspace: None, settings: Settings::default(), records: Vec::new() }
    }

    /// A new session with an empty log.
    pub fn create(id: SessionId) -> Self {
        Self::new(id, Mode::Create { fork: None })
    }

    /// A new session that starts with the closed turns of `from`, up to and including `turn` if that is given.
    pub fn fork(id: SessionId, from: SessionId, turn: Option<u32>) -> Self {
        Self::new(id, Mode::Create { fork: Some((from, turn)) })
    }

    /// A stored session, whose unfinished work is closed or continued.
    pub fn resume(id: SessionId, how: Resume) -> Self {
        Self::new(id, Mode::Resume(how))
    }

    /// A stored session, which may be loaded already. An open turn goes on, but one that failed is not tried again.
    pub fn wake(id: SessionId) -> Self {
        Self::new(id, Mode::Wake)
    }

    /// Where a new session works, or where a stored one must: a path that [`Client::directory`] gave.
    /// The default for a new session is its source's workspace, or else the host's working directory.
    pub fn workspace(self, directory: impl Into<Option<PathBuf>>) -> Self {
        Self { workspace: directory.into(), ..self }
    }

    /// Settings that are checked and logged before anything runs.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// An event of the front end's own, which is logged with the settings.
    pub fn record(mut self, record: impl Into<Draft>) -> Self {
        self.records.push(record.into());
        self
    }
}

impl Client {
    /// Makes or loads the agent. It refuses a subagent's session, a workspace that is gone, a session that another
    /// process holds, and a model, preset, budget or schema that would not work.
    pub async fn open(&self, options: OpenOptions) -> Result<Agent> {
        let OpenOptions { id, mode, workspace, settings, records } = options;
        if let Mode::Create { fork } = mode {
            let mut new = NewAgent::new(id, self.new_workspace(workspace, fork.as_ref()).await?);
            new.fork = fork;
            new.records = records;
            return self.create(new, settings).await;
        }
        self.check_stored(&id, workspace.as_deref()).await?;
        let agents = self.agents().await?;
        match mode {
            Mode::Resume(Resume::Repair) => {
                let agent = agents.resume(&id, Resume::Repair, records).await?;
                let configured = self.configure(agent.clone(), settings).await;
                if configured.is_err() {
                    agent.close().await;
                }
                configured
            }
            Mode::Resume(how) => Ok(agents.resume(&id, how, self.records_for(&id, settings, records).await?).await?),
            _ => self.wake(&id, self.records_for(&id, settings, records).await?).await,
        }
    }

    /// The directory at `path`, from `base` if it is relative, with links resolved, on the host where tools run.
    pub async fn directory(&self, base: &Path, path: &Path) -> Result<PathBuf> {
        let path = base.join(path);
        // The trailing dot makes anything but a directory fail.
        let resolved = Machine::of(&self.ctx)?.disk.canonicalize(&path.join(".")).await;
        resolved.map_err(|error| Error::Invalid(format!("{} is not a directory: {error}", path.display())))
    }

    /// The workspace of a new session that names none.
    pub fn default_workspace(&self) -> Result<PathBuf> {
        Ok(Machine::of(&self.ctx)?.host.cwd.clone())
    }

    async fn new_workspace(&self, given: Option<PathBuf>, fork: Option<&(SessionId, Option<u32>)>) -> Result<PathBuf> {
        match (given, fork) {
            (Some(given), _) => Ok(given),
            (None, Some((source, _))) => Ok(self.sessions().await?.header(source).await?.cwd),
            (None, None) => self.default_workspace(),
        }
    }

    async fn create(&self, mut new: NewAgent, settings: Settings) -> Result<Agent> {
        let source = new.fork.as_ref().map(|(source, _)| source.clone());
        let current = match source {
            Some(source) => self.stored_settings(&source, &settings).await?.inherited(),
            None => Current::default(),
        };
        let checked = self.check(&settings, &current).await?;
        new.options.model = checked.model;
        new.options.preset = settings.preset;
        new.records.extend(checked.records);
        Ok(self.agents().await?.create(new).await?)
    }

    /// Refuses a subagent's session, and one whose workspace is gone or is not the `expected` one.
    pub async fn check_stored(&self, id: &SessionId, expected: Option<&Path>) -> Result<()> {
        let header = self.sessions().await?.header(id).await?;
        let cwd = &header.cwd;
        if let Some(owner) = header.owner() {
            return Err(Error::refused(format!("session {id} is a subagent's; resume its parent, {owner}")));
        }
        let workspace = match Machine::of(&self.ctx)?.disk.canonicalize(cwd).await {
            Ok(workspace) => workspace,
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                let reason = format!("the workspace of session {id} is gone; restore {}", cwd.display());
                return Err(Error::refused(reason));
            }
            Err(error) => return Err(AgentError::Fault(format!("cannot use {}: {error}", cwd.display()).into()).into()),
        };
        if expected.is_some_and(|expected| expected != workspace && expected != cwd) {
            return Err(Error::refused(format!("session {id} belongs to {}; open it there", cwd.display())));
        }
        Ok(())
    }

    /// The events that must be in a stored log before its work goes on.
    async fn records_for(&self, id: &SessionId, settings: Settings, mut records: Vec<Draft>) -> Result<Vec<Draft>> {
        if settings.preset.is_some() {
            return Err(Error::Invalid("work is continued under the preset that it began with".to_owned()));
        }
        let current = self.stored_settings(id, &settings).await?;
        records.extend(self.check(&settings, &current).await?.into_records(current.options));
        Ok(records)
    }

    /// Reads the log only if a change builds on it.
    async fn stored_settings(&self, id: &SessionId, changes: &Settings) -> Result<Current> {
        if *changes == Settings::default() {
            return Ok(Current::default());
        }
        Ok(Current::of(&self.sessions().await?.inspect(id, None).await?))
    }

    async fn wake(&self, id: &SessionId, records: Vec<Draft>) -> Result<Agent> {
        let agents = self.agents().await?;
        if records.is_empty() {
            return Ok(agents.wake(id).await?);
        }
        // Only a resume logs events before the work goes on.
        let has_work = self.sessions().await?.inspect(id, None).await?.has_work();
        Ok(agents.resume(id, if has_work { Resume::Continue } else { Resume::Repair }, records).await?)
    }
}
