//! Running a reply's calls. Neighbours that may overlap do so, any other call is a barrier, and
//! results are logged in the model's order.

use std::sync::Arc;

use futures::{StreamExt, stream};
use troupe_kernel::{Entries, Fault};
use troupe_messages::agent::{Delivery, Turn};
use troupe_messages::content::ToolCall;
use troupe_messages::records::At;
use troupe_messages::session::{Durability, State, Unanswered};
use troupe_messages::tools::{Call, Effects, Output, Tool, ToolError, Tools};

use super::Running;
use crate::{arguments, closing, inbox, names};

impl Running {
    /// On a cancel, calls that have not started are left for the agent to answer.
    pub(super) async fn run_calls(&self) -> Result<(), Fault> {
        let at = self.at();
        let calls = self.progress().unanswered;
        let tools = self.turn.ctx.await_entries::<Tool>().await;
        let parallel =
            |pending: &Unanswered| names::find_tool(&tools, &pending.call.name).is_some_and(|tool| tool.parallel);
        let groups: Vec<_> = calls.chunk_by(|a, b| parallel(a) && parallel(b)).collect();
        for group in groups {
            let run = |index: usize| self.run_call(at, &group[index]);
            let mut outputs = stream::iter(0..group.len()).map(run).buffered(self.max_parallel);
            for pending in group {
                let Some(output) = outputs.next().await.transpose()?.flatten() else { return Ok(()) };
                let context = output.context.clone();
                let result = closing::result(at, &pending.call, Arc::unwrap_or_clone(output));
                let log = |state: &State| {
                    [result].into_iter().chain(inbox::insert(state, Delivery::Inject, context)).collect()
                };
                self.session.update(Durability::Buffered, Box::new(log)).await?;
            }
        }
        Ok(())
    }

    async fn run_call(&self, at: At, pending: &Unanswered) -> Result<Option<Arc<Output>>, Fault> {
        if self.turn.cancel.is_cancelled() {
            return Ok(None);
        }
        let mut as_run = pending.call.clone();
        let call = self.prepare(&mut as_run, &self.turn.ctx.await_entries().await);
        if pending.started.is_none() {
            let harmless = call.as_ref().map_or(true, |call| call.tool.effects == Effects::None);
            let durability = if harmless { Durability::Buffered } else { Durability::Synced };
            self.session.append_all(durability, vec![closing::called(at, &as_run)]).await?;
        }
        drop(as_run);
        let repeatable = call.as_ref().is_ok_and(|call| call.tool.effects != Effects::Once);
        Ok(Some(match call {
            // A crash caught it in flight.
            _ if pending.started.is_some() && !repeatable => Arc::new(closing::outcome_unknown().into()),
            Err(error) => Arc::new(error.into()),
            Ok(call) => self.turn.ctx.await_service::<dyn Tools>().await?.execute(call).await,
        }))
    }

    /// Reads `call` as the model meant it, and respells it to match, so that the log shows what runs.
    fn prepare(&self, call: &mut ToolCall, tools: &Entries<Tool>) -> Result<Call, ToolError> {
        let Turn { agent, cancel, ctx, .. } = &self.turn;
        let tool = names::find_tool(tools, &call.name).ok_or_else(|| names::unknown_tool(tools, &call.name))?;
        call.name.clone_from(&tool.spec.name);
        let mut arguments = arguments::parse(&call.arguments)?;
        if arguments::fit(ctx, tool, &mut arguments)? || call.arguments.trim_start().starts_with('"') {
            call.arguments = arguments.to_string();
        }
        let arguments = Arc::new(arguments);
        let mut call = Call::new(agent.clone(), call.id.clone(), tool.clone(), arguments, cancel.clone(), ctx.clone());
        call.is_fitted = true;
        Ok(call)
    }
}
