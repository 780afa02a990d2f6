//! `troupe workflow`: a person's run, in a session of its own.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, Parser};
use troupe_client::{Client, OpenOptions, Ticket, new_session_id};
use troupe_kernel::Fault;
use troupe_messages::host::Host;
use troupe_messages::workflow::{Workflow, Workflows};
use troupe_text::saved;

use super::arguments::{Common, FOOTNOTES};
use super::console::Console;
use super::input::{read_json, read_text};
use crate::shipped;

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
pub(super) async fn open(client: &Client, console: &Arc<Console>, command: &Command) -> Result<Option<Ticket>, Fault> {
    let off = |_| "workflows are off; enable the row `workflow-ptc`";
    let workflows = client.ctx().service::<dyn Workflows>().map_err(off)?;
    match command {
        Command::Run(run) => {
            let workflow = read(&*client.ctx().service::<Host>()?, &*workflows, run).await?;
            let agent = client.open(OpenOptions::create(new_session_id()).settings(run.common.settings())).await?;
            console.follow(client.ctx(), agent.header());
            console.narrate_workflows();
            return Ok(Some(client.run_workflow(agent, workflow).await?));
        }
        Command::List => {
            for Workflow { name, script, .. } in workflows.shipped() {
                let about = script.lines().map_while(|line| line.strip_prefix("// "));
                console.print(about.fold(name, |text, line| format!("{text}\n  {line}")));
            }
        }
        Command::Show { name } => console.print(shipped(&*workflows, name)?.script.trim_end()),
    }
    Ok(None)
}

async fn read(host: &Host, workflows: &dyn Workflows, run: &Run) -> Result<Workflow, Fault> {
    let path = host.cwd.join(&run.file);
    // A file wins over a shipped name, but a folder that happens to have the name does not.
    let mut workflow = match shipped(workflows, &run.file.to_string_lossy()) {
        Ok(workflow) if !path.is_file() => workflow,
        Err(unknown) if !path.exists() => {
            return Err(format!("there is no file {}, and {unknown}", path.display()).into());
        }
        _ => Workflow::new(path.file_stem().unwrap_or_default().to_string_lossy(), read_text(&path).await?),
    };
    if let Some(given) = &run.args {
        workflow.args = match given.strip_prefix('@') {
            Some(file) => read_json(&host.cwd.join(file)).await?,
            None => saved::json(given.as_bytes()).map_err(|why| {
                format!(r#"--args {why}; write it as in --args '{{"files": ["a.py"]}}', or as @FILE"#)
            })?,
        };
    }
    Ok(workflow)
}
