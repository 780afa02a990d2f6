//! `troupe completions`: a script that makes a shell complete troupe's words.

use clap::Arg;
use clap_complete::Shell;

use super::{arguments, print};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The shell to write the script for
    shell: Shell,
}

pub(super) fn run(args: Args) -> anyhow::Result<u8> {
    // The launcher's grammar leaves out profiles and the terminal's flags, which it only passes on.
    let profiles = troupe_profiles::shipped_profiles().filter(|name| *name != "base");
    let mut grammar = arguments::grammar()
        .subcommands(profiles.map(|name| clap::Command::new(name).about("Boot this profile")))
        .arg(Arg::new("resume").long("resume").num_args(0..=1).help("Go on with a stored session"))
        .arg(Arg::new("preset").long("preset").help("The agent preset of new sessions"));
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut grammar, "troupe", &mut script);
    print(String::from_utf8(script)?).map(|()| 0)
}
