//! `troupe replay`: runs a recorded session again, with its log as the model and real tools in a copy
//! of its workspace, and reports the first point where the two runs differ.

mod names;
mod progress;
mod scratch;
mod script;
mod stage;

use std::path::PathBuf;

use anyhow::Context;
use troupe::messages::frontend::signalled;
use troupe::messages::ids::SessionId;
use troupe::messages::policy::Mode;
use troupe::messages::remote::Remote;
use troupe::messages::store::{Detail, Stored};
use troupe::testing::MemoryStore;
use troupe::{Ctx, Fault, Plugin};

use self::names::Names;
use self::progress::Progress;
use self::scratch::Scratch;
use self::script::{Compare, Script};
use self::stage::Stage;
use super::sessions::text::count;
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
            let text = std::fs::read_to_string(file).map_err(anyhow::Error::from);
            text.and_then(|text| Ok(export::parse(&text)?.logs))
                .with_context(|| format!("cannot replay {}", file.display()))?
        }
        (None, id) => {
            Archive::with(launch, async |archive| gather(archive, id.as_deref().unwrap_or("").into()).await).await?
        }
    };
    let root = logs[0].header.clone();
    if let Some(owner) = root.owner() {
        anyhow::bail!("session {} is a subagent; replay its parent, {owner}", root.id);
    }
    let lowered = !args.full_access && logs.iter().any(script::had_full_access);
    if lowered {
        tracing::warn!("this session had full access, and is replayed without; --full-access lifts the sandbox");
    }
    let compare = match (args.results_only, lowered) {
        (true, _) => Compare::Results,
        (false, true) => Compare::AllButContext,
        (false, false) => Compare::All,
    };
    let scripts: Vec<_> = logs.iter().map(|log| Script::of(log, compare)).collect();
    drop(logs);

    let (home, signal) = (launch.environment.home(), launch.signal()?);
    let scratch = Scratch::new(args.workspace.as_ref().unwrap_or(&root.cwd), &root.cwd, home, args.keep)?;
    let names = Names::new([(root.cwd.clone(), scratch.workspace.clone()), (home.to_owned(), scratch.home.clone())]);
    let builder = launch.builder("headless").home(&scratch.home).workspace(&scratch.workspace).protect(home);
    let troupe = builder.define::<NoStore<false>>().define::<NoStore<true>>().define::<NoHooks>().start().await?;
    if Remote::current(troupe.ctx()).is_some() {
        troupe.shutdown().await;
        anyhow::bail!("a replay runs on this machine: leave out the row `remote`, and name a copy with --workspace");
    }
    let stage = Stage::new(&troupe, Progress::new(scripts, names, compare));
    // Whatever the log says, since a file may come from anywhere.
    let ceiling = (!args.full_access).then_some(Mode::WorkspaceWrite);
    let outcome = tokio::select! {
        played = stage.play(ceiling) => played.map(|()| None),
        signal = signal => Ok(Some(signal)),
    };
    let (difference, (steps, agents)) = stage.verdict();
    troupe.shutdown().await;
    if args.keep {
        eprintln!("The replay's workspace is {}", scratch.workspace.display());
    }
    match (outcome?, difference) {
        (Some(signal), _) => Ok(signalled(signal)),
        (None, Some(difference)) => print(difference).map(|()| 1),
        (None, None) => {
            print(format_args!("No difference in {} of {}.\n", count(steps, "step"), count(agents, "agent")))
                .map(|()| 0)
        }
    }
}

/// The session, then its subagents. A fork is replayed from its very start, so the subagents that it
/// inherited the work of come too, as its own.
async fn gather(archive: &Archive, id: SessionId) -> anyhow::Result<Vec<Stored>> {
    let (root, families) = (archive.read(&id, Detail::WithoutChunks).await?, archive.families().await?);
    let mut children: Vec<_> = families.below(&id).into_iter().map(|(_, child)| child.header.id).collect();
    let mut logs = Vec::new();
    for child in script::children_named(&root.events).filter(|child| families.is_child(child)).collect::<Vec<_>>() {
        if !children.contains(&child) {
            let mut log = archive.read(&child, Detail::WithoutChunks).await?;
            log.header.parent_session = Some(id.clone());
            logs.push(log);
            children.extend(families.below(&child).into_iter().map(|(_, below)| below.header.id));
        }
    }
    for child in &children {
        logs.push(archive.read(child, Detail::WithoutChunks).await?);
    }
    logs.insert(0, root);
    Ok(logs)
}
