//! Requests for approval: listed in a shared value of the task, and answered by a signal.

use std::sync::Arc;
use std::time::Duration;

use troupe_kernel::Fault;
use troupe_messages::notes::NoteKey;
use troupe_messages::policy::{ApprovalRequest, Verdict};

use super::Worker;
use super::hosted::HostedSession;
use crate::records::Approval;
use crate::shared::SharedValues;

/// Takes a request off the list however its wait ends.
struct Listed {
    values: SharedValues,
    key: NoteKey,
    id: String,
}

pub(super) async fn ask(worker: Arc<Worker>, request: Arc<ApprovalRequest>) -> Result<Option<Verdict>, Fault> {
    let call = &request.call;
    let Some(session) = HostedSession::of(&call.agent) else { return Ok(None) };
    session.begun.cancelled().await;
    let approval = Approval {
        id: request.id.clone(),
        session: session.id.clone(),
        tool: call.name().to_owned(),
        arguments: call.arguments.to_string(),
        reason: request.reason.clone(),
    };
    let mut verdicts = session.verdicts.subscribe();
    let listed =
        Listed { values: worker.values.clone(), key: Approval::key(call.agent.root().id()), id: request.id.clone() };
    let suspension = session.suspend(&call.agent);
    let add = move |open: &mut Vec<Approval>| {
        open.retain(|other| other.id != approval.id);
        open.push(approval.clone());
    };
    worker.values.update(listed.key.clone(), add).await?;
    let answered = async {
        // The channel is open for as long as `session` is held.
        loop {
            if let Ok((id, verdict)) = verdicts.recv().await
                && id == request.id
            {
                return verdict;
            }
        }
    };
    let verdict = tokio::time::timeout(Duration::from_millis(worker.settings.approval_timeout_ms), answered).await;
    drop((listed, suspension));
    session.take_slot(&call.agent).await?;
    Ok(Some(verdict.unwrap_or(Verdict::Unavailable)))
}

impl Drop for Listed {
    fn drop(&mut self) {
        let id = std::mem::take(&mut self.id);
        drop(self.values.update(self.key.clone(), move |open: &mut Vec<Approval>| open.retain(|other| other.id != id)));
    }
}
