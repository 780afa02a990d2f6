//! Keeps a conversation within its model's window. This module decides when; [`round`] does it.
//!
//! From gentlest to harshest: lower the output limit, prune old results, summarise the start.

mod checkpoint;
mod plan;
mod policy;
mod prune;
mod records;
mod round;
mod summary;
mod window;

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;
use troupe_kernel::{Ctx, Fault, Next, Plugin, Service};
use troupe_messages::agent::{Agent, Cancelled, ChooseModel, PreStep, Recovery, RequestError, Setup};
use troupe_messages::command::Command;
use troupe_messages::compaction::CompactionStart;
use troupe_messages::llm::{CallConfig, Failure, Llm, code};
use troupe_messages::records::Ending;

pub(crate) use self::policy::CompactionBasic;
use self::policy::Policies;
pub(crate) use self::prune::Pruner;
use self::records::CompactionEnd;
use self::round::{Round, Trigger};
use self::window::Model;
use crate::meter::{TokenMeter, estimate};

/// The code of a failure that is compaction's own.
const FAILED: &str = "COMPACTION_FAILED";
/// The errors of a compaction that was cut short, which say nothing about whether the next will work.
const CANCELLED: &str = "cancelled";
const INTERRUPTED: &str = "interrupted";
/// After a failed summary, pressure alone brings no other until this many messages have come.
const BACKOFF_MESSAGES: usize = 20;

impl Plugin for CompactionBasic {
    const NAME: &'static str = "compaction-basic";
    const INJECT: &'static [&'static str] = &["tokenMeter"];

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let auto = self.auto != Some(false);
        let shared = Arc::new(Compaction { policies: Policies::new(self)?, meter: ctx.service()?, ctx: ctx.clone() });
        ctx.provide(shared.clone())?;
        ctx.optional().on_parallel(|setup: Arc<Setup>| async move { end_interrupted(&setup.agent).await });

        // Innermost, so that it sizes up the model that the other listeners have chosen.
        let compaction = shared.clone();
        ctx.last().around(move |mut choice: ChooseModel, next: Next<ChooseModel>| {
            let compaction = compaction.clone();
            async move {
                if let Some(model) = compaction.model(&choice.agent, Some(choice.config.clone())).await? {
                    let lower = model.lower_output(compaction.meter.tokens(&choice.agent), &choice.failures);
                    choice.config.max_tokens = lower.or(choice.config.max_tokens);
                }
                next.run(choice).await
            }
        });
        if !auto {
            return Ok(());
        }

        let compaction = shared.clone();
        ctx.around(move |step: PreStep, next: Next<PreStep>| {
            let compaction = compaction.clone();
            async move {
                compaction.compact_if_needed(&step).await?;
                next.run(step).await
            }
        });
        // Outermost, as sending the same request again cannot help.
        ctx.first().around(move |mut error: RequestError, next: Next<RequestError>| {
            let compaction = shared.clone();
            async move {
                if error.failure.code == code::CONTEXT_WINDOW_EXCEEDED
                    && let Some(recovery) = Box::pin(compaction.recover(&mut error)).await?
                {
                    return Ok(recovery);
                }
                next.run(error).await
            }
        });
        Ok(())
    }
}

/// A crash leaves the history whole, but a `compaction/start` without its end.
async fn end_interrupted(agent: &Agent) -> Result<(), Fault> {
    let session = agent.session();
    let start = session.state().latest::<CompactionStart>();
    let end = start.and_then(|start| records::abandon(start, &session.state(), INTERRUPTED.to_owned()));
    if let Some(end) = end {
        session.append(end).await?;
    }
    Ok(())
}

struct Compaction {
    policies: Policies,
    meter: Arc<TokenMeter>,
    ctx: Ctx,
}

impl Service for Compaction {
    const KEY: &'static str = "compaction";
}

impl Compaction {
    /// The given model, or else the agent's. None if it is refused, which the loop will report.
    async fn model(&self, agent: &Agent, config: Option<CallConfig>) -> Result<Option<Model>, Fault> {
        let llm = self.ctx.await_service::<dyn Llm>().await?;
        Ok(config.or_else(|| agent.options().model).and_then(|config| Model::resolve(agent, &*llm, config).ok()))
    }

    async fn round(&self, agent: &Agent, model: &Model, trigger: Trigger, tokens: u64) -> Result<u64, Failure> {
        let llm = self
            .ctx
            .await_service::<dyn Llm>()
            .await
            .map_err(|error| Failure::new(code::CRASHED, error.to_string()))?;
        let pruner = self.ctx.service::<Pruner>().ok().filter(|_| trigger != Trigger::Command);
        let policy = self.policies.of(&model.config);
        Round { agent, llm: &*llm, model, policy, pruner: pruner.as_deref(), trigger, tokens }.run().await
    }

    /// A failure here is only logged: the request may well still fit.
    async fn compact_if_needed(&self, step: &PreStep) -> Result<(), Fault> {
        let agent = &step.agent;
        let Some(model @ Model { window: Some(window), .. }) = &self.model(agent, None).await? else {
            return Ok(());
        };
        let policy = self.policies.of(&model.config);
        let incoming: u64 = step.messages.iter().map(|message| estimate(message)).sum();
        // Input that could never fit is no reason to give up any history.
        if incoming >= *window {
            return Ok(());
        }
        let mut tokens = self.meter.tokens(agent);
        for _ in 0..=policy.pressure_retries {
            if tokens.saturating_add(incoming) < policy.threshold(*window) || failed_lately(agent) {
                break;
            }
            let superseded = step.messages.iter().any(|message| checkpoint::is_request(message));
            match Box::pin(self.round(agent, model, Trigger::Pressure { superseded }, tokens)).await {
                Ok(0) => break,
                Ok(saved) => tokens = tokens.saturating_sub(saved),
                Err(failure) => {
                    tracing::warn!("the conversation of {} was not compacted: {failure}", agent.id());
                    break;
                }
            }
        }
        Ok(())
    }

    /// None leaves the error, which may have become that of a summary request, to the other listeners.
    async fn recover(&self, error: &mut RequestError) -> Result<Option<Recovery>, Fault> {
        let RequestError { agent, failure, earlier, .. } = error;
        let Some(mut model) = self.model(agent, Some(error.config.clone())).await? else { return Ok(None) };
        if let Some(reported) = model.learn(failure) {
            agent.session().append(reported).await?;
        }
        let policy = self.policies.of(&model.config);
        let tokens = self.meter.tokens(agent);
        let overflows = earlier.iter().filter(|failure| failure.code == code::CONTEXT_WINDOW_EXCEEDED).count();
        let blames_output = window::blames_output(failure);
        if overflows == 0
            && blames_output
            && model.window.is_none_or(|window| tokens < policy.threshold(window))
            && model.lower_output(tokens, [&*failure]).is_some()
        {
            return Ok(Some(Recovery::Retry));
        }

        // The first overflow may have been spent on the output limit.
        let rounds = policy.overflow_retries as usize + usize::from(blames_output && policy.overflow_retries > 0);
        let why = if overflows >= rounds {
            format!("It is still too large after {overflows} tries to shrink it")
        } else {
            // Whatever the meter says, the request is now known to fill the window.
            match self.round(agent, &model, Trigger::Overflow, tokens.max(model.window.unwrap_or(0))).await {
                Ok(0) => "Nothing in it can be shortened".to_owned(),
                Ok(_) => return Ok(Some(Recovery::Retry)),
                Err(cause) if [FAILED, code::CONTEXT_WINDOW_EXCEEDED].contains(&cause.code.as_str()) => {
                    format!("Compacting it failed ({cause})")
                }
                // An outage or a spent budget is waited out or reported just as for any other request.
                Err(mut cause) => {
                    cause.message =
                        format!("the conversation needs a summary to fit, and that failed: {}", cause.message);
                    *failure = cause;
                    return Ok(None);
                }
            }
        };
        let mut error = failure.clone();
        error.message = format!(
            "the request does not fit the model's context window ({}). {why}; send less, start a new session, or \
             choose a model with a larger window",
            failure.message
        );
        Ok(Some(Recovery::End(Ending::Error { error })))
    }

    async fn on_command(&self, agent: &Agent) -> Result<String, Fault> {
        if agent.is_running() {
            return Err("the agent is working; let it finish, or cancel it, before /compact".into());
        }
        let model = self.model(agent, None).await?.ok_or("the agent's model is not available; see /model")?;
        let tokens = self.meter.tokens(agent);
        match self.round(agent, &model, Trigger::Command, tokens).await {
            Ok(0) => Ok("There is nothing to compact yet.".to_owned()),
            Ok(saved) => Ok(format!("Compacted from about {tokens} tokens to about {}.", tokens.saturating_sub(saved))),
            Err(failure) => Err(format!("the history is unchanged, because compaction failed: {failure}").into()),
        }
    }
}

fn failed_lately(agent: &Agent) -> bool {
    let session = agent.session();
    let state = session.state();
    state.events::<CompactionEnd>().last().is_some_and(|event| {
        let error = event.parse::<CompactionEnd>().and_then(|end| end.error);
        error.is_some_and(|error| ![CANCELLED, INTERRUPTED].contains(&error.as_str()))
            && state.history.iter().rev().take(BACKOFF_MESSAGES).any(|node| node.seq < event.seq)
    })
}

/// Gives people `/compact`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct CommandCompact {}

impl Plugin for CommandCompact {
    const NAME: &'static str = "command-compact";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        let own = ctx.clone();
        let command = Command::new("compact", "Replace the earlier conversation with a summary", move |agent, rest| {
            compact(own.clone(), agent, rest)
        });
        Ok(ctx.register(command)?)
    }
}

async fn compact(ctx: Ctx, agent: Agent, rest: String) -> Result<String, Fault> {
    if !rest.is_empty() {
        return Err("/compact takes no arguments".into());
    }
    // Looked up now, so that a patch can disable compaction without knowing of this row.
    let compaction = ctx.service::<Compaction>()?;
    let scope = agent.ctx();
    let _loaded = agent.pin();
    let work = move |ctx: Ctx| async move {
        let cancel = CancellationToken::new();
        let on_cancel = cancel.clone();
        ctx.on(move |_: &Cancelled| on_cancel.cancel());
        cancel.run_until_cancelled(compaction.on_command(&agent)).await
    };
    scope.run("compact", work).await?.unwrap_or_else(|| Err("cancelled; the history is unchanged".into()))
}
