//! The [`Fleet`] service: placing the children of the agents that run here.

use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use troupe_kernel::Fault;
use troupe_messages::agent::{Agent, Guard};
use troupe_messages::content::Message;
use troupe_messages::fleet::{Amendment, Errand, Fleet, NoteKey, Order, Returned, Site};
use troupe_messages::ids::SessionId;

use super::{Worker, stand_in};
use crate::brief::{Brief, letter_key};
use crate::link::{Address, outwait};
use crate::task::{Kind, Letter};

pub(super) struct Member(pub(super) Arc<Worker>);

impl Worker {
    /// Sends a letter to a session, wherever it runs, through any outage.
    pub(super) async fn post(
        &self,
        to: &Address,
        brief: &Brief,
        id: String,
        kind: Kind,
        text: Option<&Message>,
    ) -> Result<(), Fault> {
        if let Some(message) = text {
            self.desk.write(letter_key(to.session(), &id), message).await?;
        }
        let letter = Letter { id, kind };
        Ok(outwait(|| self.link.post(to, brief, Some(letter.clone()))).await?)
    }
}

#[async_trait]
impl Fleet for Member {
    fn stand_in(&self, child: &SessionId) -> Option<Agent> {
        self.0.hosted.lock().get(child)?.parent()
    }

    fn is_stand_in(&self, agent: &Agent) -> bool {
        stand_in::is_stand_in(agent)
    }

    /// A child goes where its files are. So one that shares a checkout, or has a worktree in this
    /// worker's home, stays here, and so do all below it.
    fn site(&self, parent: &Agent, child: &SessionId, worktree: bool) -> Site {
        let Some(tenancy) = self.0.hosted.lock().get(parent.id()).cloned() else { return Site::Beside };
        match (tenancy.checkout(), worktree) {
            (None, false) => Site::Anywhere,
            (Some(checkout), true) => Site::Checkout(checkout.place_for(child)),
            _ => Site::Beside,
        }
    }

    async fn send(&self, parent: &Agent, errand: Errand) -> Result<BoxFuture<'static, Result<Returned, Fault>>, Fault> {
        let (worker, to) = (self.0.clone(), Address::of_child(&errand.child));
        let tenancy = worker.hosted.lock().get(parent.id()).cloned();
        let tenancy = tenancy.ok_or_else(|| format!("session {} is not a task of this worker", parent.id()))?;
        // Its settings are then in its state, and a worker that has lost it goes no further.
        parent.session().sync().await?;
        let checkout = tenancy.checkout().cloned();
        let fresh = Brief {
            timeout_ms: errand.timeout.map(|timeout| timeout.as_millis().try_into().unwrap_or(u64::MAX)),
            git: checkout.as_ref().map(|checkout| checkout.source_for(&errand.child)),
            above: stand_in::lineage(parent),
            ..Brief::clone(tenancy.brief())
        };
        // A child keeps the commit that it started from.
        let renew = move |brief: &mut Brief| {
            *brief = Brief { git: brief.git.take().or(fresh.git.clone()), ..fresh.clone() };
            brief.clone()
        };
        let brief = (self as &dyn Fleet).amend(Brief::key(&errand.child), renew).await?;
        if errand.orders.is_empty() {
            outwait(|| worker.link.post(&to, &brief, None)).await?;
        }
        for (id, order) in errand.orders {
            match order {
                Order::Steer(message) => worker.post(&to, &brief, id, Kind::Steer, Some(&message)).await?,
                Order::Continue => worker.post(&to, &brief, id, Kind::Continue, None).await?,
                Order::Cancel(cause) => worker.post(&to, &brief, id, Kind::Cancel { cause }, None).await?,
                other => return Err(format!("this worker cannot pass on the order {other:?}").into()),
            }
        }
        let (parent, git) = (parent.clone(), brief.git);
        let back = async move {
            let ran = worker.link.result(&to).await?.ok_or("Temporal no longer has its workflow")?;
            let mut returned = Returned::default();
            returned.stopped = ran.stopped;
            if let Some((checkout, source)) = checkout.zip(git) {
                returned.worktree = Some(checkout.collect(&parent, &source).await);
            }
            Ok(returned)
        };
        Ok(back.boxed())
    }

    fn step_aside(&self, agent: &Agent) -> Guard {
        match self.0.tenancy_of(agent) {
            Some(tenancy) => tenancy.seat_now(agent).step_aside(),
            None => Guard::new(Box::new(())),
        }
    }

    fn amend_text(&self, key: NoteKey, change: Amendment) -> BoxFuture<'static, Result<(), Fault>> {
        self.0.desk.amend(key, change)
    }
}
