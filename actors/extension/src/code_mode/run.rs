//! One call of `run_code`: its script's calls go through the pipeline and into the log like any others.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use troupe_kernel::Fault;
use troupe_messages::content::Block;
use troupe_messages::log::Draft;
use troupe_messages::session::Durability;
use troupe_messages::tools::{Call, Effects, INNER_CALL, Output, Tool, ToolError, Tools};

use super::engine::{Answer, Event, InnerCall, Script};
use super::{Limits, RUN_CODE};

/// A script of `run_code` is about to call a tool.
const DISPATCH_START: &str = "tool/ptc-dispatch-start";
/// The result of a call that a script made.
const DISPATCH: &str = "tool/ptc-dispatch";

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Arguments {
    /// The body of an async function, in plain JavaScript.
    code: String,
    /// What it does, in a few words.
    #[serde(rename = "description")]
    _description: String,
    /// Stop it, and its calls, after so many milliseconds.
    timeout_ms: Option<NonZeroU64>,
}

/// A call that waits its turn, and its tool if there is one.
type Queued = (InnerCall, Option<Arc<Tool>>);

pub(super) async fn run_code(arguments: Arguments, mut call: Call, limits: Limits) -> Result<Output, ToolError> {
    call.cancel = call.cancel.child_token();
    let visible = call.ctx.await_entries::<Tool>().await;
    let names = visible.iter().map(|tool| tool.spec.name.clone()).filter(|name| name != RUN_CODE).collect();
    let mut script = Script::start(arguments.code, names, limits)?;
    let allowed = arguments.timeout_ms.map(|ms| Duration::from_millis(ms.get()).min(limits.longest_deadline));
    let mut deadline = pin!(tokio::time::sleep(allowed.unwrap_or(Duration::MAX)));

    let mut queue = VecDeque::<Queued>::new();
    let mut running = FuturesUnordered::new();
    let mut alone = false;
    let mut output = Output::default();
    let mut printed = String::new();
    let mut ending = None;
    loop {
        // As in a step: neighbours that may overlap do so, and any other call is a barrier.
        while let Some((inner, tool)) = queue.pop_front_if(|(_, tool)| {
            running.is_empty() || (!alone && overlaps(tool.as_deref()) && running.len() < limits.overlap)
        }) {
            alone = !overlaps(tool.as_deref());
            running.push(dispatch(&call, inner, tool));
        }
        if ending.is_some() && running.is_empty() {
            break;
        }
        let ended = tokio::select! {
            biased;
            () = call.cancel.cancelled(), if !matches!(ending, Some(Err(_))) => {
                Err(ToolError::new("ABORTED", "the script was cancelled"))
            }
            () = &mut deadline, if !call.cancel.is_cancelled() => {
                call.cancel.cancel();
                Err(out_of_time(allowed.unwrap_or_default()))
            }
            Some(done) = running.next() => {
                let (number, result) = done?;
                let _ = script.answers.send(answer(number, &result));
                carry_over(&result, &mut output);
                continue;
            }
            event = script.events.recv(), if ending.is_none() => match event {
                Some(Event::Call(inner)) if queue.len() < limits.pending_calls => {
                    let tools = call.ctx.await_entries::<Tool>().await;
                    let tool = tools.named(&inner.name).filter(|_| inner.name != RUN_CODE).cloned();
                    queue.push_back((inner, tool));
                    continue;
                }
                Some(Event::Call(_)) => Err(failed(format!("over {} calls were waiting; await some", queue.len()))),
                Some(Event::Printed(line)) if printed.len() + line.len() < limits.output_bytes => {
                    printed.extend([&line, "\n"]);
                    continue;
                }
                Some(Event::Printed(_)) => Err(failed(format!("it printed over {} bytes", limits.output_bytes))),
                Some(Event::Returned(value)) => Ok(value),
                Some(Event::Threw(cause)) => Err(failed(cause)),
                Some(Event::OutOfTime) => Err(out_of_time(limits.computing)),
                None => Err(failed("its engine crashed".into())),
            },
        };
        script.events.close();
        if ended.is_err() {
            queue.clear();
        }
        ending = Some(ended);
    }
    match ending.unwrap_or_else(|| Ok(String::new())) {
        Ok(value) => printed.push_str(&value),
        Err(error) => {
            printed = format!("Error: {}\n{printed}", error.message);
            output.error = Some(error.code);
        }
    }
    output.content.insert(0, Block::text(printed.trim_end()));
    Ok(output)
}

fn overlaps(tool: Option<&Tool>) -> bool {
    tool.is_none_or(|tool| tool.parallel)
}

fn failed(cause: String) -> ToolError {
    ToolError::new("CODE_RUN_FAILED", format!("the script failed: {cause}"))
}

fn out_of_time(limit: Duration) -> ToolError {
    ToolError::new("TOOL_TIMEOUT", format!("the script was stopped after {limit:?}"))
}

async fn dispatch(outer: &Call, inner: InnerCall, tool: Option<Arc<Tool>>) -> Result<(u64, Arc<Output>), Fault> {
    let InnerCall { number, name, arguments } = inner;
    let id = format!("{}{INNER_CALL}{number}", outer.id);
    let arguments = Arc::new(Value::from(arguments));
    let mut record = json!({
        "rootCallId": outer.id, "parentCallId": outer.id, "subCallId": id, "name": name, "arguments": *arguments,
    });
    let session = outer.agent.session();
    let harmless = tool.as_ref().is_none_or(|tool| tool.effects == Effects::None);
    let durability = if harmless { Durability::Buffered } else { Durability::Synced };
    session.append_all(durability, vec![Draft::raw(DISPATCH_START, &record)]).await?;

    let output = match tool {
        Some(tool) => {
            let call =
                Call::new(outer.agent.clone(), id.into(), tool, arguments, outer.cancel.clone(), outer.ctx.clone());
            outer.ctx.await_service::<dyn Tools>().await?.execute(call).await
        }
        None => Arc::new(ToolError::new("UNKNOWN_TOOL", format!("there is no tool named `{name}`")).into()),
    };
    record["isError"] = output.error.is_some().into();
    record["content"] = json!(output.content);
    if let Some(meta) = &output.meta {
        record["meta"] = meta.clone();
    }
    session.append(Draft::raw(DISPATCH, &record)).await?;
    Ok((number, output))
}

fn answer(number: u64, result: &Output) -> Answer {
    let mut text = result.text();
    if let Some(cause) = text.strip_prefix("Error: ").filter(|_| result.error.is_some()) {
        text = cause.to_owned();
    }
    Answer { number, code: result.error.clone(), text, details: result.meta.clone().filter(Value::is_object) }
}

/// What a script cannot pass on by printing: images, notices for the next step, and the end of the turn.
fn carry_over(inner: &Output, outer: &mut Output) {
    outer.content.extend(inner.content.iter().filter(|block| !matches!(block, Block::Text { .. })).cloned());
    outer.context.extend(inner.context.iter().cloned());
    outer.concludes_turn |= inner.concludes_turn;
}
