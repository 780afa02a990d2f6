//! Putting approvals and questions in the hub's queue.

use std::sync::Arc;

use troupe_client::Respondent;
use troupe_kernel::{Address, State};
use troupe_messages::policy::{Answer, ApprovalRequest, QuestionRequest, Verdict};

use super::{Hub, Message};
use crate::asks::{Ask, Response};

pub(super) struct Asks(pub(super) Address<Hub>);

impl Asks {
    /// Waits for a person, for as long as the server runs.
    async fn ask(&self, ask: Ask) -> Option<Response> {
        let ask = Arc::new(ask);
        let _queued = WithdrawOnDrop { hub: &self.0, ask: &ask };
        // A hub that restarts has forgotten the ask, so it is put again under the same id.
        while !self.0.cell().status().state.is_final() {
            if let Ok(response) = self.0.ask(|reply| Message::Ask(ask.clone(), reply)).await {
                return Some(response);
            }
            self.0.cell().wait_for(|status| status.state == State::Running).await;
        }
        None
    }
}

impl Respondent for Asks {
    async fn approval(&self, request: Arc<ApprovalRequest>) -> Option<Verdict> {
        self.ask(Ask::approval(request)).await?.outcome
    }

    async fn questions(&self, request: Arc<QuestionRequest>) -> Option<Vec<Answer>> {
        self.ask(Ask::questions(request)).await?.answers
    }
}

struct WithdrawOnDrop<'a> {
    hub: &'a Address<Hub>,
    ask: &'a Ask,
}

impl Drop for WithdrawOnDrop<'_> {
    fn drop(&mut self) {
        self.hub.tell(Message::Withdraw(self.ask.id.clone()));
    }
}
