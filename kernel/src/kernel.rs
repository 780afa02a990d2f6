//! Starting and stopping a private actix system.

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::cell::{Deadlines, Workers};
use crate::ctx::Ctx;
use crate::events::Parallel;

/// How many undo deadlines a listener of [`Stopping`] may take, since it may have thousands of agents to close.
const STOPPING_UNDOS: u32 = 6;

/// A running actor system, on threads of its own so that any program can hold one or several.
///
/// Dropping the last clone stops it in the background; [`Kernel::shutdown`] also waits.
#[derive(Clone)]
pub struct Kernel(Arc<Running>);

struct Running {
    root: Ctx,
    thread: Mutex<Option<JoinHandle<()>>>,
    ended: CancellationToken,
}

/// Sent as a shutdown begins, while every plugin still runs: the moment to put work down.
#[non_exhaustive]
pub struct Stopping;

impl Parallel for Stopping {
    const NAME: &'static str = "kernel/stopping";
}

/// Settings for a [`Kernel`].
#[derive(Debug, Clone)]
pub struct KernelBuilder {
    arbiters: Option<NonZeroUsize>,
    deadlines: Deadlines,
}

impl KernelBuilder {
    /// How many arbiters agents are spread over. Default: one per core.
    pub fn arbiters(self, count: NonZeroUsize) -> Self {
        Self { arbiters: Some(count), ..self }
    }

    /// How long one effect may take to undo before it is abandoned. Default: 10 s.
    pub fn undo_deadline(mut self, limit: Duration) -> Self {
        self.deadlines.undo = limit;
        self
    }

    /// How long a policy may take to restart and answer before it counts as a no. Default: 30 s.
    pub fn policy_deadline(mut self, limit: Duration) -> Self {
        self.deadlines.policy = limit;
        self
    }

    /// How long any other call waits for an actor that is down, before it fails. Default: 15 s.
    pub fn restart_deadline(mut self, limit: Duration) -> Self {
        self.deadlines.restart = limit;
        self
    }

    /// Starts the threads. Works inside or outside any async runtime.
    pub fn start(self) -> io::Result<Kernel> {
        let spread = self.arbiters.or_else(|| thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
        let (send_root, root) = std::sync::mpsc::channel();
        let ended = CancellationToken::new();
        let end_on_exit = ended.clone().drop_guard();
        let thread = thread::Builder::new().name("troupe-system".into()).spawn(move || {
            let _end_on_exit = end_on_exit;
            let system = actix::System::new();
            let (workers, arbiters) = match Workers::start(spread, self.deadlines) {
                Ok(started) => started,
                Err(error) => return drop(send_root.send(Err(error))),
            };
            let root = Ctx::root(workers.clone());
            root.adopt::<()>(Box::new(|_| async { Ok(Some(())) }.boxed_local()));
            let _ = send_root.send(Ok(root.clone()));
            system.block_on(async {
                tokio::select! {
                    _ = root.cell().finished() => {}
                    () = workers.watchdog() => {}
                }
            });
            for arbiter in arbiters {
                arbiter.stop();
                let _ = arbiter.join();
            }
        })?;
        let root = root.recv().map_err(io::Error::other)??;
        Ok(Kernel(Arc::new(Running { root, thread: Mutex::new(Some(thread)), ended })))
    }
}

impl Kernel {
    /// The default settings.
    pub fn builder() -> KernelBuilder {
        let deadlines = Deadlines {
            undo: Duration::from_secs(10),
            policy: Duration::from_secs(30),
            restart: Duration::from_secs(15),
        };
        KernelBuilder { arbiters: None, deadlines }
    }

    /// The global scope, and the cell above all others. If a failure escalates this far, the kernel ends.
    pub fn root(&self) -> &Ctx {
        &self.0.root
    }

    /// Stops every actor in order and waits for the threads to end. Do not call it from an actor.
    pub async fn shutdown(&self) {
        self.0.begin_shutdown();
        self.0.ended.cancelled().await;
        if let Some(thread) = self.0.thread.lock().take() {
            let _ = thread.join();
        }
    }
}

impl Running {
    fn begin_shutdown(&self) {
        let root = self.root.clone();
        self.root.detach(async move {
            let limit = root.workers().deadlines.undo.saturating_mul(STOPPING_UNDOS);
            if let Err(error) = root.parallel_now(Stopping, limit).await {
                tracing::warn!("while stopping: {error}");
            }
            root.cell().request_stop();
        });
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.begin_shutdown();
    }
}
