//! The connections that agents share. An agent whose connection has ended asks again, so a restarted pool refills.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use troupe_kernel::{Actor, ActorCtx, Reply};
use troupe_messages::ids::RunId;

use super::config::{Settings, Timing};
use super::connection::Connection;

/// Names one agent, from when it loads until it unloads.
pub(super) type Holder = RunId;

pub(super) enum Message {
    /// From now on the holder uses these servers, and no others.
    Acquire { holder: Holder, wanted: Vec<Settings>, reply: Reply<Vec<Connection>> },
    /// The holder has unloaded.
    Release(Holder),
    /// Its servers have waited long enough for it to load again.
    Expire(Holder),
}

pub(super) struct Pool {
    ctx: ActorCtx<Self>,
    timing: Timing,
    /// An idle agent unloads between two prompts, and expects its servers to have kept their state.
    idle_limit: Duration,
    connections: HashMap<Settings, Pooled>,
}

struct Pooled {
    connection: Connection,
    holders: HashSet<Holder>,
}

impl Actor for Pool {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        match message {
            Message::Acquire { holder, wanted, reply } => {
                self.release_except(&holder, &wanted);
                let _ = reply.send(wanted.into_iter().map(|settings| self.acquire(&holder, settings)).collect());
            }
            Message::Release(holder) => drop(self.ctx.notify_later(Message::Expire(holder), self.idle_limit)),
            Message::Expire(holder) => self.release_except(&holder, &[]),
        }
    }
}

impl Pool {
    pub(super) fn new(ctx: ActorCtx<Self>, timing: Timing, idle_limit: Duration) -> Self {
        Self { ctx, timing, idle_limit, connections: HashMap::new() }
    }

    fn acquire(&mut self, holder: &Holder, settings: Settings) -> Connection {
        let pooled = self.connections.entry(settings).or_insert_with_key(|settings| Pooled {
            connection: Connection::spawn(&self.ctx, settings.clone(), self.timing),
            holders: HashSet::new(),
        });
        pooled.holders.insert(holder.clone());
        pooled.connection.start();
        pooled.connection.clone()
    }

    /// Stops each server that thereby loses its last holder.
    fn release_except(&mut self, holder: &Holder, kept: &[Settings]) {
        let is_unused = |settings: &Settings, pooled: &mut Pooled| {
            let is_released = pooled.holders.contains(holder) && !kept.contains(settings);
            is_released && pooled.holders.remove(holder) && pooled.holders.is_empty()
        };
        for (_, unused) in self.connections.extract_if(is_unused) {
            unused.connection.cell().request_stop();
        }
    }
}
