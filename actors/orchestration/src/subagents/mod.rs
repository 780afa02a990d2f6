//! Subagents. A parent's log says what its children owe; a runner per child sees that through.
//!
//! Rosters and runners live in the parent's own scope, so this plugin holds no state that a restart
//! could lose.

mod child;
mod control;
mod creation;
mod kinds;
mod listing;
mod notice;
mod placed;
mod providers;
mod records;
mod roster;
mod runner;
mod seat;
mod tool;
mod worktree;

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Next, Plugin, Service, State};
use troupe_messages::agent::{Agent, Agents, Cancelled, ChooseModel, Idle, Reason, Setup, StatusChanged};
use troupe_messages::compaction::Restore;
use troupe_messages::fleet::NoteKey;
use troupe_messages::ids::SessionId;
use troupe_messages::log::now;
use troupe_messages::prompt::Context;
use troupe_messages::records::Cause;
use troupe_messages::session::Durability;
use troupe_messages::subagent::{NewChild, Outcome, Subagents};
use troupe_messages::tools::ToolError;

use self::child::Child;
pub(crate) use self::control::ControlTools;
pub(crate) use self::listing::ListTool;
pub(crate) use self::providers::{Fork, Spawn};
use self::records::{CONTINUABLE, Catalog, Member, Work};
pub(crate) use self::roster::Roster;
pub(crate) use self::tool::SubagentTool;
use crate::local::{self, decide, own_events};

const MAX_LABEL_CHARS: usize = 120;

/// Runs children, and limits their trees.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct Delegation {
    /// How many levels of children a root may have below it.
    max_depth: u32,
    /// How many agents of one tree work at once, besides its root. The rest queue.
    max_active_subagents: NonZeroU32,
    /// How many agents a root may ever have below it.
    max_total_subagents: usize,
}

impl Default for Delegation {
    fn default() -> Self {
        Self { max_depth: 3, max_active_subagents: const { NonZeroU32::new(64).unwrap() }, max_total_subagents: 4096 }
    }
}

/// For this crate's tools, which need more of a child than [`Subagents`] tells.
impl Service for Delegation {
    const KEY: &'static str = "delegation";
}

/// Marks an agent that was only repaired: its children wait until it next runs.
struct Dormant;

impl Plugin for Delegation {
    const NAME: &'static str = "subagent";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.on_parallel(move |setup: Arc<Setup>| async move {
            match setup.reason {
                Reason::Continued => self.revive(&setup.agent),
                Reason::Repaired => drop(local::get_or(&setup.agent, || Arc::new(Dormant))),
                _ => {}
            }
            Ok(())
        });
        ctx.on(move |status: &StatusChanged| {
            if status.running {
                self.revive(&status.agent);
            }
        });
        ctx.on(move |cancelled: &Cancelled| {
            Roster::if_any(&cancelled.agent, self.concurrency()).inspect(|roster| roster.stop_all());
        });
        ctx.around(|choice: ChooseModel, next: Next<ChooseModel>| async move {
            if let Some(seat) = Roster::seat_of(&choice.agent) {
                seat.take().await;
            }
            next.run(choice).await
        });
        ctx.on_parallel(|idle: Arc<Idle>| async move {
            Roster::seat_of(&idle.agent).inspect(|seat| seat.leave());
            Ok(())
        });
        ctx.register(Context::new("subagent", |agent| {
            let parent = agent.parent()?.id();
            Some(format!("You are a subagent of agent {parent}. Your last message is your report to it."))
        }))?;
        ctx.register(Restore::text("live-children", listing::live_children))?;

        // After a restart of this plugin, make up for the events that it missed.
        for agent in ctx.service::<dyn Agents>().iter().flat_map(|agents| agents.loaded()) {
            Roster::seat_of(&agent).inspect(|seat| seat.leave_if(|| !agent.is_running()));
            if agent.is_running() || local::get::<Dormant>(&agent).is_none() {
                self.revive(&agent);
            }
        }
        ctx.provide(Arc::new(self))?;
        Ok(ctx.provide::<dyn Subagents>(Arc::new(self))?)
    }
}

impl Delegation {
    fn concurrency(self) -> usize {
        self.max_active_subagents.get() as usize
    }

    fn roster(self, parent: &Agent) -> Arc<Roster> {
        Roster::of(parent, self.concurrency())
    }

    fn revive(self, agent: &Agent) {
        Roster::if_any(agent, self.concurrency()).inspect(|roster| roster.revive());
    }

    /// Runs `work` on the parent's roster, and again on the next one if the parent's scope restarts.
    async fn across_restarts<T, F>(self, parent: &Agent, work: impl Fn(Arc<Roster>) -> F) -> Result<T, ToolError>
    where
        F: Future<Output = Result<T, ToolError>>,
    {
        loop {
            let status = parent.ctx().cell().wait_for(|status| status.state == State::Running).await;
            if status.state.is_final() {
                return Err(ToolError::new("ABORTED", format!("agent {} has been closed", parent.id())));
            }
            let roster = self.roster(parent);
            if let Some(done) = roster.ended.run_until_cancelled(work(roster.clone())).await {
                return done;
            }
        }
    }

    /// The parent's child by this id, which is checked and logged first if it is new.
    async fn enlist(self, roster: &Arc<Roster>, new: NewChild, notify: bool) -> Result<Arc<Child>, ToolError> {
        let parent = &roster.parent;
        if let Some(child) = roster.get(&new.id) {
            parent.session().sync().await?;
            return Ok(child);
        }
        check_depth(parent, self.max_depth)?;
        let cancels = roster.cancels.load(Ordering::SeqCst);
        let (child_id, label) = (new.id.clone(), one_line(&new.label));
        let terms = creation::terms(parent, new).await?;
        let member = Member { child_id: child_id.clone(), parent_id: parent.id().clone(), label: label.clone() };
        self.count(parent.root(), member).await?;

        let catalog = Catalog { version: 0, child_id, child_created_at: now(), mode: CONTINUABLE.into(), label, terms };
        let (child, stored) = roster.add(catalog, notify);
        if roster.cancels.load(Ordering::SeqCst) != cancels {
            roster.stop(&child, Cause::parent());
        }
        // Before the wait, since the caller may not live to see its end.
        roster.launch(&child);
        stored.await?;
        Ok(child)
    }

    /// Takes a place in the tree. The root's session decides, so that no two callers take the last one.
    async fn count(self, root: &Agent, member: Member) -> Result<(), ToolError> {
        let limit = self.max_total_subagents;
        // A root's log does not hear of the agents that are started on other workers.
        let mut fleet_has_room = true;
        if let Some(fleet) = local::fleet(root) {
            let logged = own_events::<Member>(&root.session().state()).len();
            let take = move |taken: &mut usize| {
                let before = logged.max(*taken);
                *taken = before + usize::from(before < limit);
                before < limit
            };
            fleet_has_room = fleet.amend(NoteKey::new(Some(root.id().clone()), "members"), take).await?;
        }
        decide(&root.session(), Durability::Buffered, move |state| {
            if fleet_has_room && own_events::<Member>(state).len() < limit {
                return Ok(vec![member.into()]);
            }
            let reason = format!(
                "this tree has had its limit of {limit} subagents (maxTotalSubagents); \
                 do the work yourself, or send it to one that exists"
            );
            Err(ToolError::new("SUBAGENT_LIMIT_REACHED", reason))
        })
        .await
    }
}

#[async_trait]
impl Subagents for Delegation {
    async fn start(&self, parent: &Agent, new: NewChild) -> Result<(), ToolError> {
        let new = &new;
        self.across_restarts(parent, |roster| async move {
            roster.launch(&self.enlist(&roster, new.clone(), true).await?);
            Ok(())
        })
        .await
    }

    async fn run(&self, parent: &Agent, new: NewChild) -> Result<Outcome, ToolError> {
        let _holds_no_slot = Roster::step_aside(parent);
        let new = &new;
        self.across_restarts(parent, |roster| async move {
            let child = self.enlist(&roster, new.clone(), false).await?;
            let _wanted = child.caller();
            if child.end().is_some_and(|end| end.lacked_shared_budget()) {
                roster.queue(&child, Work::Continue, false).await?;
            }
            loop {
                roster.launch(&child);
                child.inactive().await;
                match child.end() {
                    Some(end) => return Ok(end.outcome.clone()),
                    None if child.progress.borrow().owed.is_empty() => {
                        return Err(ToolError::new("NOT_RESUMABLE", format!("subagent {} has no task", child.id)));
                    }
                    None => {}
                }
            }
        })
        .await
    }

    fn interrupt(&self, parent: &Agent, child: &SessionId, cause: Cause) {
        let roster = self.roster(parent);
        roster.get(child).inspect(|child| _ = roster.stop(child, cause));
    }
}

fn check_depth(parent: &Agent, limit: u32) -> Result<(), ToolError> {
    if parent.header().delegation_depth < limit {
        return Ok(());
    }
    let reason = format!("subagents nest at most {limit} deep (maxDepth), so this agent must do the work itself");
    Err(ToolError::new("SUBAGENT_DEPTH_EXCEEDED", reason))
}

/// A label goes into lists and approval prompts, where it must not pass for other lines.
fn one_line(label: &str) -> String {
    label.trim().chars().map(|letter| if letter.is_control() { ' ' } else { letter }).take(MAX_LABEL_CHARS).collect()
}
