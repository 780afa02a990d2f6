//! The provider of [`Approval`].

use std::sync::Arc;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Entry, Fault, Plugin, describe};
use troupe_messages::agent::{Agent, Setup};
use troupe_messages::ids::MessageId;
use troupe_messages::policy::{
    Approval, ApprovalAsked, ApprovalDecided, ApprovalPolicy, ApprovalPolicySet, ApprovalRequest, Verdict,
};
use troupe_messages::prompt::Context;
use troupe_messages::session::Durability;
use troupe_messages::tools::Call;

use super::lineage;

/// Asks a person before a call goes beyond its limits.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct UserApproval {
    /// `never` rejects without asking. Default: `never` in danger-full-access, and otherwise `ask`.
    policy: Option<ApprovalPolicy>,
}

impl Plugin for UserApproval {
    const NAME: &'static str = "user-approval";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let approvals = Approvals { configured: self.policy };
        ctx.register(approvals)?;
        ctx.provide::<dyn Approval>(Arc::new(approvals))?;
        ctx.on_parallel(|setup: Arc<Setup>| withdraw_unanswered(setup.agent.clone()));
        Ok(ctx.register(Context::new("approval:policy", move |agent| {
            Some(String::from(match approvals.policy_of(agent) {
                ApprovalPolicy::Ask => "Approvals: the user is asked. If nobody can answer, the request is denied.",
                _ => "Approvals: off. Whatever needs one is rejected, so do not set sandbox_permissions.",
            }))
        }))?)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Approvals {
    pub(super) configured: Option<ApprovalPolicy>,
}

impl Entry for Approvals {
    fn name(&self) -> &str {
        "approvalPolicy"
    }
}

impl Approvals {
    /// An agent may ask only if every agent above it may.
    pub(super) fn policy_of(&self, agent: &Agent) -> ApprovalPolicy {
        let never = |agent: &Agent| {
            let logged = agent.session().state().latest::<ApprovalPolicySet>();
            // A profile that forbids asking binds older sessions too, unless a person has overruled it.
            let overruled = logged.as_ref().is_some_and(|logged| logged.source.is_some());
            logged.is_some_and(|logged| logged.policy == ApprovalPolicy::Never)
                || (self.configured == Some(ApprovalPolicy::Never) && !overruled)
        };
        if lineage(agent).any(never) { ApprovalPolicy::Never } else { ApprovalPolicy::Ask }
    }

    async fn decide(&self, call: &Call, reason: &str) -> Result<Verdict, Fault> {
        let agent = &call.agent;
        let id = MessageId::random().to_string();
        let asked = ApprovalAsked::new(id.clone(), call.name(), call.id.clone(), reason);
        agent.session().commit(asked).await?;
        let outcome = match self.policy_of(agent) {
            ApprovalPolicy::Ask => ask(ApprovalRequest::new(id.clone(), call.clone(), attributed(agent, reason))).await,
            _ => Verdict::Rejected,
        };
        // A grant is on disk before anything acts on it.
        agent.session().commit(ApprovalDecided::new(id, outcome)).await?;
        Ok(outcome)
    }
}

#[async_trait]
impl Approval for Approvals {
    async fn request(&self, call: &Call, reason: &str) -> Verdict {
        self.decide(call, reason).await.unwrap_or_else(|fault| {
            tracing::error!("an approval could not be logged, so it is denied: {}", describe(&*fault));
            Verdict::Unavailable
        })
    }
}

/// Puts a request to whoever serves the user at the root of the tree.
async fn ask(request: ApprovalRequest) -> Verdict {
    let root = request.call.agent.root().ctx();
    let cancel = request.call.cancel.clone();
    match cancel.run_until_cancelled(root.serial(request)).await {
        None => Verdict::Cancelled,
        Some(Ok(Some(verdict))) => verdict,
        Some(Ok(None)) => Verdict::Unavailable,
        Some(Err(fault)) => {
            tracing::error!("an answerer of approvals failed: {}", describe(&*fault));
            Verdict::Unavailable
        }
    }
}

/// A child's reason, under its name.
fn attributed(agent: &Agent, reason: &str) -> String {
    match agent.parent() {
        Some(_) => format!("subagent {:?}: {reason}", agent.options().label.unwrap_or_else(|| agent.id().to_string())),
        None => reason.to_owned(),
    }
}

/// Closes the requests that were open when the agent last stopped.
async fn withdraw_unanswered(agent: Agent) -> Result<(), Fault> {
    let session = agent.session();
    let withdrawn: Vec<_> = {
        let state = session.state();
        let decided: std::collections::HashSet<_> = state.own::<ApprovalDecided>().map(|decided| decided.id).collect();
        let open = state.own::<ApprovalAsked>().filter(|asked| !decided.contains(&asked.id));
        open.map(|asked| ApprovalDecided::new(asked.id, Verdict::Cancelled).into()).collect()
    };
    if !withdrawn.is_empty() {
        session.append_all(Durability::Buffered, withdrawn).await?;
    }
    Ok(())
}
