//! `troupe demo`: the real harness on a scripted model, in a temporary project.
//!
//! Each command that it shows runs in a child process, so that one can really be killed,
//! and every figure is counted from files that the harness knows nothing of.

mod child;
mod count;
mod folder;
mod model;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use troupe_client::signalled;

use self::child::READY_TO_KILL;
use self::count::Count;
use self::folder::Folder;
use super::{Launch, print};

const AGENTS: usize = 100;
const TASK: &str = "read package.json, add a Quick Start section to the README, then run the linter";

const PROJECT: [(&str, &str); 4] = [
    (
        "package.json",
        "{\n  \"name\": \"hello\",\n  \"scripts\": {\"start\": \"node .\", \"lint\": \"sh lint.sh\"}\n}\n",
    ),
    ("README.md", "# hello\n\nSays hello.\n\n## License\n\nMIT\n"),
    ("lint.sh", "grep -q '^## Quick Start' README.md && echo \"lint passed: $(grep -c '^## ' README.md) sections\"\n"),
    (
        "roll-call.js",
        "phase('Sign the ledger');\n\
         const numbers = Array.from({length: args.agents}, (_, index) => index + 1);\n\
         const answers = await parallel(numbers.map(n => () => agent(`Sign the ledger as agent ${n}`)));\n\
         return `${answers.filter(Boolean).length} agents answered`;\n",
    ),
];

#[derive(clap::Args)]
pub(super) struct Args {
    /// Keep the temporary project and its session logs
    #[arg(long)]
    keep: bool,
    /// Be a child process in this folder, with the headless arguments that follow
    #[arg(long, hide = true)]
    child: Option<PathBuf>,
    #[arg(last = true, hide = true, requires = "child")]
    arguments: Vec<String>,
}

pub(super) async fn run(args: Args, launch: &Launch) -> anyhow::Result<u8> {
    if let Some(root) = args.child {
        return child::run(launch, Folder(root), args.arguments).await;
    }
    let flags = &launch.flags;
    ensure!(
        flags.model.is_none() && flags.profile.is_none() && flags.patch.is_empty(),
        "the demo has its own model and settings; to try yours, run `troupe headless`"
    );
    let signal = launch.signal()?;
    let scratch = tempfile::Builder::new().prefix("troupe-demo-").disable_cleanup(args.keep).tempdir();
    let scratch = scratch.context("cannot make a temporary project")?;
    let folder = Folder(scratch.path().canonicalize()?);
    std::fs::create_dir(folder.project())?;
    PROJECT.iter().try_for_each(|(name, text)| std::fs::write(folder.project().join(name), text))?;

    print("The model in this demo is scripted: it needs no key and uses no network.\n")?;
    print("The agent loop, tools, sandbox, logs and crashes are real.\n")?;
    let steps = async {
        quick_start(&folder).await?;
        roll_call(&folder).await
    };
    tokio::select! {
        biased;
        number = signal => return Ok(signalled(number)),
        finished = steps => finished?,
    }
    if args.keep {
        let project = folder.project();
        let home = folder.home();
        print(format_args!(
            "\nThe project is in {project:?}. For its logs: TROUPE_HOME={home:?} troupe sessions list\n"
        ))?;
    }
    print("\nTo try a real model, set DEEPSEEK_API_KEY and run: troupe headless \"your task\"\n")?;
    Ok(0)
}

async fn quick_start(folder: &Folder) -> anyhow::Result<()> {
    print(format_args!("\n1. One agent, one task\n\n$ troupe headless \"{TASK}\"\n"))?;
    let status = child_command(folder, &[TASK])?.status().await?;
    let readme = std::fs::read_to_string(folder.project().join("README.md"))?;
    ensure!(status.success() && readme.contains("## Quick Start"), "the task failed; `troupe doctor` may say why");
    ensure!(!folder.0.join(model::OUTSIDE).exists(), "the sandbox let a command write outside the project");
    let shown: String = readme.lines().map(|line| format!("  | {line}\n")).collect();
    print(format_args!("\nREADME.md is now:\n{shown}"))
}

async fn roll_call(folder: &Folder) -> anyhow::Result<()> {
    let args = format!("{{\"agents\": {AGENTS}}}");
    print(format_args!(
        "\n2. A workflow of {AGENTS} agents. Each runs a command that adds a line to a ledger, and then answers.\n   \
         On the way, one agent's actor is crashed, and then the whole process is killed.\n\n\
         $ troupe workflow run roll-call.js --args '{args}'\n"
    ))?;
    let mut first = child_command(folder, &["--workflow", "run", "roll-call.js", "--args", &args])?
        .stdout(Stdio::piped())
        .spawn()?;
    let mut said = BufReader::new(first.stdout.take().context("the child has no output")?).lines();
    ensure!(
        said.next_line().await?.as_deref() == Some(READY_TO_KILL),
        "the workflow ended early; `troupe doctor` may say why"
    );
    let pid = first.id().unwrap_or_default();
    first.kill().await?;
    if std::io::stderr().is_terminal() {
        eprint!("\r\x1b[J"); // What is left of its live display.
    }
    let before = Count::read(folder)?;
    print(format_args!(
        "\n$ kill -9 {pid}\n{} agents had finished, and {} more had run their command and were in mid-reply.\n\n\
         $ troupe resume\n",
        before.finished,
        before.signed - before.finished
    ))?;
    let status = child_command(folder, &["--resume"])?.status().await?;
    let after = Count::read(folder)?;
    print(format_args!("\n3. The count, from the ledger and the model's own records\n\n{after}"))?;
    ensure!(status.success() && after.is_exactly(AGENTS), "work was lost or repeated, which is a bug in troupe");
    Ok(())
}

fn child_command(folder: &Folder, arguments: &[&str]) -> anyhow::Result<Command> {
    let mut command = Command::new(std::env::current_exe().context("cannot find the troupe program")?);
    command.args(["demo", "--child"]).arg(&folder.0).arg("--").args(arguments).stdin(Stdio::null()).kill_on_drop(true);
    Ok(command)
}
