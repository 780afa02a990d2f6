//! The actor that starts agents, one for each id, and loads them again if their pool crashes.
//!
//! It alone writes the table of agents, which others read. The table holds only addresses, and outlives this actor
//! and its row; each life starts by monitoring what is in it.

use std::sync::Arc;

use tokio::sync::oneshot;
use troupe_kernel::{Actor, ActorCtx, Address, Cell, Ctx, OnLimit, Reply, Spec, State};
use troupe_messages::agent::{AgentError, AgentHandle};
use troupe_messages::ids::SessionId;

use crate::agent::{self, Entry, Environment, Handle, Load};

pub(crate) enum Message {
    /// Gives the load back if the id is taken.
    Start { handle: Arc<Handle>, load: Load, loader: oneshot::Sender<AgentError>, reply: Reply<Result<Cell, Load>> },
    /// An agent's cell is about to end. Only then is it monitored, which spares each live agent a task.
    Ending(SessionId),
    /// An agent's cell has ended.
    Down(Entry),
}

pub(crate) struct AgentDirectory {
    ctx: ActorCtx<Self>,
    environment: Arc<Environment>,
}

struct TellEnding {
    directory: Address<AgentDirectory>,
    id: SessionId,
}

impl Drop for TellEnding {
    fn drop(&mut self) {
        self.directory.tell(Message::Ending(self.id.clone()));
    }
}

impl AgentDirectory {
    /// Call it after the pool is started, so that it stops first and takes the row's own end for no crash.
    pub(crate) fn spawn(row: &Ctx, environment: Arc<Environment>) -> Address<Self> {
        row.spawn_actor(Spec::new("directory").on_limit(OnLimit::Persist), move |ctx| {
            let directory = Self { ctx, environment: environment.clone() };
            for entry in environment.table.iter() {
                directory.monitor(entry.clone());
            }
            async { Ok(directory) }
        })
    }

    fn start(&self, handle: Arc<Handle>, load: Load, loader: Option<oneshot::Sender<AgentError>>) -> Cell {
        let id = handle.header().id.clone();
        let ending = TellEnding { directory: self.ctx.address().clone(), id: id.clone() };
        // Under the table's lock, so that the agent cannot run before it can be found.
        let slot = self.environment.table.entry(id);
        let cell = agent::spawn(self.environment.clone(), handle.clone(), load, loader, ending);
        slot.insert(Entry { handle, cell: cell.clone() });
        cell
    }

    fn monitor(&self, entry: Entry) {
        let pool = self.environment.pool.cell().clone();
        self.ctx.pipe(async move {
            entry.cell.finished().await;
            pool.wait_for(|status| status.state == State::Running).await;
            Message::Down(entry)
        });
    }

    /// An agent that was neither closed nor given up on went down with an actor above it. Its handle gets a new actor.
    fn reload_or_forget(&self, Entry { handle, cell }: Entry) {
        let is_shutting_down = self.environment.pool.cell().status().state.is_final();
        let is_current = self.environment.table.get(&handle.header().id).is_some_and(|entry| entry.cell == cell);
        if !is_current {
            return;
        }
        if handle.has_started() && !handle.is_closed() && cell.status().state == State::Stopped && !is_shutting_down {
            self.start(handle, Load::wake(), None);
        } else {
            handle.mark_closed();
            self.environment.table.remove(&handle.header().id);
        }
    }

    fn is_free(&self, handle: &Handle) -> bool {
        let entry = self.environment.table.get(&handle.header().id);
        entry.is_none_or(|entry| entry.handle.is_closed() && entry.cell.status().state.is_final())
    }
}

impl Actor for AgentDirectory {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Start { handle, load, loader, reply } => {
                let started =
                    if self.is_free(&handle) { Ok(self.start(handle, load, Some(loader))) } else { Err(load) };
                let _ = reply.send(started);
            }
            Message::Ending(id) => {
                if let Some(entry) = self.environment.table.get(&id) {
                    self.monitor(entry.clone());
                }
            }
            Message::Down(entry) => self.reload_or_forget(entry),
        }
    }
}
