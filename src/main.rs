//! The `troupe` command.

mod cli;

use std::process::ExitCode;

fn main() -> ExitCode {
    troupe_exec::conceal_environment();
    ExitCode::from(cli::main().unwrap_or_else(|error| {
        cli::report(&error);
        1
    }))
}
