//! Budgets. A request reserves the most that it can take from every budget above its agent, and
//! settles on what it did take. So however many run at once, their sum stays within each limit.

mod account;
mod book;
mod estimate;
mod ledger;
mod reservation;

use std::num::NonZeroU64;
use std::sync::Arc;

use futures::StreamExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Next, Plugin};
use troupe_messages::agent::{Agent, ChooseModel, Idle, Reason, Recovery, RequestError, Setup};
use troupe_messages::llm::{CallConfig, Chunks, Failure, Llm, ModelInfo, Purpose, Request};
use troupe_messages::records::Ending;
use troupe_messages::subagent::{BUDGET_EXHAUSTED, Budget, Budgets, TREE_BUDGET_EXHAUSTED};
use troupe_messages::tools::{Execute, Output, Tool, ToolError};

use self::account::{Bank, Payer};
pub(crate) use self::account::{catch_up, write_off};
use self::book::Need;
use self::reservation::{Reservation, deadline};
use crate::local;

const PRICE_UNKNOWN: &str = "PRICE_UNKNOWN";
/// The cap for a model whose own limit is not known, which a larger one might exceed.
const UNKNOWN_MODEL_OUTPUT: u64 = 8_192;

/// Enforces the budgets that agents have. It sets none itself.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct Enforcer {
    /// The longest reply under a limit on tokens or money. Each request reserves this much, so a
    /// lower value lets more of them run at once.
    max_output_tokens: NonZeroU64,
    /// Shared by this plugin's lives.
    #[serde(skip)]
    bank: Arc<Bank>,
}

impl Default for Enforcer {
    fn default() -> Self {
        Self { max_output_tokens: const { NonZeroU64::new(32_768).unwrap() }, bank: Arc::default() }
    }
}

/// A step reserves as its model is chosen, because the cap on its reply has to be in the log before
/// the request is. The reservation, or the refusal, waits here in between.
#[derive(Default)]
struct Booked(Mutex<Option<Result<Reservation, Failure>>>);

impl Booked {
    fn take(agent: &Agent) -> Option<Result<Reservation, Failure>> {
        local::get::<Self>(agent)?.0.lock().take()
    }
}

impl Plugin for Enforcer {
    const NAME: &'static str = "budget";
    const POLICY: bool = true;

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        // Outermost, so that it sees the model that the others have chosen, and no retry outlasts it.
        let (enforcer, outermost) = (Arc::new(self), ctx.first());
        let this = enforcer.clone();
        outermost.around(move |choice, next| this.clone().choose(choice, next));
        let this = enforcer.clone();
        outermost.around(move |error, next| this.clone().recover(error, next));
        let this = enforcer.clone();
        outermost.around(move |execute, next| this.clone().execute(execute, next));
        // Innermost, so that a listener which repeats a request pays for each.
        let this = enforcer.clone();
        ctx.last().around(move |request, next| this.clone().stream(request, next));
        ctx.on_parallel(|idle: Arc<Idle>| async move {
            drop(Booked::take(&idle.agent));
            Ok(())
        });
        ctx.on_parallel(|setup: Arc<Setup>| async move {
            if setup.reason != Reason::Created {
                write_off(&setup.agent, setup.agent.id());
            }
            Ok(())
        });
        Ok(ctx.provide::<dyn Budgets>(enforcer)?)
    }
}

impl Enforcer {
    async fn choose(self: Arc<Self>, choice: ChooseModel, next: Next<ChooseModel>) -> Result<CallConfig, Fault> {
        let (agent, payers) = (choice.agent.clone(), self.bank.payers(&choice.agent));
        if payers.is_empty() {
            return next.run(choice).await;
        }
        drop(Booked::take(&agent));
        let mut config = next.run(choice).await?;
        let input = {
            let (session, tools) = (agent.session(), agent.ctx().entries::<Tool>());
            let state = session.state();
            let since = |counted| estimate::input_since(counted, state.system.as_ref(), &state.history);
            state.last_usage.and_then(since).unwrap_or_else(|| {
                let system = state.system.as_ref().map(|node| &*node.message);
                estimate::input(system, tools.iter().map(|tool| &*tool.spec), &state.history)
            })
        };
        let booked = Box::pin(self.reserve(&agent, &payers, &mut config, input, Purpose::Step)).await?;
        *local::get_or::<Booked>(&agent, Arc::default).0.lock() = Some(booked);
        Ok(config)
    }

    async fn stream(self: Arc<Self>, mut request: Request, next: Next<Request>) -> Result<Chunks, Fault> {
        let payers = request.agent.as_ref().map(|agent| self.bank.payers(agent)).unwrap_or_default();
        let Some(agent) = request.agent.clone().filter(|_| !payers.is_empty()) else { return next.run(request).await };
        let booked = match Booked::take(&agent).filter(|_| request.purpose == Purpose::Step) {
            Some(booked) => booked,
            None => {
                let tools = request.tools.specs.iter().map(|spec| &**spec);
                let input = estimate::input(request.system.as_deref(), tools, &request.history);
                let mut config = request.config.clone();
                let booked = Box::pin(self.reserve(&agent, &payers, &mut config, input, request.purpose)).await?;
                // A step's settings are in the log by now, and have to stay as they are.
                if request.purpose != Purpose::Step {
                    request.config = config;
                }
                booked
            }
        };
        Ok(match booked {
            Ok(reservation) => reservation.meter(next.run(request).await?, deadline(payers)),
            Err(refusal) => futures::stream::iter([Err(refusal)]).boxed(),
        })
    }

    /// Reserves for a request, and lowers its cap on the reply to what was reserved.
    async fn reserve(
        &self,
        agent: &Agent,
        payers: &[Payer],
        config: &mut CallConfig,
        input: u64,
        purpose: Purpose,
    ) -> Result<Result<Reservation, Failure>, Fault> {
        let (ctx, mut resolved) = (agent.ctx(), config.clone());
        let info = match ctx.await_service::<dyn Llm>().await?.await_resolve(&ctx, &mut resolved).await {
            Ok(info) => info,
            Err(failure) => return Ok(Err(failure)),
        };
        let limits: Vec<_> = payers.iter().map(Payer::limit).collect();
        if let Err(refusal) = limits.iter().try_for_each(|limit| check_price(limit, config, &info)) {
            return Ok(Err(refusal));
        }
        let caps_reply = limits.iter().any(|limit| limit.max_tokens.is_some() || limit.max_cost.is_some());
        let output = resolved.max_tokens.unwrap_or(UNKNOWN_MODEL_OUTPUT).min(self.max_output_tokens.get());
        let price = info.price.map(|price| price.for_prompt(input));
        let need = Need {
            input,
            output: if caps_reply { output } else { 0 },
            input_price: price.map_or(0.0, |price| price.input.max(price.cache_write.unwrap_or(0.0)) / 1e6),
            output_price: price.map_or(0.0, |price| price.output / 1e6),
            unpriced: price.is_none() && limits.iter().any(|limit| limit.max_cost.is_some()),
            steps: u64::from(purpose == Purpose::Step),
        };
        let reservation = Reservation::make(payers, need, info.price).await;
        if let Some(reservation) = reservation.as_ref().ok().filter(|_| caps_reply) {
            config.max_tokens = Some(reservation.output());
        }
        Ok(reservation)
    }

    async fn recover(self: Arc<Self>, error: RequestError, next: Next<RequestError>) -> Result<Recovery, Fault> {
        let out = |error| Ok(Recovery::End(Ending::Budget { error }));
        match (error.failure.code.as_str(), deadline(self.bank.payers(&error.agent))) {
            (BUDGET_EXHAUSTED | TREE_BUDGET_EXHAUSTED, _) => out(error.failure),
            (PRICE_UNKNOWN, _) => Ok(Recovery::End(Ending::Error { error: error.failure })),
            (_, None) => next.run(error).await,
            (_, Some(deadline)) => tokio::select! {
                recovery = next.run(error) => recovery,
                failure = deadline => out(failure),
            },
        }
    }

    /// Cancels a call when the time is up. The turn then ends at its next request.
    async fn execute(self: Arc<Self>, mut execute: Execute, next: Next<Execute>) -> Result<Output, Fault> {
        let Some(deadline) = deadline(self.bank.payers(&execute.call.agent)) else { return next.run(execute).await };
        let cancel = execute.call.cancel.child_token();
        execute.call.cancel = cancel.clone();
        let mut running = Box::pin(next.run(execute));
        let failure = tokio::select! {
            output = &mut running => return output,
            failure = deadline => failure,
        };
        cancel.cancel();
        let output = running.await?;
        if output.error.is_none() {
            return Ok(output);
        }
        Ok(ToolError::new(failure.code, format!("{}, so this call was stopped.\n{}", failure.message, output.text()))
            .into())
    }
}

impl Budgets for Enforcer {
    fn check(&self, ctx: &Ctx, budget: &Budget, model: &CallConfig) -> Result<(), Failure> {
        match (budget.max_cost, ctx.service::<dyn Llm>()) {
            (Some(cost), _) if !(cost.is_finite() && cost >= 0.0) => {
                Err(Failure::new("INVALID_ARGS", format!("a limit on money must be 0 or more dollars, not {cost}")))
            }
            (Some(_), Ok(llm)) => check_price(budget, model, &llm.resolve(ctx, &mut model.clone())?),
            // Each request checks the price again.
            _ => Ok(()),
        }
    }

    fn time_up(&self, agent: &Agent) -> Option<BoxFuture<'static, Failure>> {
        deadline(self.bank.payers(agent))
    }
}

fn check_price(budget: &Budget, model: &CallConfig, info: &ModelInfo) -> Result<(), Failure> {
    if budget.max_cost.is_none() || info.price.is_some() || info.reports_cost {
        return Ok(());
    }
    let reason = format!(
        "a limit on money cannot be kept, because the price of {}/{} is not known; \
         add a `price` to that model in a patch, or limit tokens instead",
        model.provider, model.model
    );
    Err(Failure::new(PRICE_UNKNOWN, reason))
}
