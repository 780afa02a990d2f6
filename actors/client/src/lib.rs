//! What every front end does, written once. It is a library, and holds no plugin and no state.
//!
//! A front end [opens](Client::open) a session, [prompts](Client::prompt) it, [waits](Client::wait) with the
//! [`Ticket`] that it got, and translates the [`Outcome`] into its own codes and shapes.

mod app;
mod asks;
mod error;
mod find;
mod open;
mod outcome;
mod settings;
mod ticket;

use std::sync::Arc;

use troupe_kernel::Ctx;
use troupe_messages::agent::Agents;
use troupe_messages::session::Sessions;

pub use self::app::{Stop, complain, patch_flags, provide_app, run_app, signalled};
pub use self::asks::{Respondent, take_asks};
pub use self::error::{Error, Result};
pub use self::open::{OpenOptions, new_session_id};
pub use self::outcome::{Answer, Facts, FailCause, Holder, Outcome, StopCause, Task, persons_run};
pub use self::settings::{BudgetChange, Model, Settings, output_schema};
pub use self::ticket::{CANCEL_DEADLINE, Ticket};

/// A front end's way to agents and sessions. It finds each service as it needs it, so it outlives their restarts.
/// Its futures need a tokio runtime.
#[derive(Clone)]
pub struct Client {
    ctx: Ctx,
}

impl Client {
    /// A client for the front end whose listeners are on `ctx`.
    pub fn new(ctx: &Ctx) -> Self {
        Self { ctx: ctx.clone() }
    }

    /// The context that it was made with.
    pub fn ctx(&self) -> &Ctx {
        &self.ctx
    }

    /// The directory of agents.
    pub async fn agents(&self) -> Result<Arc<dyn Agents>> {
        Ok(self.ctx.await_service().await?)
    }

    /// The stored sessions.
    pub async fn sessions(&self) -> Result<Arc<dyn Sessions>> {
        Ok(self.ctx.await_service().await?)
    }
}
