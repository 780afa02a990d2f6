//! Running a reply's calls. Neighbours that may overlap do so, any other call is a barrier, and
//! results are logged in the model's order.

use std::sync::Arc;

use futures::{StreamExt, stream};
use serde_json::{Map, Value};
use troupe_kernel::{Entries, Fault};
use troupe_messages::agent::Delivery;
use troupe_messages::content::ToolCall;
use troupe_messages::records::At;
use troupe_messages::session::{Durability, State, Unanswered};
use troupe_messages::tools::{Call, Effects, Output, Tool, ToolError, Tools};

use super::Running;
use crate::{closing, inbox};

impl Running {
    /// On a cancel, calls that have not started are left for the driver to answer.
    pub(super) async fn run_calls(&self) -> Result<(), Fault> {
        let (at, calls) = (self.at(), self.progress().unanswered);
        let tools = self.turn.ctx.await_entries::<Tool>().await;
        let parallel = |owed: &Unanswered| tools.named(&owed.call.name).is_some_and(|tool| tool.parallel);
        let groups: Vec<_> = calls.chunk_by(|a, b| parallel(a) && parallel(b)).collect();
        for group in groups {
            let run = |index: usize| self.run_call(at, &group[index]);
            let mut outputs = stream::iter(0..group.len()).map(run).buffered(self.max_parallel);
            for owed in group {
                let Some(output) = outputs.next().await.transpose()?.flatten() else { return Ok(()) };
                let (context, result) =
                    (output.context.clone(), closing::result(at, &owed.call, Arc::unwrap_or_clone(output)));
                let log = |state: &State| {
                    [result].into_iter().chain(inbox::insert(state, Delivery::Inject, context)).collect()
                };
                self.session.update(Durability::Buffered, Box::new(log)).await?;
            }
        }
        Ok(())
    }

    async fn run_call(&self, at: At, owed: &Unanswered) -> Result<Option<Arc<Output>>, Fault> {
        if self.turn.cancel.is_cancelled() {
            return Ok(None);
        }
        let call = self.prepare(&owed.call, &self.turn.ctx.await_entries().await);
        if owed.started.is_none() {
            let harmless = call.as_ref().map_or(true, |call| call.tool.effects == Effects::None);
            let durability = if harmless { Durability::Buffered } else { Durability::Synced };
            self.session.append_all(durability, vec![closing::called(at, &owed.call)]).await?;
        }
        Ok(Some(match call {
            // A crash caught it in flight.
            Ok(call) if owed.started.is_some() && call.tool.effects == Effects::Once => {
                Arc::new(closing::outcome_unknown().into())
            }
            Err(error) if owed.started.is_some() && error.code == "UNKNOWN_TOOL" => {
                Arc::new(closing::outcome_unknown().into())
            }
            Err(error) => Arc::new(error.into()),
            Ok(call) => self.turn.ctx.await_service::<dyn Tools>().await?.execute(call).await,
        }))
    }

    fn prepare(&self, call: &ToolCall, tools: &Entries<Tool>) -> Result<Call, ToolError> {
        let Running { turn, .. } = self;
        let tool = tools.named(&call.name).cloned();
        let tool =
            tool.ok_or_else(|| ToolError::new("UNKNOWN_TOOL", format!("there is no tool named `{}`", call.name)))?;
        let arguments: Map<String, Value> = match call.arguments.trim() {
            "" => Map::new(),
            text => serde_json::from_str(text).map_err(|error| {
                ToolError::new(
                    "INVALID_ARGS",
                    format!("the arguments are not a JSON object ({error}), so the call was not run"),
                )
            })?,
        };
        Ok(Call::new(
            turn.agent.clone(),
            call.id.clone(),
            tool,
            Arc::new(arguments.into()),
            turn.cancel.clone(),
            turn.ctx.clone(),
        ))
    }
}
