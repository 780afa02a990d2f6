//! Requests for approval: listed in a note of the task, and answered by a letter.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::sync::oneshot;
use troupe_kernel::Fault;
use troupe_messages::fleet::Fleet;
use troupe_messages::ids::SessionId;
use troupe_messages::policy::{ApprovalRequest, Verdict};

use super::Worker;
use super::fleet::Member;
use super::tenancy::Tenancy;
use crate::brief::Ask;

/// Takes a request off the list however its wait ends.
struct Listed {
    worker: Arc<Worker>,
    tenancy: Arc<Tenancy>,
    root: SessionId,
    id: String,
}

impl Worker {
    pub(super) async fn ask(self: Arc<Self>, request: Arc<ApprovalRequest>) -> Result<Option<Verdict>, Fault> {
        let call = &request.call;
        let Some(tenancy) = self.tenancy_of(&call.agent) else { return Ok(None) };
        let (seat, (answer, answered)) = (tenancy.seat(&call.agent).await, oneshot::channel());
        let ask = Ask {
            id: request.id.clone(),
            session: tenancy.id.clone(),
            tool: call.name().to_owned(),
            arguments: call.arguments.to_string(),
            reason: request.reason.clone(),
        };
        tenancy.answers.lock().insert(ask.id.clone(), answer);
        let listed = Listed { worker: self.clone(), tenancy, root: call.agent.root().id().clone(), id: ask.id.clone() };
        let aside = seat.clone().step_aside();
        let add = move |asks: &mut Vec<Ask>| {
            asks.retain(|other| other.id != ask.id);
            asks.push(ask.clone());
        };
        self.amend_asks(&listed.root, add).await?;
        let verdict = tokio::time::timeout(Duration::from_millis(self.settings.approval_timeout_ms), answered).await;
        drop((listed, aside));
        seat.take().await;
        Ok(Some(verdict.ok().and_then(Result::ok).unwrap_or(Verdict::Unavailable)))
    }

    pub(super) fn amend_asks(
        self: &Arc<Self>,
        root: &SessionId,
        change: impl FnMut(&mut Vec<Ask>) + Send + 'static,
    ) -> BoxFuture<'static, Result<(), Fault>> {
        (&Member(self.clone()) as &dyn Fleet).amend(Ask::key(root), change)
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        let id = std::mem::take(&mut self.id);
        self.tenancy.answers.lock().remove(&id);
        drop(self.worker.amend_asks(&self.root, move |asks| asks.retain(|ask| ask.id != id)));
    }
}
