//! A circuit breaker for each route that has a fallback. What one agent finds out holds for all.
//!
//! After a crash every breaker is closed, so each route is tried again.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use troupe_kernel::{Actor, Address, Ctx, Reply};
use troupe_messages::llm::CallConfig;

use crate::routes::{ByRoute, for_route, route_name};

/// How long requests go straight to the fallback before the route is tried again.
const OPEN_FOR: Duration = Duration::from_secs(60);

pub(crate) enum Message {
    /// The route is down.
    Trip(CallConfig),
    /// Asks for the first route of its chain of fallbacks that is not down, or else for itself.
    Choose(CallConfig, Reply<CallConfig>),
}

pub(crate) struct Fallbacks {
    fallbacks: ByRoute<String>,
    open_until: HashMap<String, Instant>,
}

impl Fallbacks {
    pub(crate) fn spawn(ctx: &Ctx, fallbacks: ByRoute<String>) -> Address<Self> {
        let start = move |_| std::future::ready(Ok(Self { fallbacks: fallbacks.clone(), open_until: HashMap::new() }));
        ctx.spawn("fallbacks", start)
    }

    fn after(&self, route: &CallConfig) -> Option<CallConfig> {
        Some(route.switched_to(for_route(&self.fallbacks, route)?))
    }
}

impl Actor for Fallbacks {
    type Message = Message;

    fn handle(&mut self, message: Message) {
        let now = Instant::now();
        self.open_until.retain(|_, until| now < *until);
        match message {
            Message::Trip(route) => {
                if self.after(&route).is_some() {
                    self.open_until.insert(route_name(&route), now + OPEN_FOR);
                }
            }
            Message::Choose(wanted, reply) => {
                let chain = std::iter::successors(Some(wanted.clone()), |route| self.after(route));
                // A chain may be a circle.
                let mut chain = chain.take(self.fallbacks.len() + 1);
                let chosen = chain.find(|route| !self.open_until.contains_key(&route_name(route)));
                let _ = reply.send(chosen.unwrap_or(wanted));
            }
        }
    }
}
