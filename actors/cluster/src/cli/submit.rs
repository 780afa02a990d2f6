//! `troupe cluster submit`: a task is a stored session with work in it, and a workflow that names it.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};

use clap::builder::NonEmptyStringValueParser;
use troupe_kernel::Fault;
use troupe_messages::agent::Options;
use troupe_messages::content::Message;
use troupe_messages::frontend::complain;
use troupe_messages::host::{Host, Loader};
use troupe_messages::ids::{RunId, SessionId};
use troupe_messages::llm::DefaultModel;
use troupe_messages::log::{Draft, Header, now};
use troupe_messages::records::{InboxSpliced, Queue};
use troupe_messages::session::Durability;
use troupe_messages::subagent::Budget;
use troupe_messages::workflow::{RunStart, Workflow, Workflows};
use troupe_text::saved;

use super::client::Client;
use super::{milliseconds, print};
use crate::brief::{Brief, DEFAULT_FAILOVER_MS, DEFAULT_QUEUE};
use crate::git::{self, Source};
use crate::link::Address;

const MAX_PROMPT_MIB: u64 = 32;
const MAX_SCRIPT_MIB: u64 = 4;
const MAX_ARGS_MIB: u64 = 16;
/// Below this, a worker that is merely busy would lose its sessions.
const SHORTEST_FAILOVER_MS: u64 = 2_000;
const LONGEST_FAILOVER_MS: u64 = 3_600_000;

/// A new task.
#[derive(clap::Args)]
pub struct Submit {
    /// The prompt. Without one, or with `-`, it is read from stdin
    #[arg(conflicts_with = "workflow")]
    prompt: Vec<String>,
    /// Run this script instead: a JavaScript file, or a name from `troupe workflow list`
    #[arg(long, value_name = "FILE")]
    workflow: Option<PathBuf>,
    /// The script's `args`: JSON, or `@FILE` to read it from a file
    #[arg(long, value_name = "JSON", requires = "workflow")]
    args: Option<String>,
    /// Follow the task to its end, as `watch` does; its id then goes to stderr
    #[arg(long)]
    watch: bool,
    /// The workspace, at the same path on every worker [default: the current folder]
    #[arg(long, value_name = "DIR", conflicts_with = "git")]
    workspace: Option<PathBuf>,
    /// Work in a checkout of this repository, and push the result to it as the branch troupe/ID
    #[arg(long, value_name = "URL", value_parser = repository)]
    git: Option<String>,
    /// The branch, tag or commit to start from [default: HEAD]
    #[arg(long = "ref", value_name = "REF", requires = "git", value_parser = revision)]
    start: Option<String>,
    /// Where workers keep checkouts [default: /var/tmp/troupe-checkouts]
    #[arg(long, value_name = "DIR", requires = "git")]
    checkouts: Option<PathBuf>,
    /// The agent preset, such as `standard` or `minimal`
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,
    /// The task queue whose workers run it
    #[arg(long, value_name = "NAME", default_value = DEFAULT_QUEUE, value_parser = NonEmptyStringValueParser::new())]
    queue: String,
    /// How long a silent worker keeps its agents, from 2s to 1h [default: 15s]
    #[arg(long, value_name = "TIME", value_parser = failover)]
    failover_after: Option<u64>,
    #[command(flatten)]
    limits: Limits,
}

/// A budget for a task and all of its agents, on whichever workers they run.
#[derive(clap::Args)]
pub struct Limits {
    /// The most that the task and its agents may cost, in US dollars
    #[arg(long, value_name = "USD", value_parser = cost)]
    max_cost: Option<f64>,
    /// The most tokens that they may use, input and output together
    #[arg(long, value_name = "N")]
    max_tokens_total: Option<std::num::NonZeroU64>,
    /// The most model requests that they may make
    #[arg(long, value_name = "N")]
    max_steps: Option<std::num::NonZeroU64>,
    /// The longest that they may work, such as `90s` or `1h 30m`
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    max_time: Option<u64>,
}

impl Limits {
    /// `stored` with these limits in the place of its own, unless that changes nothing.
    pub(super) fn over(&self, stored: Budget) -> Option<Budget> {
        let mut given = Budget::default();
        (given.max_cost, given.max_time_ms) = (self.max_cost, self.max_time);
        (given.max_tokens, given.max_steps) = (self.max_tokens_total.map(u64::from), self.max_steps.map(u64::from));
        Some(given.or(&stored)).filter(|budget| *budget != stored)
    }
}

fn cost(text: &str) -> Result<f64, &'static str> {
    match text.trim_start_matches('$').parse::<f64>() {
        Ok(dollars) if dollars.is_normal() && dollars > 0.0 => Ok(dollars),
        _ => Err("give an amount above zero, such as 2.50"),
    }
}

fn failover(text: &str) -> Result<u64, &'static str> {
    let within = |time: &u64| (SHORTEST_FAILOVER_MS..=LONGEST_FAILOVER_MS).contains(time);
    Some(milliseconds(text)?).filter(within).ok_or("give a time from 2s to 1h")
}

/// Git would take a leading dash for a flag.
fn repository(text: &str) -> Result<String, &'static str> {
    Some(text.to_owned()).filter(|text| !text.is_empty() && !text.starts_with('-')).ok_or("give a URL or a path")
}

fn revision(text: &str) -> Result<String, &'static str> {
    let is_plain = |text: &String| !text.contains([':', '*', '+', '^', '~']);
    repository(text).ok().filter(is_plain).ok_or("give the name of a branch or tag, or a whole commit id")
}

impl Client {
    pub(super) async fn submit(&self, submit: Submit) -> Result<u8, Fault> {
        let (host, id) = (self.ctx.service::<Host>()?, SessionId::from(format!("task-{}", SessionId::random())));
        let failover_ms = submit.failover_after.unwrap_or(DEFAULT_FAILOVER_MS);
        let brief =
            Brief { queue: submit.queue.clone(), failover_ms, git: submit.source(&host, &id)?, ..Brief::default() };
        let workspace = match (&brief.git, &submit.checkouts, &submit.workspace) {
            (Some(_), Some(checkouts), _) => git::workspace(&host.cwd.join(checkouts), &id),
            (Some(_), None, _) => git::workspace(Path::new("/var/tmp/troupe-checkouts"), &id),
            // The workers need it, and this machine need not have it.
            (None, _, Some(given)) => host.cwd.join(given).canonicalize().unwrap_or_else(|_| host.cwd.join(given)),
            (None, _, None) => host.cwd.clone(),
        };
        let (header, records) = (Header::new(id.clone(), workspace), self.opening(&host, &submit).await?);

        // Stored without an agent, so that the workers' policy binds it and nothing of it runs here.
        let (sessions, stored) = (self.sessions.clone(), header.clone());
        let store = async move |ctx| sessions.create(&ctx, stored).await?.append_all(Durability::Synced, records).await;
        self.ctx.run("submit", store).await??;
        self.desk.write(Brief::key(&id), &brief).await?;
        let unsent = |error| format!("{error}; the task is stored, and `troupe cluster resume {id}` starts it");
        self.link.post(&Address::of(&header), &brief, None).await.map_err(unsent)?;
        if !submit.watch {
            return print(id).map(|()| 0);
        }
        complain(&format!("task {id}; it goes on if you stop watching"));
        self.watch(&header, false).await
    }

    /// The first events of the task's log.
    async fn opening(&self, host: &Host, submit: &Submit) -> Result<Vec<Draft>, Fault> {
        let (mut records, mut options) = (Vec::new(), Options::default());
        if let Some(preset) = &submit.preset {
            self.ctx.service::<dyn Loader>()?.preset(preset)?;
            options.preset = Some(preset.clone());
        }
        if host.model.is_some() {
            options.model = Some(self.ctx.service::<DefaultModel>()?.config.clone());
        }
        // With none, the first worker pins its own defaults.
        if options != Options::default() {
            records.push(options.into());
        }
        records.extend(submit.limits.over(Budget::default()).map(Draft::from));
        records.push(match &submit.workflow {
            Some(file) => self.run_of(host, file, submit.args.as_deref()).await?.into(),
            None => {
                let prompt = Message::user(read_prompt(submit.prompt.clone()).await?);
                InboxSpliced::new(Queue::NextTurn, 0, 0, vec![prompt.into()]).into()
            }
        });
        Ok(records)
    }

    async fn run_of(&self, host: &Host, file: &Path, args: Option<&str>) -> Result<RunStart, Fault> {
        let engine =
            self.ctx.service::<dyn Workflows>().map_err(|_| "workflows are off; enable the row `workflow-ptc`")?;
        let (path, name) = (host.cwd.join(file), file.file_stem().unwrap_or_default().to_string_lossy());
        let mut workflow = match engine.shipped().into_iter().find(|shipped| Path::new(&shipped.name) == file) {
            Some(shipped) if !path.is_file() => shipped,
            _ => Workflow::new(name, read(Some(path), MAX_SCRIPT_MIB).await?),
        };
        if let Some(given) = args {
            let text = match given.strip_prefix('@') {
                Some(file) => read(Some(host.cwd.join(file)), MAX_ARGS_MIB).await?,
                None => given.to_owned(),
            };
            workflow.args = saved::json(text.as_bytes()).map_err(|reason| format!("--args: {reason}"))?;
        }
        // Deeper than it will lie in the log, so that what is stored can be read back.
        let stored = serde_json::json!([[[[workflow.args]]]]).to_string();
        serde_json::from_str::<serde_json::Value>(&stored).map_err(|_| "--args is nested too deep")?;
        Ok(RunStart::new(RunId::random(), workflow, now()))
    }
}

impl Submit {
    fn source(&self, host: &Host, id: &SessionId) -> Result<Option<Source>, Fault> {
        let Some(given) = &self.git else { return Ok(None) };
        // Over HTTP, a token often stands in the place of the user's name.
        let has_secret = |url: temporalio_client::Url| {
            url.password().is_some() || (url.scheme().starts_with("http") && !url.username().is_empty())
        };
        if temporalio_client::Url::parse(given).is_ok_and(has_secret) {
            return Err(
                "--git must not hold credentials, as it is stored; give workers an ssh key or a credential helper"
                    .into(),
            );
        }
        let url = host.cwd.join(given).canonicalize().map_or_else(|_| given.clone(), |path| path.display().to_string());
        let from = self.start.clone().unwrap_or_else(|| "HEAD".to_owned());
        Ok(Some(Source { url, from, base: None, branch: format!("troupe/{id}") }))
    }
}

/// The words, or else standard input.
pub(super) async fn read_prompt(words: Vec<String>) -> Result<String, Fault> {
    if words == ["-"] || (words.is_empty() && !std::io::stdin().is_terminal()) {
        return read(None, MAX_PROMPT_MIB).await;
    }
    let prompt = Some(words.join(" ")).filter(|prompt| !prompt.trim().is_empty());
    Ok(prompt.ok_or("no prompt was given; pass one as an argument, or on stdin")?)
}

/// The text of a file or of standard input, which must hold something.
async fn read(file: Option<PathBuf>, limit_mib: u64) -> Result<String, Fault> {
    let name = file.as_ref().map_or_else(|| "the prompt on stdin".to_owned(), |file| file.display().to_string());
    // A thread of its own, since a pooled one that waits for input would hold up the exit after a signal.
    let (done, input) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().name("troupe-input".into()).spawn(move || {
        let source: std::io::Result<Box<dyn Read>> = match file {
            Some(file) => std::fs::File::open(file).map(|file| Box::new(file) as _),
            None => Ok(Box::new(std::io::stdin())),
        };
        let mut bytes = Vec::new();
        let read = source.and_then(|source| source.take((limit_mib << 20) + 1).read_to_end(&mut bytes));
        let _ = done.send(read.map(|_| bytes));
    })?;
    let bytes = input.await?.map_err(|error| format!("cannot read {name}: {error}"))?;
    if bytes.len() as u64 > limit_mib << 20 {
        return Err(format!("{name} is over {limit_mib} MiB; let agents read large data from files").into());
    }
    match saved::text(&bytes).map_err(|reason| format!("{name}: {reason}"))? {
        text if text.trim().is_empty() => Err(format!("{name} is empty").into()),
        text => Ok(text.to_owned()),
    }
}
