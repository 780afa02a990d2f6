//! Each kind of actor crashes, at each point between two appends to a log.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use troupe::kernel::{Cell, Ctx, Next, State, Waterfall};
use troupe::messages::agent::{ChooseModel, Idle, PreStep, Setup, TurnStopping};
use troupe::messages::session::Logged;
use troupe::messages::tools::{PostExecute, PreExecute};

use super::play::{self, Outside, Play};
use super::{promise, sample, seeded};
use crate::support::Scratch;

const ROW: &str = "saboteur";

/// A kind of actor: its name without any id, and how many agents are above it (2 stands for more).
type Kind = (String, usize);

enum Orders {
    /// Count the points at which each kind exists.
    Survey(BTreeMap<Kind, usize>),
    /// Let so many of those pass, and then crash one.
    Crash(Kind, usize),
    Done,
}

struct Saboteur {
    /// The top of the actor tree, from when the prompts are acknowledged.
    top: watch::Sender<Option<Cell>>,
    orders: Mutex<Orders>,
}

fn each_running(cell: &Cell, agents: usize, visit: &mut impl FnMut(&str, usize, &Cell)) {
    for child in cell.children().iter().filter(|child| child.name() != ROW) {
        let name = child.name();
        let kind = name.split_once(':').filter(|(kind, _)| *kind != "tool").map_or(name, |(kind, _)| kind);
        let agents = 2.min(agents + usize::from(name.starts_with("agent:")));
        if child.status().state == State::Running {
            visit(kind, agents, child);
        }
        each_running(child, agents, visit);
    }
}

impl Saboteur {
    /// Gives the victim, if this is the point to strike at.
    fn point(&self) -> Option<Cell> {
        let (top, mut orders) = (self.top.borrow().clone()?, self.orders.lock());
        match &mut *orders {
            Orders::Survey(counts) => {
                let mut kinds = BTreeSet::new();
                each_running(&top, 0, &mut |kind, agents, _| _ = kinds.insert((kind.to_owned(), agents)));
                kinds.into_iter().for_each(|kind| *counts.entry(kind).or_default() += 1);
                None
            }
            Orders::Crash(wanted, left) => {
                let mut found = Vec::new();
                each_running(&top, 0, &mut |kind, agents, cell| {
                    found.extend(((kind, agents) == (&wanted.0, wanted.1)).then(|| cell.clone()));
                });
                let victim = found.pop()?;
                if *left > 0 {
                    *left -= 1;
                    return None;
                }
                *orders = Orders::Done;
                victim.crash("an injected fault");
                Some(victim)
            }
            Orders::Done => None,
        }
    }

    /// A point at which the work waits until the victim is down, and then goes on without it.
    async fn pause(self: Arc<Self>) {
        let _ = self.top.subscribe().wait_for(Option::is_some).await;
        if let Some(victim) = self.point() {
            victim.wait_for(|status| status.fault.is_some()).await;
        }
    }

    fn before<E: Waterfall>(self: &Arc<Self>, ctx: &Ctx) {
        let this = self.clone();
        ctx.around(move |event: E, next: Next<E>| this.clone().pause().then(async move |()| next.run(event).await));
    }

    fn listen(self: &Arc<Self>, ctx: &Ctx) {
        self.before::<PreStep>(ctx);
        self.before::<ChooseModel>(ctx);
        self.before::<PreExecute>(ctx);
        self.before::<PostExecute>(ctx);
        let this = self.clone();
        ctx.on_serial(move |_: Arc<TurnStopping>| this.clone().pause().map(|()| Ok(None)));
        let this = self.clone();
        ctx.on_parallel(move |_: Arc<Idle>| this.clone().pause().map(Ok));
        let this = self.clone();
        ctx.on_parallel(move |_: Arc<Setup>| std::future::ready(this.point()).map(|_| Ok(())));
        let this = self.clone();
        ctx.on(move |_: &Logged| drop(this.point()));
    }
}

/// Runs the play under `orders`, checks the promise, and gives what is left of them.
async fn perform(orders: Orders) -> Result<Orders> {
    let scratch = Scratch::new();
    let saboteur = Arc::new(Saboteur { top: watch::Sender::default(), orders: Mutex::new(orders) });
    let (pauses, listens) = (saboteur.clone(), saboteur.clone());
    let play = Play::new(&scratch, Outside::default(), Arc::new(move || pauses.clone().pause().boxed()))?;
    let builder = play.builder(&scratch).setup(ROW, move |ctx| {
        listens.listen(ctx);
        Ok(())
    });
    let troupe = builder.start().await?;
    let root = play::begin(&troupe).await?;
    saboteur.top.send_replace(Some(troupe.ctx().cell().clone()));
    let finished = play::finish(&root).await;
    let orders = std::mem::replace(&mut *saboteur.orders.lock(), Orders::Done);
    let kept = promise::check(&troupe, &play, &[]).await;
    troupe.shutdown().await;
    finished.and(kept).map(|()| orders)
}

/// Crashes the kinds that `chosen` picks: usually those that are `required`, and a quarter of the others.
async fn crash_each(chosen: impl Fn(&Kind) -> bool, required: &[&str]) -> Result<()> {
    let Orders::Survey(kinds) = perform(Orders::Survey(BTreeMap::new())).await? else { unreachable!() };
    let (only, mut random) = (std::env::var("TROUPE_FAULT_ACTOR").ok(), seeded());
    let (mut struck, mut broken) = (Vec::new(), Vec::new());
    for (kind, points) in kinds.iter().filter(|(kind, _)| chosen(kind)) {
        let usual = required.contains(&&*kind.0) || random.u8(..4) == 0 || only.is_some();
        let points = sample(*points, usual.into(), &mut random);
        for mut point in points.into_iter().filter(|_| only.as_ref().is_none_or(|only| *only == kind.0)) {
            loop {
                match perform(Orders::Crash(kind.clone(), point)).await {
                    // Agents run at once, so this run may have had fewer points than the survey.
                    Ok(Orders::Crash(_, left)) if point > 0 => point = point.saturating_sub(left + 1),
                    Ok(Orders::Crash(..)) => break,
                    Ok(_) => break struck.push(&*kind.0),
                    Err(error) => break broken.push(format!("{kind:?} at point {point}: {error:#}")),
                }
            }
        }
    }
    println!("{} crashes kept the promise", struck.len());
    assert!(broken.is_empty(), "{} crashes broke the promise:\n{}", broken.len(), broken.join("\n"));
    let missed: Vec<_> = required.iter().filter(|kind| only.is_none() && !struck.contains(kind)).collect();
    assert!(missed.is_empty(), "never crashed: {missed:?}");
    Ok(())
}

const OF_AN_AGENT: [&str; 8] =
    ["agent", "children", "session", "log-writer", "scope", "driver", "tool:act", "subagent"];

#[tokio::test]
async fn the_work_outlives_each_actor_of_the_root() -> Result<()> {
    crash_each(
        |kind| kind.1 == 1,
        &[&OF_AN_AGENT[..], &["tool:workflow", "workflow", "run", "subagents", "subagent-permits"]].concat(),
    )
    .await
}

#[tokio::test]
async fn the_work_outlives_each_actor_of_a_child() -> Result<()> {
    crash_each(|kind| kind.1 == 2, &OF_AN_AGENT).await
}

#[tokio::test]
async fn the_work_outlives_each_service_and_shared_actor() -> Result<()> {
    let required = [
        "agent",
        "agents",
        "directory",
        "presets",
        "budget",
        "route",
        "scheduler",
        "session-persistence-jsonl",
        "subagent",
    ];
    crash_each(|kind| kind.1 == 0 && !kind.0.starts_with("tool-"), &required).await
}

#[tokio::test]
async fn the_work_outlives_each_plugin_of_tools() -> Result<()> {
    crash_each(|kind| kind.1 == 0 && kind.0.starts_with("tool-"), &["tool-play", "tool-workflow"]).await
}
