//! Taking approvals and questions to a person.

use std::sync::Arc;

use troupe_kernel::Ctx;
use troupe_messages::policy::{Answer, ApprovalRequest, QuestionRequest, Verdict};

/// A front end's way to its person. Giving nothing leaves a request to any other front end, and a
/// future is dropped if its request is withdrawn.
pub trait Respondent: Send + Sync + 'static {
    /// Whether the call may run.
    fn approval(&self, request: Arc<ApprovalRequest>) -> impl Future<Output = Option<Verdict>> + Send;

    /// An answer to each question.
    fn questions(&self, request: Arc<QuestionRequest>) -> impl Future<Output = Option<Vec<Answer>>> + Send;
}

/// Puts the requests of every agent below `ctx`'s scope to `respondent`, for the life of its cell.
pub fn take_asks(ctx: &Ctx, respondent: &Arc<impl Respondent>) {
    let approvals = respondent.clone();
    ctx.on_serial(move |request: Arc<ApprovalRequest>| {
        let respondent = approvals.clone();
        async move { Ok(respondent.approval(request).await) }
    });
    let questions = respondent.clone();
    ctx.on_serial(move |request: Arc<QuestionRequest>| {
        let respondent = questions.clone();
        async move { Ok(respondent.questions(request).await) }
    });
}
