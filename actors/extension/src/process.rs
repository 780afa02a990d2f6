//! A plugin that is a program, speaking JSON-RPC on its standard input and output.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead, LinesCodec, LinesCodecError};
use troupe_kernel::{Ctx, Fault, Plugin, Service};
use troupe_messages::host::Host;
use troupe_messages::ids::RunId;
use troupe_messages::subprocess::{Child, Command, ProcessTree, Subprocess};

use crate::bridge::{self, MAX_LINE, Options, Transport};
use crate::rate_limit::{LOG_BYTES, RateLimit, log_line};

/// The file is a link to `python/`, which `cargo package` replaces with a copy.
const PYTHON_HELPER: &str = include_str!("troupe_plugin.py");
/// How long it may take to end once it is asked to.
const GRACE: Duration = Duration::from_secs(1);
/// How long it may leave a message unread.
const WRITE_LIMIT: Duration = Duration::from_secs(300);

/// Runs a program as a plugin, with your rights and outside the sandbox. All agents share it.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ProcessPlugin {
    /// The program and its arguments. No shell reads them.
    pub(crate) command: Vec<String>,
    /// Where it runs, and relative paths start. Default: the folder of the patch.
    #[serde(default)]
    pub(crate) cwd: PathBuf,
    /// Variables to set. It inherits none that looks like a key.
    #[serde(default)]
    pub(crate) env: BTreeMap<String, String>,
    /// Files, besides its main one, whose change restarts it.
    #[serde(default)]
    pub(crate) watch: Vec<PathBuf>,
    /// Handed to the plugin.
    #[serde(default)]
    pub(crate) config: Value,
}

impl Plugin for ProcessPlugin {
    const NAME: &'static str = "process-plugin";
    const INJECT: &'static [&'static str] = &[Host::KEY, <dyn Subprocess>::KEY];
    const FOREIGN: bool = true;

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let command = self.command(&*ctx.service::<Host>()?).await?;
        let Child { stdin, stdout, stderr, tree, .. } = ctx.service::<dyn Subprocess>()?.spawn(command).await?;
        let tree = Arc::<dyn ProcessTree>::from(tree);
        let ending = tree.clone();
        ctx.defer(async move { ending.terminate(GRACE).await });

        let (outgoing, to_write) = mpsc::unbounded_channel();
        let (lines, incoming) = mpsc::channel(16);
        let stdin = stdin.ok_or("it has no standard input")?;
        let name = ctx.cell().name().to_owned();
        ctx.detach(async move {
            let mut last_line = String::new();
            let talk = async { tokio::try_join!(read(stdout, &lines), log(&name, stderr, &mut last_line)) };
            let violation = tokio::select! {
                ended = talk => ended.err(),
                stuck = write(stdin, to_write) => Some(stuck),
                // What it started may hold its pipes open.
                () = async { tree.exit().await; tokio::time::sleep(GRACE).await } => None,
            };
            let cause = match violation {
                Some(violation) => violation,
                None => match timeout(GRACE, tree.exit()).await {
                    Ok(status) => format!("it ended ({status}) {last_line}").trim_end().to_owned(),
                    Err(_) => "it closed its output".to_owned(),
                },
            };
            let _ = lines.send(Err(cause)).await;
        });
        bridge::connect(&ctx, Transport { outgoing, incoming }, Options { config: self.config.clone(), author: None })
            .await
    }
}

impl ProcessPlugin {
    async fn command(&self, host: &Host) -> Result<Command, Fault> {
        let (program, arguments) = self.command.split_first().ok_or("`command` needs at least a program")?;
        let cwd = host.cwd.join(&self.cwd);
        if let Some(missing) = self.watch.iter().map(|file| cwd.join(file)).find(|file| !file.exists()) {
            return Err(format!("`watch` names {}, which does not exist", missing.display()).into());
        }
        let program = if program.contains('/') { cwd.join(program) } else { program.into() };
        let library = host.home.join("lib/python");
        if let Err(error) = install_helper(&library).await {
            tracing::warn!("Python plugins will not find `troupe_plugin` in {}: {error}", library.display());
        }
        let own_path = self.env.get("PYTHONPATH").map(String::as_str).or(host.var("PYTHONPATH"));
        let path = std::env::join_paths(own_path.into_iter().flat_map(std::env::split_paths).chain([library]))?;
        let command =
            Command::new(program, cwd).args(arguments).interactive().local().env("PYTHONDONTWRITEBYTECODE", "1");
        Ok(self.env.iter().fold(command, |command, (name, value)| command.env(name, value)).env("PYTHONPATH", path))
    }
}

/// So that the binary is all that a Python plugin needs.
async fn install_helper(library: &Path) -> std::io::Result<()> {
    let file = library.join("troupe_plugin.py");
    if tokio::fs::read(&file).await.is_ok_and(|present| present == PYTHON_HELPER.as_bytes()) {
        return Ok(());
    }
    let draft = library.join(format!(".{}", RunId::random()));
    tokio::fs::DirBuilder::new().recursive(true).mode(0o700).create(library).await?;
    tokio::fs::write(&draft, PYTHON_HELPER).await?;
    tokio::fs::rename(draft, file).await
}

async fn read(stdout: impl AsyncRead + Unpin, lines: &mpsc::Sender<Result<String, String>>) -> Result<(), String> {
    let mut frames = FramedRead::new(stdout, LinesCodec::new_with_max_length(MAX_LINE));
    while let Some(line) = frames.next().await {
        let line = line.map_err(|error| match error {
            LinesCodecError::MaxLineLengthExceeded => format!("it wrote a line of more than {} MiB", MAX_LINE >> 20),
            LinesCodecError::Io(error) => format!("its output cannot be read: {error}"),
        })?;
        let _ = lines.send(Ok(line)).await;
    }
    Ok(())
}

async fn log(name: &str, stderr: impl AsyncRead + Unpin, last: &mut String) -> Result<(), String> {
    let mut frames =
        FramedRead::new(stderr, AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), LOG_BYTES));
    let mut limit = RateLimit::new(LOG_BYTES);
    while let Some(line) = frames.next().await {
        let line = line.map_err(|_| "it flooded its log")?;
        let line = String::from_utf8_lossy(&line);
        log_line(name, &line, &mut limit)?;
        *last = format!("{line:.500}");
    }
    Ok(())
}

/// Ends only if the program has stopped reading, and yet lives.
async fn write(mut stdin: impl AsyncWrite + Unpin, mut lines: mpsc::UnboundedReceiver<String>) -> String {
    while let Some(mut line) = lines.recv().await {
        line.push('\n');
        if timeout(WRITE_LIMIT, stdin.write_all(line.as_bytes())).await.is_err() {
            return format!("it read nothing for {WRITE_LIMIT:?}");
        }
    }
    std::future::pending().await
}
