//! The `troupe` command.

mod cli;

use std::process::ExitCode;

fn main() -> ExitCode {
    ExitCode::from(cli::main().unwrap_or_else(|error| {
        cli::report(&error);
        1
    }))
}
