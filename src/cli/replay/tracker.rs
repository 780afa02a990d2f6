//! The actor that owns the replay's [`Progress`]. The listeners read it, and wait for it to change.

use std::sync::Arc;

use tokio::sync::watch;
use troupe::Ctx;
use troupe::kernel::{Actor, Address, Reply, Restart, Spec};
use troupe::messages::ids::SessionId;
use troupe::messages::log::Event;

use super::progress::Progress;

/// It alone holds the sender, so readers see the channel close when it ends.
pub(super) struct Tracker(watch::Sender<Progress>);

pub(super) enum Update {
    Created {
        agent: SessionId,
        parent: Option<SessionId>,
    },
    Logged(SessionId, Arc<[Event]>),
    /// Changes nothing, but wakes whoever waits.
    StatusChanged,
    UnexpectedRequest(SessionId),
    ActionDone,
    Conclude,
    /// Answered once all earlier messages have been handled.
    Flush(Reply<()>),
}

impl Tracker {
    /// It is never restarted: a replay that has lost its place can only fail.
    pub(super) fn start(ctx: &Ctx, progress: Progress) -> (Address<Self>, watch::Receiver<Progress>) {
        let (sender, receiver) = watch::channel(progress);
        let mut tracker = Some(Self(sender));
        let start = move |_| std::future::ready(tracker.take().ok_or_else(|| "a replay cannot start again".into()));
        (ctx.spawn(Spec::new("replay").restart(Restart::Temporary), start), receiver)
    }
}

impl Actor for Tracker {
    type Message = Update;

    fn handle(&mut self, update: Update) {
        self.0.send_if_modified(|progress| {
            match update {
                Update::Created { agent, parent } => progress.add_agent(agent, parent),
                Update::Logged(agent, events) => events.iter().for_each(|event| progress.compare(&agent, event)),
                Update::StatusChanged => {}
                Update::UnexpectedRequest(agent) => progress.unexpected_request(&agent),
                Update::ActionDone => drop(progress.recordings[0].actions.pop_front()),
                Update::Conclude => progress.conclude(),
                Update::Flush(reply) => {
                    let _ = reply.send(());
                    return false;
                }
            }
            true
        });
    }
}

#[cfg(test)]
mod tests {
    use troupe::kernel::Kernel;
    use troupe::messages::log::Header;
    use troupe::messages::store::Stored;

    use super::super::names::Names;
    use super::super::recording::{Compare, Recording};
    use super::*;

    #[tokio::test]
    async fn after_a_crash_nothing_can_be_concluded() -> anyhow::Result<()> {
        let kernel = Kernel::builder().start()?;
        let recording = Recording::of(&Stored::new(Header::new("s".into(), "/"), Vec::new(), 0), Compare::All);
        let progress = Progress::new(vec![recording], Names::new([]), Compare::All);
        let (tracker, mut progress) = Tracker::start(kernel.root(), progress);
        tracker.ask(Update::Flush).await?;

        tracker.cell().crash("a test");

        assert!(progress.changed().await.is_err());
        assert!(tracker.ask(Update::Flush).await.is_err());
        kernel.shutdown().await;
        Ok(())
    }
}
