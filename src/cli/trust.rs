//! `troupe trust`: lets the code that comes with a project run.

use std::path::PathBuf;

use troupe_protocols::TrustStore;

use super::{Launch, print};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The project
    #[arg(default_value = ".")]
    folder: PathBuf,
    /// Only show what would run, and whether it is trusted
    #[arg(long, conflicts_with = "revoke")]
    show: bool,
    /// End the trust
    #[arg(long)]
    revoke: bool,
}

pub(super) fn run(args: &Args, launch: &Launch) -> anyhow::Result<u8> {
    let store = TrustStore::new(launch.environment.home());
    let folder = std::path::absolute(&args.folder)?;
    let report = match args {
        Args { show: true, .. } => store.show(&folder),
        Args { revoke: true, .. } => store.revoke(&folder),
        _ => store.grant(&folder),
    };
    print(format_args!("{}\n", report.map_err(anyhow::Error::from_boxed)?)).map(|()| 0)
}
