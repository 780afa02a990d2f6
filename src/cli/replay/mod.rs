//! `troupe replay`: runs a recorded session again, with its log as the model and real tools in a copy
//! of its workspace, and reports the first point where the two runs differ.

mod names;
mod player;
mod progress;
mod recording;
mod scratch;
mod tracker;

use std::path::PathBuf;

use anyhow::Context;
use troupe::messages::ids::SessionId;
use troupe::messages::machine::Machine;
use troupe::messages::policy::Mode;
use troupe::messages::store::{Detail, Stored};
use troupe::testing::MemoryStore;
use troupe::{Ctx, Fault, Plugin};
use troupe_client::signalled;

use self::names::Names;
use self::player::Player;
use self::progress::Progress;
use self::recording::{Compare, Recording};
use self::scratch::Scratch;
use super::sessions::{Archive, export};
use super::{Launch, print};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The session. Its subagents are replayed with it
    #[arg(required_unless_present = "file", conflicts_with = "file")]
    id: Option<String>,
    /// Replay what `troupe sessions export ID --tree` printed instead
    #[arg(long, value_name = "FILE")]
    file: Option<PathBuf>,
    /// The directory to copy: the workspace as it was before the session. Default: as it is now
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// Do not compare the system prompt, the tools offered or the harness's notices
    #[arg(long)]
    results_only: bool,
    /// Let commands that ran with full access have it again. They can then change anything
    #[arg(long)]
    full_access: bool,
    /// Keep the copy of the workspace, and print where it is
    #[arg(long)]
    keep: bool,
}

/// Takes the place of the file store or the database, under whichever id and config the profile has it.
#[derive(Clone, serde::Deserialize, schemars::JsonSchema)]
struct NoStore<const DATABASE: bool> {}

impl<const DATABASE: bool> Plugin for NoStore<DATABASE> {
    const NAME: &'static str = if DATABASE { "session-persistence-postgres" } else { "session-persistence-jsonl" };

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        MemoryStore::new().start(ctx).await
    }
}

/// Hooks run outside the sandbox, on a workspace that a log from anywhere may have filled.
#[derive(Clone, serde::Deserialize, schemars::JsonSchema)]
struct NoHooks {}

impl Plugin for NoHooks {
    const NAME: &'static str = "hooks-claude-code";

    async fn start(self, _: Ctx) -> Result<(), Fault> {
        Ok(())
    }
}

pub(super) async fn run(args: Args, launch: &Launch) -> anyhow::Result<u8> {
    let logs = match (&args.file, &args.id) {
        (Some(file), _) => {
            let read = || export::parse(&std::fs::read(file)?);
            read().with_context(|| format!("cannot replay {}", file.display()))?.logs
        }
        (None, id) => {
            Archive::with(launch, async |archive| gather(archive, id.as_deref().unwrap_or("").into()).await).await?
        }
    };
    let root = logs[0].header.clone();
    if let Some(owner) = root.owner() {
        anyhow::bail!("session {} is a subagent; replay its parent, {owner}", root.id);
    }
    let lowered = !args.full_access && logs.iter().any(recording::had_full_access);
    if lowered {
        tracing::warn!("this session had full access, and is replayed without; --full-access lifts the sandbox");
    }
    let compare = match (args.results_only, lowered) {
        (true, _) => Compare::Results,
        (false, true) => Compare::AllButContext,
        (false, false) => Compare::All,
    };
    let recordings: Vec<_> = logs.iter().map(|log| Recording::of(log, compare)).collect();
    drop(logs);

    let home = launch.environment.home();
    let signal = launch.signal()?;
    let scratch = Scratch::new(args.workspace.as_ref().unwrap_or(&root.cwd), &root.cwd, home, args.keep)?;
    let names = Names::new([(root.cwd.clone(), scratch.workspace.clone()), (home.to_owned(), scratch.home.clone())]);
    let builder = launch.builder("headless").home(&scratch.home).workspace(&scratch.workspace).protect(home);
    let troupe = builder.define::<NoStore<false>>().define::<NoStore<true>>().define::<NoHooks>().start().await?;
    if !Machine::of(troupe.ctx())?.is_local {
        troupe.shutdown().await;
        anyhow::bail!("a replay runs on this machine: leave out the row `remote`, and name a copy with --workspace");
    }
    let player = Player::new(troupe.ctx(), Progress::new(recordings, names, compare));
    // Whatever the log says, since a file may come from anywhere.
    let ceiling = (!args.full_access).then_some(Mode::WorkspaceWrite);
    let outcome = tokio::select! {
        played = player.play(&scratch.workspace, ceiling) => played.map(|()| None),
        signal = signal => Ok(Some(signal)),
    };
    let verdict = player.verdict();
    troupe.shutdown().await;
    if args.keep {
        eprintln!("The replay's workspace is {}", scratch.workspace.display());
    }
    match (outcome?, verdict) {
        (Some(signal), _) => Ok(signalled(signal)),
        (None, Ok(alike)) => print(alike).map(|()| 0),
        (None, Err(difference)) => print(difference).map(|()| 1),
    }
}

/// The session, then its subagents. A fork is replayed from its very start, so the subagents that it
/// inherited the work of come too, as its own.
async fn gather(archive: &Archive, id: SessionId) -> anyhow::Result<Vec<Stored>> {
    let mut logs = vec![archive.read(&id, Detail::WithoutChunks).await?];
    let mut below = archive.client.descendants(&id).await?;
    for child in recording::children_named(&logs[0].events).collect::<Vec<_>>() {
        let is_own = below.iter().any(|own| own.header.id == child);
        // One that never left the queue has no log.
        if !is_own && archive.client.header(&child).await.is_ok_and(|header| header.owner().is_some()) {
            let mut log = archive.read(&child, Detail::WithoutChunks).await?;
            log.header.parent_session = Some(id.clone());
            logs.push(log);
            below.extend(archive.client.descendants(&child).await?);
        }
    }
    for child in &below {
        logs.push(archive.read(&child.header.id, Detail::WithoutChunks).await?);
    }
    Ok(logs)
}
