//! One scheduler for each route, which every request to it passes.
//!
//! The actor owns the queue and its timers. The counts live beside it in a [`Lane`], for two reasons:
//! a request that need not wait crosses no thread, and a crash forgets no open request and no pause.
//! The waiters of a crashed actor simply join again.

mod lane;
mod queue;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use troupe_kernel::{Address, Ctx, OnLimit, Spec};
use troupe_messages::content::Block;
use troupe_messages::llm::{CallConfig, Chunk, Failure, Request, code};

pub(crate) use self::lane::Limits;
use self::lane::{Lane, Ticket};
use self::queue::{Message, Queue, Waiter};
use crate::routes::{ByRoute, for_route, route_name, warn_of_unknown};

/// Agents can name models, so past this many routes the idle ones are forgotten.
const KEPT_ROUTES: usize = 256;

/// Whether the provider is turning everyone away, as against failing this one request.
pub(crate) fn is_outage(failure: &Failure) -> bool {
    match failure.code.as_str() {
        code::RATE_LIMIT | crate::code::UNREACHABLE => true,
        code::SERVER => matches!(failure.status, Some(502..=504 | 520..=529)),
        _ => false,
    }
}

/// The schedulers of the routes in use, each started by its first request.
pub(crate) struct Schedulers {
    ctx: Ctx,
    limits: ByRoute<Limits>,
    routes: Mutex<HashMap<String, Arc<Scheduler>>>,
}

impl Schedulers {
    pub(crate) fn new(ctx: Ctx, limits: ByRoute<Limits>) -> Self {
        Self { ctx, limits, routes: Mutex::default() }
    }

    pub(crate) fn of(&self, route: &CallConfig) -> Arc<Scheduler> {
        let (name, mut routes) = (route_name(route), self.routes.lock());
        if let Some(scheduler) = routes.get(&name) {
            return scheduler.clone();
        }
        if routes.is_empty() {
            warn_of_unknown(&self.ctx, "limits", self.limits.keys());
        } else if routes.len() >= KEPT_ROUTES {
            for (_, idle) in routes.extract_if(|_, scheduler| Arc::strong_count(scheduler) == 1) {
                idle.queue.cell().request_stop();
            }
        }
        let spec = Spec::new(format!("scheduler:{}:{}", route.provider, route.model)).on_limit(OnLimit::Persist);
        let scheduler = Arc::new_cyclic(|scheduler: &Weak<Scheduler>| {
            let scheduler = scheduler.clone();
            Scheduler {
                lane: Mutex::new(Lane::new(for_route(&self.limits, route).copied().unwrap_or_default())),
                queue: self.ctx.spawn(spec, move |ctx| std::future::ready(Ok(Queue::new(ctx, scheduler.clone())))),
            }
        });
        routes.insert(name, scheduler.clone());
        scheduler
    }
}

pub(crate) struct Scheduler {
    lane: Mutex<Lane>,
    queue: Address<Queue>,
}

impl Scheduler {
    /// Waits for the request's turn. It fails with the cause if the route stays down.
    pub(crate) async fn admit(self: &Arc<Self>, request: &Request) -> Result<Permit, Failure> {
        let counts_tokens = self.lane.lock().limits.tokens_per_minute.is_some();
        let tokens = if counts_tokens { estimate_tokens(request) } else { 0 };
        let _waiting = {
            let mut lane = self.lane.lock();
            if lane.waiting == 0
                && let Ok(ticket) = lane.admit(tokens, Instant::now())
            {
                return Ok(Permit::new(self.clone(), ticket));
            }
            lane.waiting += 1;
            Waiting(self)
        };
        let tree = request.agent.as_ref().map(|agent| agent.root().id().clone());
        loop {
            match self.queue.ask(|reply| Message::Join(tree.clone(), Waiter { tokens, reply })).await {
                Ok(answer) => return answer,
                Err(gone) if self.queue.cell().status().state.is_final() => {
                    return Err(Failure::new(code::CRASHED, gone.to_string()));
                }
                // A stopping actor drops letters before its state says so.
                Err(_) => tokio::task::yield_now().await,
            }
        }
    }

    fn change(&self, change: impl FnOnce(&mut Lane)) {
        let mut lane = self.lane.lock();
        change(&mut lane);
        if lane.waiting > 0 {
            self.queue.tell(Message::Wake);
        }
    }
}

struct Waiting<'a>(&'a Scheduler);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.change(|lane| lane.waiting -= 1);
    }
}

/// The right to have one request open. It covers the request alone, never a wait for tools or children.
pub(crate) struct Permit {
    scheduler: Arc<Scheduler>,
    ticket: Ticket,
    tokens: Option<u64>,
}

impl Permit {
    fn new(scheduler: Arc<Scheduler>, ticket: Ticket) -> Self {
        Self { scheduler, ticket, tokens: None }
    }

    /// Whether others wait to hear how this request fares.
    pub(crate) fn on_trial(&self) -> bool {
        self.ticket.on_trial
    }

    pub(crate) fn accepted(&mut self) {
        if self.ticket.on_trial {
            self.scheduler.change(|lane| lane.accepted(&mut self.ticket));
        }
    }

    /// Learns what it can from one piece of the reply.
    pub(crate) fn observe(&mut self, item: &Result<Chunk, Failure>) {
        match item {
            Err(cause) if is_outage(cause) => {
                self.tokens.get_or_insert(0);
                self.scheduler.lane.lock().refused(&self.ticket, cause, Instant::now());
            }
            Ok(Chunk::Usage { usage }) => self.tokens = Some(usage.total_tokens),
            _ => self.accepted(),
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.scheduler.change(|lane| lane.release(&mut self.ticket, self.tokens));
    }
}

/// A token for every four bytes of text, until the provider gives the real count.
fn estimate_tokens(request: &Request) -> u64 {
    let messages = request.system.iter().chain(request.history.iter().map(|node| &node.message));
    let blocks = messages.flat_map(|message| &message.content).map(|block| match block {
        Block::Text { text } | Block::Reasoning { text } => text.len(),
        Block::ToolCall(call) => call.arguments.len(),
        _ => 0,
    });
    let tools = request.tools.specs.iter().map(|tool| tool.description.len() + tool.parameters.to_string().len());
    blocks.chain(tools).sum::<usize>() as u64 / 4
}
