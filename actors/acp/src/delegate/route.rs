//! A request of a delegated child, served by one run of the other program.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use troupe_kernel::{Ctx, Fault, describe};
use troupe_messages::agent::Agent;
use troupe_messages::content::{History, Message, Role};
use troupe_messages::host::Host;
use troupe_messages::llm::{Adapter, Chunk, Chunks, Failure, Purpose, Request};
use troupe_messages::log::Record;
use troupe_messages::policy::{Mode, SandboxPolicy};
use troupe_messages::records::At;
use troupe_messages::remote;
use troupe_messages::subprocess::{Command, Subprocess};

use super::link::Link;
use super::{Program, Sandbox};

/// No retry policy knows this code, so a task that may have had effects is not run again.
const FAILED: &str = "DELEGATE_FAILED";
const CHUNK_BACKLOG: usize = 64;

/// The other program is about to start. It is on disk first.
#[derive(Serialize, Deserialize)]
struct Started(At);

impl Record for Started {
    const TYPE: &'static str = "delegate/start";
}

pub(super) struct Delegate(pub(super) Arc<Program>);

impl Adapter for Delegate {
    fn stream(&self, request: Request) -> Chunks {
        let Some(agent) = request.agent.filter(|_| request.purpose == Purpose::Step) else {
            let refusal = Failure::new(FAILED, format!("`{}` only serves subagents", self.0.name));
            return futures::stream::iter([Err(refusal)]).boxed();
        };
        let (sender, mut chunks) = mpsc::channel(CHUNK_BACKLOG);
        let (program, task, owner) = (self.0.clone(), task(&request.history), agent.ctx());
        // It outlives the stream, so that a cancelled child is quiet only once its processes are gone.
        let busy = agent.busy();
        agent.ctx().detach(async move {
            let (name, replies) = (program.name.clone(), sender.clone());
            let work = move |ctx| async move { program.run(&ctx, &agent, &task, replies).await };
            if let Err(fault) =
                owner.run(format!("delegate:{name}"), work).await.unwrap_or_else(|error| Err(error.into()))
            {
                let _ = sender.send(Err(Failure::new(FAILED, format!("{name}: {}", describe(&*fault))))).await;
            }
            drop(busy);
        });
        futures::stream::poll_fn(move |context| chunks.poll_recv(context)).boxed()
    }
}

/// The program starts afresh each time, so a later message comes with all that was said before.
fn task(history: &History) -> String {
    let said = |message: &&Message| {
        message.role == Role::Assistant || matches!(message.source.kind.as_str(), "user" | "agent-message")
    };
    let messages: Vec<_> = history.iter().map(|node| &*node.message).filter(said).collect();
    if let [only] = messages[..] {
        return only.text();
    }
    let entry = |message: &&Message| match message.role {
        Role::Assistant => format!("\n\n## You\n{}", message.text()),
        _ => format!("\n\n## Me\n{}", message.text()),
    };
    format!(
        "Here is our conversation so far. Go on from my last message.{}",
        messages.iter().map(entry).collect::<String>()
    )
}

impl Program {
    async fn run(
        &self,
        ctx: &Ctx,
        agent: &Agent,
        task: &str,
        replies: mpsc::Sender<Result<Chunk, Failure>>,
    ) -> Result<(), Fault> {
        let session = agent.session();
        let at = session.state().at;
        if session.state().latest::<Started>().is_some_and(|started| started.0 == at) {
            return Err("it was interrupted and was not run again, since it may have done some or all of the task. \
                        Check its effects, and send it a message to go on"
                .into());
        }
        let command = self.command(ctx, agent).await?;
        let (directory, subprocess) = (command.cwd.clone(), ctx.await_service::<dyn Subprocess>().await?);
        session.commit(Started(at)).await?;
        let child = subprocess.spawn(command).await.map_err(|error| {
            format!("{}. Install it, or mend `command` in the row of this provider", describe(&error))
        })?;
        let mut link = Link::new(child, directory, session, replies.clone());
        let finish = tokio::select! {
            finish = self.protocol.converse(&mut link, task) => Some(finish),
            () = replies.closed() => None,
        };
        link.close(finish, self.grace).await
    }

    /// The command, within the child's limits.
    async fn command(&self, ctx: &Ctx, agent: &Agent) -> Result<Command, Fault> {
        let policy = ctx.await_service::<dyn SandboxPolicy>().await?;
        let mut limits = policy.limits(agent).await.map_err(|error| error.message)?;
        let sandbox = if limits.mode == Mode::DangerFullAccess { Sandbox::ItsOwn } else { Sandbox::Ours };
        let mut command = Command::new(&self.command, self.cwd.clone().unwrap_or_else(|| agent.cwd())).interactive();
        if sandbox == Sandbox::Ours {
            if !limits.network {
                let mode = limits.mode;
                return Err(format!("it needs the network for its model, which the sandbox ({mode}) closes").into());
            }
            let (disk, here, host) = (remote::disk(ctx).await, ctx.service::<Host>()?, remote::host(ctx)?);
            // On another host, it keeps its state in the home there.
            let placed = |path: &PathBuf| {
                let below = here.var("HOME").and_then(|home| path.strip_prefix(home).ok()).zip(host.var("HOME"));
                below.map_or_else(|| path.clone(), |(below, home)| Path::new(home).join(below))
            };
            for directory in &self.state.iter().map(placed).chain(limits.temp.clone()).collect::<Vec<_>>() {
                let made = disk.make_directory(directory, 0o700).await;
                made.map_err(|error| format!("cannot make {}: {error}", directory.display()))?;
                limits.writable.push(disk.canonicalize(directory).await?);
            }
            if let Some(temp) = &limits.temp {
                // Claude Code does not go by the usual variable.
                command = command.env("TMPDIR", temp).env("CLAUDE_CODE_TMPDIR", temp);
            }
        }
        command.env.extend(self.env.iter().map(|(name, value)| (name.clone(), value.into())));
        Ok(command.args(&self.args).args(self.protocol.arguments(sandbox)).confined(limits))
    }
}
