//! How much a plugin may send and print each second.

use std::time::{Duration, Instant};

/// How much a plugin may print each second, each line counting as at least [`SHORTEST_LINE`].
pub(crate) const LOG_BYTES: usize = 1 << 20;
const SHORTEST_LINE: usize = 256;

/// Counts bytes against an allowance for each second.
#[derive(Clone, Copy)]
pub(crate) struct RateLimit {
    allowance: usize,
    used: usize,
    since: Instant,
}

impl RateLimit {
    pub(crate) fn new(allowance: usize) -> Self {
        Self { allowance, used: 0, since: Instant::now() }
    }

    pub(crate) fn admits(&mut self, bytes: usize) -> bool {
        if self.since.elapsed() >= Duration::from_secs(1) {
            *self = Self::new(self.allowance);
        }
        self.used += bytes;
        self.used <= self.allowance
    }
}

pub(crate) fn log_line(plugin: &str, line: &str, limit: &mut RateLimit) -> Result<(), String> {
    if !limit.admits(line.len().max(SHORTEST_LINE)) {
        return Err("it flooded its log".into());
    }
    tracing::warn!("plugin `{plugin}`: {}", format!("{line:.4000}").replace(char::is_control, " "));
    Ok(())
}
