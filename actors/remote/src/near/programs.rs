//! The far host's programs, as the `subprocess` seam.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitStatus, Output};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use tokio::io::AsyncRead;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::io::{InspectWriter, ReaderStream, StreamReader};
use tokio_util::sync::{CancellationToken, DropGuard};
use troupe_kernel::Ctx;
use troupe_messages::subprocess::{Child, Command, ProcessError, ProcessTree, Signal, Subprocess, Terminal};

use super::Local;
use super::link::{Connection, Link};
use crate::channel::{Channel, Reader, receive, send};
use crate::protocol::{Order, Pipe, Refusal, Report, Request, Started, TerminalState};

const READ_BYTES: usize = 16 << 10;
/// How long killed processes get to disappear, and the news of it to arrive.
const KILL_PATIENCE: Duration = Duration::from_secs(7);
/// The status of a program that died of SIGKILL.
const KILLED: i32 = 9;

pub(super) struct Programs {
    pub(super) ctx: Ctx,
    pub(super) link: Arc<Link>,
}

impl Programs {
    /// This machine's provider, if the command is to stay here. One that would take a key across is refused.
    async fn stays(&self, command: &Command) -> Result<Option<Arc<dyn Subprocess>>, ProcessError> {
        let refused =
            |why: String| ProcessError::Program { program: command.program.clone(), source: io::Error::other(why) };
        let local = self.ctx.await_service::<Local>().await.map_err(|error| refused(error.to_string()))?.0.clone();
        if command.local {
            return Ok(Some(local));
        }
        match command.env.iter().find(|(name, value)| local.is_key(name, &value.to_string_lossy())) {
            Some((name, _)) => Err(refused(format!(
                "{name} holds a key, and no key is sent to the remote host. Set the variable there, and list it in \
                 `passEnv` of the row `remote`"
            ))),
            None => Ok(None),
        }
    }
}

#[async_trait]
impl Subprocess for Programs {
    async fn spawn(&self, command: Command) -> Result<Child, ProcessError> {
        if let Some(local) = self.stays(&command).await? {
            return local.spawn(command).await;
        }
        let (in_terminal, interactive) = (command.terminal.is_some(), command.interactive);
        let connection = self.link.connection().await?;
        let (started, control) = connection.ask::<Result<Started, Refusal>>(Request::Spawn(command)).await?;
        let Started { id, terminal } = started?;
        let attach = |pipe| connection.ask::<()>(Request::Attach(id, pipe));
        let (((), main), ((), errors)) = tokio::try_join!(attach(Pipe::Main), attach(Pipe::Errors))?;

        let (orders, queue) = mpsc::unbounded_channel();
        let progress = watch::Sender::new(Progress { status: None, gone: false, lost: None, terminal });
        let program = Arc::new(Program { connection, progress, orders, typed: AtomicU64::new(0) });
        let dropped = CancellationToken::new();
        let following = Follower(program.clone()).follow(control, queue);
        let tree = Tree { program: program.clone(), _kill: dropped.clone().drop_guard() };
        self.ctx.detach(async move { _ = dropped.run_until_cancelled(following).await });

        let typist = program.clone();
        let count = move |bytes: &[u8]| _ = typist.typed.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        let stdin = (interactive || in_terminal).then(|| Box::new(InspectWriter::new(main.writer, count)) as _);
        let (stdout, stderr) = (program.output(main.reader, in_terminal), program.output(errors.reader, false));
        let mut child = Child::new(stdin, stdout, stderr, Box::new(tree));
        child.terminal = in_terminal.then(|| Box::new(FarTerminal(program)) as _);
        Ok(child)
    }

    async fn output(&self, command: Command, limit: Duration) -> Result<Output, ProcessError> {
        if let Some(local) = self.stays(&command).await? {
            return local.output(command, limit).await;
        }
        let connection = self.link.connection().await?;
        let (status, mut channel) = connection.ask::<Result<i32, Refusal>>(Request::Output(command, limit)).await?;
        Ok(Output {
            status: ExitStatus::from_raw(status?),
            stdout: connection.bytes(&mut channel.reader).await?,
            stderr: connection.bytes(&mut channel.reader).await?,
        })
    }

    fn is_key(&self, name: &str, value: &str) -> bool {
        self.ctx.service::<Local>().map_or(true, |local| local.0.is_key(name, value))
    }
}

/// What the far end has told of a program.
struct Progress {
    status: Option<i32>,
    gone: bool,
    lost: Option<String>,
    terminal: TerminalState,
}

struct Program {
    connection: Arc<Connection>,
    progress: watch::Sender<Progress>,
    orders: mpsc::UnboundedSender<Order>,
    /// How many bytes have been sent to its input.
    typed: AtomicU64,
}

impl Program {
    async fn until(&self, reached: fn(&Progress) -> bool) {
        let _ = self.progress.subscribe().wait_for(reached).await;
    }

    /// Notes that one of its channels has failed, and gives the cause.
    async fn lose(&self, error: io::Error) -> String {
        let trouble = self.connection.trouble(error).await;
        self.progress.send_modify(|progress| progress.lost = Some(trouble.to_string()));
        trouble.cause()
    }

    /// A stream that ends when the link is lost. A terminal then shows why.
    fn output(self: &Arc<Self>, reader: Reader, in_terminal: bool) -> Box<dyn AsyncRead + Send + Unpin> {
        let program = self.clone();
        let chunks = ReaderStream::with_capacity(reader, READ_BYTES).or_else(move |error| {
            let program = program.clone();
            async move {
                let notice = format!("\r\n[{}]\r\n", program.lose(error).await);
                io::Result::Ok(if in_terminal { notice.into() } else { Bytes::new() })
            }
        });
        Box::new(StreamReader::new(Box::pin(chunks)))
    }
}

/// Holds a program's own channel. However that ends, the far end kills the program.
struct Follower(Arc<Program>);

impl Follower {
    async fn follow(self, Channel { mut writer, mut reader }: Channel, mut orders: mpsc::UnboundedReceiver<Order>) {
        let ordering = async {
            while let Some(order) = orders.recv().await {
                send(&mut writer, order).await?;
            }
            Ok(())
        };
        let hearing = async {
            loop {
                match receive(&mut reader).await? {
                    Report::Exited(status) => self.0.progress.send_modify(|progress| progress.status = Some(status)),
                    Report::Terminal(state) => self.0.progress.send_modify(|progress| progress.terminal = state),
                    Report::Gone => return io::Result::Ok(()),
                }
            }
        };
        let followed = tokio::select! {
            biased;
            heard = hearing => heard,
            failed = ordering => failed,
        };
        if let Err(error) = followed {
            self.0.lose(error).await;
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.0.progress.send_modify(|progress| progress.gone = true);
    }
}

struct Tree {
    program: Arc<Program>,
    _kill: DropGuard,
}

#[async_trait]
impl ProcessTree for Tree {
    async fn exit(&self) -> ExitStatus {
        self.program.until(|progress| progress.status.is_some() || progress.gone).await;
        ExitStatus::from_raw(self.program.progress.borrow().status.unwrap_or(KILLED))
    }

    async fn gone(&self) {
        self.program.until(|progress| progress.gone).await;
    }

    async fn terminate(&self, grace: Duration) {
        let _ = self.program.orders.send(Order::Terminate(grace));
        let _ = timeout(grace.saturating_add(KILL_PATIENCE), self.gone()).await;
    }

    fn lost(&self) -> Option<String> {
        self.program.progress.borrow().lost.clone()
    }
}

struct FarTerminal(Arc<Program>);

impl Terminal for FarTerminal {
    fn foreground(&self) -> Option<u32> {
        self.0.progress.borrow().terminal.foreground
    }

    fn has_unread_input(&self) -> bool {
        let state = self.0.progress.borrow().terminal;
        state.unread || state.typed < self.0.typed.load(Ordering::Relaxed)
    }

    fn signal(&self, signal: Signal) -> io::Result<()> {
        self.0.orders.send(Order::Signal(signal)).map_err(|_| io::Error::other("its programs have ended"))
    }
}
