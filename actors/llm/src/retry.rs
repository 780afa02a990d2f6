//! Tries a failed request again within its step: a few times for a fault of that request, up to a
//! deadline for an outage, and on another route if one is configured.

use std::collections::HashMap;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_kernel::{Ctx, Fault, Next, Plugin};
use troupe_messages::agent::{ChooseModel, Recovery, RequestError};
use troupe_messages::ids::MessageId;
use troupe_messages::llm::{CallConfig, Failure, RetryMode, RetryScheduled, code};
use troupe_messages::log::Record;
use troupe_messages::records::At;

use crate::provider::Served;
use crate::routes::{ByRoute, for_route, route_name, warn_of_unknown};
use crate::scheduler::is_outage;

const MAX_RETRIES: usize = 5;
/// How long requests go straight to the fallback before the route is tried again.
const SHUNNED_FOR: Duration = Duration::from_secs(60);
const TRANSIENT: [&str; 10] = [
    code::RATE_LIMIT,
    code::SERVER,
    code::TRANSPORT,
    code::TIMEOUT,
    code::STREAM_CLOSED,
    code::EMPTY_RESPONSE,
    code::CRASHED,
    crate::code::UNREACHABLE,
    crate::code::MALFORMED_RESPONSE,
    crate::code::REPETITION,
];

/// Retries failed model requests.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct Retry {
    /// For providers that have none of their own.
    retry_policy: Policy,
    /// How long a step waits out a rate limit or an outage.
    outage_deadline_ms: u32,
    /// The `provider/model` that stands in for each `provider/model`, `provider` or `*`.
    fallbacks: ByRoute<String>,
    /// How long an outage lasts before the fallback takes over.
    fallback_after_ms: u32,
}

impl Default for Retry {
    fn default() -> Self {
        let (retry_policy, fallbacks) = Default::default();
        Self { retry_policy, outage_deadline_ms: 600_000, fallbacks, fallback_after_ms: 10_000 }
    }
}

/// Which failures are retried, how often and how soon.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct Policy {
    /// `always` retries with no count and no deadline.
    mode: RetryMode,
    /// Retries in one step. Unset, it is 5, and outages do not count.
    max_retries: Option<usize>,
    /// Unset, it is every transient code.
    retryable_codes: Option<Vec<String>>,
    /// The pauses between attempts.
    backoff: Backoff,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
struct Backoff {
    /// The first pause, which doubles each time.
    initial_delay_ms: f64,
    /// The longest pause.
    max_delay_ms: f64,
    /// The share by which a pause varies at random.
    jitter_ratio: f64,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { initial_delay_ms: 500.0, max_delay_ms: 10_000.0, jitter_ratio: 0.1 }
    }
}

impl Backoff {
    fn after(&self, earlier_failures: usize) -> Duration {
        let doubled = self.initial_delay_ms * 2_f64.powf(earlier_failures.min(64) as f64);
        let jitter = 1.0 + self.jitter_ratio * (2.0 * fastrand::f64() - 1.0);
        Duration::try_from_secs_f64(doubled.min(self.max_delay_ms) * jitter / 1000.0).unwrap_or_default()
    }
}

/// The delay is over.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Started {
    retry_id: MessageId,
    #[serde(flatten)]
    at: At,
    retry: usize,
}

impl Record for Started {
    const TYPE: &'static str = "llm/retry-started";
}

impl Plugin for Retry {
    const NAME: &'static str = "llm-retry";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        if let Some(name) = self.fallbacks.values().find(|name| !name.contains('/')) {
            return Err(format!("the fallback `{name}` must be written as provider/model").into());
        }
        let retrier = Arc::new(Retrier { settings: self, shunned: Mutex::default() });
        if !retrier.settings.fallbacks.is_empty() {
            let (retrier, checked) = (retrier.clone(), Once::new());
            ctx.around(move |choice: ChooseModel, next: Next<ChooseModel>| {
                let names = retrier.settings.fallbacks.iter().flat_map(|(from, to)| [from, to]);
                checked.call_once(|| warn_of_unknown(&choice.agent.ctx(), "fallbacks", names));
                let retrier = retrier.clone();
                async move { Ok(retrier.choose(next.run(choice).await?)) }
            });
        }
        ctx.around(move |error, next| retrier.clone().recover(error, next));
        Ok(())
    }
}

struct Retrier {
    settings: Retry,
    /// The routes that have a fallback and are down, each until when. All agents share the finding.
    shunned: Mutex<HashMap<String, Instant>>,
}

enum Verdict {
    Retry(Duration),
    /// With the reason.
    GiveUp(String),
}

impl Retrier {
    async fn recover(self: Arc<Self>, mut error: RequestError, next: Next<RequestError>) -> Result<Recovery, Fault> {
        let served = error.agent.ctx().entries::<Served>();
        let own_policy = served.named(&error.config.provider).and_then(|served| served.retry_policy());
        let policy = own_policy.unwrap_or(&self.settings.retry_policy);
        if !policy.covers(&error.failure) {
            return next.run(error).await;
        }
        let delay = match self.judge(policy, &error) {
            Verdict::Retry(delay) => delay,
            Verdict::GiveUp(reason) => {
                error.failure.message = format!("{} ({reason})", error.failure.message);
                return next.run(error).await;
            }
        };
        let (session, retry_id, retry) = (error.agent.session(), MessageId::random(), error.earlier.len() + 1);
        let scheduled = RetryScheduled {
            retry_id: retry_id.clone(),
            at: error.at,
            policy_key: route_name(&error.config),
            provider: error.config.provider,
            mode: policy.mode,
            retry,
            max_retries: policy.limit(&error.failure),
            delay_ms: delay.as_millis().try_into().unwrap_or(u64::MAX),
            failure: error.failure,
        };
        session.append(scheduled).await?;
        tokio::time::sleep(delay).await;
        session.append(Started { retry_id, at: error.at, retry }).await?;
        Ok(Recovery::Retry)
    }

    fn judge(&self, policy: &Policy, error: &RequestError) -> Verdict {
        let RequestError { failure, earlier, config, .. } = error;
        let delay = failure.retry_after.unwrap_or_else(|| policy.backoff.after(earlier.len()));
        let waited = error.since.elapsed().saturating_add(delay);
        let deadline = Duration::from_millis(self.settings.outage_deadline_ms.into());
        let counted = earlier.iter().filter(|failure| policy.covers(failure) && policy.limit(failure).is_some());
        let attempts = counted.count() + 1;
        // Each route of a chain of fallbacks gets the full count.
        let exhausted = policy.limit(failure).is_some_and(|limit| attempts % limit.saturating_add(1) == 0);
        let waits = is_outage(failure) || failure.retry_after.is_some();
        let too_long = waits && policy.mode == RetryMode::Normal && waited > deadline;
        let lasting = is_outage(failure) && waited >= Duration::from_millis(self.settings.fallback_after_ms.into());

        if (exhausted || lasting || too_long) && error.since.elapsed() <= deadline {
            self.shun(config);
        }
        if route_name(&self.choose(config.clone())) != route_name(config) && error.since.elapsed() <= deadline {
            Verdict::Retry(policy.backoff.after(0))
        } else if exhausted {
            Verdict::GiveUp(format!("gave up after attempt {}", earlier.len() + 1))
        } else if too_long {
            let asked =
                failure.retry_after.map(|wait| format!("the provider asks for a wait of {} s; ", wait.as_secs()));
            let (asked, deadline) = (asked.unwrap_or_default(), deadline.as_secs_f64());
            Verdict::GiveUp(format!("{asked}a step waits at most {deadline} s, set by outageDeadlineMs of llm-retry"))
        } else {
            Verdict::Retry(delay)
        }
    }

    fn shun(&self, route: &CallConfig) {
        if for_route(&self.settings.fallbacks, route).is_some() {
            self.shunned.lock().insert(route_name(route), Instant::now() + SHUNNED_FOR);
        }
    }

    /// The first route of the chain of fallbacks that is not shunned, or else `wanted` itself.
    fn choose(&self, wanted: CallConfig) -> CallConfig {
        let (now, mut shunned) = (Instant::now(), self.shunned.lock());
        shunned.retain(|_, until| now < *until);
        let fallback = |route: &CallConfig| Some(route.switched_to(for_route(&self.settings.fallbacks, route)?));
        let mut chain = std::iter::successors(Some(wanted.clone()), fallback).take(self.settings.fallbacks.len() + 1);
        chain.find(|route| !shunned.contains_key(&route_name(route))).unwrap_or(wanted)
    }
}

impl Policy {
    fn covers(&self, failure: &Failure) -> bool {
        match &self.retryable_codes {
            Some(codes) => codes.contains(&failure.code),
            None => TRANSIENT.contains(&failure.code.as_str()),
        }
    }

    /// How many failures of this kind a step may retry, if they are counted.
    fn limit(&self, failure: &Failure) -> Option<usize> {
        self.max_retries.or((!is_outage(failure)).then_some(MAX_RETRIES)).filter(|_| self.mode == RetryMode::Normal)
    }
}
