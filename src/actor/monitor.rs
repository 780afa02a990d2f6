//! Telling a host's actor of an agent's failures.

use actix::Recipient;
use futures::future::OptionFuture;
use troupe_client::Client;
use troupe_kernel::{Cell, State};
use troupe_messages::ids::SessionId;
use troupe_messages::log::Event;
use troupe_messages::records::{ActorRestarted, Ending, TurnEnd};

use crate::Events;

/// What a [`Monitor`](super::Monitor) is sent.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct AgentFailed {
    /// The agent's session.
    pub agent: SessionId,
    /// How far the failure went.
    pub kind: FailureKind,
    /// The panic or error, in words.
    pub cause: String,
}

impl actix::Message for AgentFailed {
    type Result = ();
}

/// How far a failure went.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// An actor that the agent relies on crashed, and was restarted. The work goes on.
    Restarted,
    /// A turn ended with an error, since a request failed for good or the agent kept crashing.
    Turn,
    /// The agent's supervisor gave up on it, troupe itself failed, or the monitor lost touch. The monitor has ended.
    Down,
}

pub(super) async fn run(client: Client, agent: SessionId, mut events: Events, recipient: Recipient<AgentFailed>) {
    let report = |kind, cause| recipient.do_send(AgentFailed { agent: agent.clone(), kind, cause });
    // An agent's scope is one of the children of its own cell, which is another one after each load.
    let find_cell = || client.loaded(&agent)?.ctx().cell().parent();
    let mut cell = find_cell();
    let down = loop {
        tokio::select! {
            biased;
            () = super::disconnected(&recipient) => return,
            event = events.recv() => match event {
                Some(Ok(logged)) => {
                    cell = cell.or_else(find_cell);
                    if let Some((kind, cause)) = failure(&logged.event) {
                        report(kind, cause);
                    }
                }
                Some(Err(lagged)) => break Some(lagged.to_string()),
                None => break fault(&client.ctx().cell().root()).await,
            },
            Some(ended) = OptionFuture::from(cell.as_ref().map(fault)) => match ended {
                Some(cause) => break Some(cause),
                None => cell = find_cell().filter(|cell| !cell.status().state.is_final()),
            },
        }
    };
    if let Some(cause) = down {
        report(FailureKind::Down, cause);
    }
}

fn failure(event: &Event) -> Option<(FailureKind, String)> {
    if let Some(ActorRestarted { actor, cause, .. }) = event.parse() {
        return Some((FailureKind::Restarted, format!("{actor}: {cause}")));
    }
    let Ending::Error { error } = event.parse::<TurnEnd>()?.reason else { return None };
    Some((FailureKind::Turn, error.to_string()))
}

/// Waits until `cell` has ended for good, and gives the cause if it failed.
async fn fault(cell: &Cell) -> Option<String> {
    let status = cell.finished().await;
    (status.state == State::Failed).then(|| status.fault.as_deref().unwrap_or("it kept ending").to_owned())
}
