//! One agent's terminals. Each is a child of this actor, so none outlives the list that it is in.

use troupe_kernel::{Actor, ActorCtx, Address, Reply, Restart, Spec};
use troupe_messages::agent::Guard;
use troupe_messages::ids::MessageId;
use troupe_messages::policy::Mode;
use troupe_messages::subprocess::Child;

use super::scrollback::Scrollback;
use super::terminal::Terminal;

/// A shell that has just been started.
pub(super) struct Launched {
    pub(super) name: Option<String>,
    pub(super) mode: Mode,
    pub(super) child: Child,
    pub(super) screen: Scrollback,
    pub(super) pin: Option<Guard>,
}

#[derive(Clone)]
pub(super) struct TerminalRef {
    pub(super) id: String,
    pub(super) name: Option<String>,
    /// What it was opened under.
    pub(super) mode: Mode,
    pub(super) address: Address<Terminal>,
}

pub(super) enum Message {
    Add(Box<Launched>, Reply<TerminalRef>),
    List(Reply<Vec<TerminalRef>>),
}

pub(super) struct Directory {
    pub(super) ctx: ActorCtx<Self>,
    /// Oldest first.
    pub(super) terminals: Vec<TerminalRef>,
}

impl Actor for Directory {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        self.terminals.retain(|terminal| !terminal.address.cell().status().state.is_final());
        match message {
            Message::Add(launched, reply) => _ = reply.send(self.add(*launched)),
            Message::List(reply) => _ = reply.send(self.terminals.clone()),
        }
    }
}

impl Directory {
    fn add(&mut self, Launched { name, mode, child, screen, pin }: Launched) -> TerminalRef {
        // Random, so that an id from before a restart never names another terminal.
        let id = format!("pty-{:.8}", MessageId::random().as_str());
        let mut once = Some((child, screen, pin));
        let address = self.ctx.spawn_actor(Spec::new(id.clone()).restart(Restart::Temporary), move |ctx| {
            let started = once.take().and_then(|(child, screen, pin)| Terminal::start(ctx, child, screen, pin));
            async { Ok(started.ok_or("it has no terminal")?) }
        });
        let terminal = TerminalRef { id, name, mode, address };
        self.terminals.push(terminal.clone());
        terminal
    }
}
