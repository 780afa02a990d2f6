//! One worker's rate limit is every worker's. The way back, from one probe upwards, is then each
//! worker's own scheduler's.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use troupe_kernel::{Fault, Next};
use troupe_messages::llm::{Chunks, Request, code};
use troupe_messages::log::now;
use troupe_messages::notes::NoteKey;

use crate::shared::SharedValues;

/// For a refusal that names no time.
const USUAL_PAUSE: Duration = Duration::from_secs(1);
/// As the scheduler's. It also bounds what a wrong clock on one worker can do to the others.
const LONGEST_PAUSE_MS: u64 = 60_000;

pub(super) async fn share(values: SharedValues, request: Request, next: Next<Request>) -> Result<Chunks, Fault> {
    let key = NoteKey::new(None, format!("pause/{}/{}", request.config.provider, request.config.model));
    let mut waited_for = 0;
    while let Some(until) = values.read::<u64>(&key).await?.filter(|until| *until > now().max(waited_for)) {
        tokio::time::sleep(Duration::from_millis(until.saturating_sub(now()).min(LONGEST_PAUSE_MS))).await;
        waited_for = until;
    }
    let chunks = next.run(request).await?.inspect_err(move |failure| {
        if failure.code == code::RATE_LIMIT {
            let asked = failure.retry_after.unwrap_or(USUAL_PAUSE).as_millis().try_into().unwrap_or(u64::MAX);
            let until = now() + LONGEST_PAUSE_MS.min(asked);
            let extend = move |latest: &mut u64| *latest = until.max(*latest).min(now() + LONGEST_PAUSE_MS);
            drop(values.update(key.clone(), extend));
        }
    });
    Ok(chunks.boxed())
}
