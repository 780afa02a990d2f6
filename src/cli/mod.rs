//! The command line: a profile to boot, or one of a few commands.
//!
//! A command is a module with a clap `Args` and an `async fn run(Args, &Launch) -> anyhow::Result<u8>`
//! that gives the exit code, a variant of [`Command`], and an arm in [`Command::run`].

mod arguments;
mod boot;
#[cfg(feature = "cluster")]
mod cluster;
mod completions;
mod demo;
mod doctor;
mod launch;
mod memory;
mod models;
mod plugin;
mod process;
mod replay;
mod sessions;
mod settings;
mod trust;

use std::io::{self, Write};

use anyhow::Context;

use self::arguments::Invocation;
use self::launch::Launch;

#[derive(clap::Subcommand)]
enum Command {
    /// See it work and recover from crashes, without a key
    Demo(demo::Args),
    /// Check the key, the sandbox and the home directory
    Doctor,
    /// List the providers, whether each has a key, and their models
    Models(models::Args),
    /// List, show, fork, export, verify and remove stored sessions
    Sessions(sessions::Args),
    /// Run a recorded session again without a key, and report the first difference
    Replay(replay::Args),
    /// Add, list and remove bundles of plugins
    Plugin(plugin::Args),
    /// Let a project's hooks, MCP servers and plugins run
    Trust(trust::Args),
    /// Run agents and workflows on a fleet of workers
    #[cfg(feature = "cluster")]
    Cluster(cluster::Args),
    /// Print a script of shell completions
    Completions(completions::Args),
    /// Continue work that was cut short
    Resume {
        #[arg(skip)]
        arguments: Vec<String>,
    },
    /// Run a script that coordinates many agents
    Workflow {
        #[arg(skip)]
        arguments: Vec<String>,
    },
}

impl Command {
    async fn run(self, launch: &Launch) -> anyhow::Result<u8> {
        match self {
            Self::Demo(args) => demo::run(args, launch).await,
            Self::Workflow { arguments } => {
                boot::run_app(launch, "headless", [vec!["--workflow".to_owned()], arguments].concat()).await
            }
            #[cfg(feature = "cluster")]
            Self::Cluster(args) => cluster::run(args, launch).await,
            Self::Completions(args) => completions::run(args),
            Self::Trust(args) => trust::run(&args, launch),
            Self::Doctor => doctor::run(launch).await,
            Self::Models(args) => models::run(&args, launch).await,
            Self::Plugin(args) => plugin::run(args, launch).await,
            Self::Sessions(args) => sessions::run(args, launch).await,
            Self::Replay(args) => replay::run(args, launch).await,
            Self::Resume { arguments } => {
                boot::run_app(launch, "headless", [vec!["--resume".to_owned()], arguments].concat()).await
            }
        }
    }
}

pub(crate) fn main() -> anyhow::Result<u8> {
    memory::configure();
    let (flags, invocation) = match arguments::parse(std::env::args_os().skip(1)) {
        Ok(parsed) => parsed,
        // Scripts written for dsh read a bare version.
        Err(usage) if usage.kind() == clap::error::ErrorKind::DisplayVersion => {
            return print(concat!(env!("CARGO_PKG_VERSION"), "\n")).map(|()| 0);
        }
        Err(usage) => {
            let _ = usage.print();
            return Ok(usage.use_stderr().into());
        }
    };
    let launch = Launch::prepare(flags)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().context("cannot start")?;
    let code = runtime.block_on(async {
        match invocation {
            Invocation::Command(command) => command.run(&launch).await,
            Invocation::Profile(boot) => boot::run(boot, &launch).await,
        }
    });
    // A read of standard input cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    code
}

pub(crate) fn report(error: &anyhow::Error) {
    let _ = writeln!(io::stderr(), "troupe: {error:#}");
}

/// Writes to standard output. A reader that has had enough, such as `head`, is no error.
fn print(text: impl std::fmt::Display) -> anyhow::Result<()> {
    let mut stdout = io::stdout();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}
