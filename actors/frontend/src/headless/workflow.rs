//! `troupe workflow`: a person's run, in a session of its own.

use std::io::Read;
use std::path::{Path, PathBuf};

use clap::{Args, Parser};
use troupe_kernel::{Ctx, Fault};
use troupe_messages::agent::Agents;
use troupe_messages::host::Host;
use troupe_messages::workflow::{Workflow, Workflows};
use troupe_text::saved;

use super::arguments::{Common, FOOTNOTES};
use super::console::Console;
use super::open::{Opened, new_agent};

/// Above the engine's own limits, which are then the ones reported.
const FILE_LIMIT: u64 = 32 << 20;

/// Run scripts that coordinate many agents.
#[derive(Parser)]
#[command(name = "troupe workflow", bin_name = "troupe workflow", no_binary_name = true)]
pub(super) enum Command {
    /// Run a script. Its value goes to stdout, and progress to stderr
    #[command(after_help = FOOTNOTES)]
    Run(Run),
    /// List the workflows that come with troupe
    List,
    /// Print one of those, as a start for your own
    Show { name: String },
}

#[derive(Args)]
pub(super) struct Run {
    /// A JavaScript file, or a name from `troupe workflow list`
    file: PathBuf,
    /// The script's `args`: JSON, or `@FILE` to read it from a file
    #[arg(long, value_name = "JSON")]
    args: Option<String>,
    #[command(flatten)]
    pub(super) common: Common,
}

/// Does what `command` says. Only `run` opens a session.
pub(super) async fn open(ctx: &Ctx, console: &Console, command: &Command) -> Result<Option<Opened>, Fault> {
    let workflows = ctx.service::<dyn Workflows>().map_err(|_| "workflows are off; enable the row `workflow-ptc`")?;
    match command {
        Command::Run(run) => return start(ctx, console, &*workflows, run).await.map(Some),
        Command::List => {
            for Workflow { name, script, .. } in workflows.shipped() {
                let about = script.lines().map_while(|line| line.strip_prefix("// "));
                console.print(&about.fold(name, |text, line| format!("{text}\n  {line}")));
            }
        }
        Command::Show { name } => console.print(shipped(&*workflows, name)?.script.trim_end()),
    }
    Ok(None)
}

async fn start(ctx: &Ctx, console: &Console, workflows: &dyn Workflows, run: &Run) -> Result<Opened, Fault> {
    let host = ctx.service::<Host>()?;
    let path = host.cwd.join(&run.file);
    // A file wins over a shipped name, but a folder that happens to have the name does not.
    let mut workflow = match shipped(workflows, &run.file.to_string_lossy()) {
        Ok(workflow) if !path.is_file() => workflow,
        Err(unknown) if !path.exists() => {
            return Err(format!("there is no file {}, and {unknown}", path.display()).into());
        }
        _ => {
            let bytes = read(&path).await?;
            let script = saved::text(&bytes).map_err(|why| format!("{} {why}", path.display()))?;
            Workflow::new(path.file_stem().unwrap_or_default().to_string_lossy(), script)
        }
    };
    if let Some(given) = &run.args {
        workflow.args = match given.strip_prefix('@') {
            Some(file) => read_json(&host.cwd.join(file)).await?,
            None => saved::json(given.as_bytes()).map_err(|why| {
                format!(r#"--args {why}; write it as in --args '{{"files": ["a.py"]}}', or as @FILE"#)
            })?,
        };
    }
    let agent = ctx.service::<dyn Agents>()?.create(new_agent(ctx, &run.common)?).await?;
    let from = agent.session().state().next_seq;
    console.follow(agent.header());
    console.narrate_workflows();
    workflows.start(&agent, workflow).await?;
    Ok(Opened { agent, from })
}

fn shipped(workflows: &dyn Workflows, name: &str) -> Result<Workflow, String> {
    let all = workflows.shipped();
    let names = all.iter().map(|workflow| workflow.name.as_str()).collect::<Vec<_>>().join(", ");
    all.into_iter().find(|workflow| workflow.name == name).ok_or(format!("{name:?} is not one of {names}"))
}

pub(super) async fn read_json(path: &Path) -> Result<serde_json::Value, Fault> {
    Ok(saved::json(&read(path).await?).map_err(|why| format!("{} {why}", path.display()))?)
}

async fn read(path: &Path) -> Result<Vec<u8>, Fault> {
    let (file, name) = (path.to_owned(), path.display());
    let bytes = tokio::task::spawn_blocking(move || {
        let mut bytes = Vec::new();
        std::fs::File::open(file)?.take(FILE_LIMIT + 1).read_to_end(&mut bytes).map(|_| bytes)
    });
    let bytes = bytes.await?.map_err(|error| format!("cannot read {name}: {error}"))?;
    if bytes.len() as u64 > FILE_LIMIT {
        return Err(format!("{name} is over {} MiB; let agents read large data from files", FILE_LIMIT >> 20).into());
    }
    Ok(bytes)
}
