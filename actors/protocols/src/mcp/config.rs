//! The settings of a connection to a server.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_messages::mcp::Server;

/// All that makes one connection. Agents that ask for equal ones share it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Settings {
    pub(super) server: Server,
    /// Where a program starts.
    pub(super) cwd: PathBuf,
    /// The project that it comes with, which must be trusted at each start.
    pub(super) project: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub(super) call: Duration,
    pub(super) startup_wait: Duration,
    pub(super) reconnect: Reconnect,
}

impl Timing {
    pub(super) fn new(call_ms: Option<NonZeroU64>, startup_wait_ms: Option<u32>, reconnect: Reconnect) -> Self {
        Self {
            call: Duration::from_millis(call_ms.map_or(60_000, NonZeroU64::get)),
            startup_wait: Duration::from_millis(startup_wait_ms.unwrap_or(5000).into()),
            reconnect,
        }
    }
}

/// What happens when a connection is lost or cannot be made.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(super) struct Reconnect {
    /// Whether to try again.
    enabled: bool,
    /// The first pause, which doubles with each failure. Default: 500.
    initial_delay_ms: u64,
    /// The longest pause, and how long a connection must last to end an outage. Default: 30000.
    max_delay_ms: u64,
    /// How often to try again in one outage. Default: 10.
    max_attempts: Option<NonZeroU32>,
}

impl Default for Reconnect {
    fn default() -> Self {
        Self { enabled: true, initial_delay_ms: 500, max_delay_ms: 30_000, max_attempts: None }
    }
}

impl Reconnect {
    pub(super) fn longest(&self) -> Duration {
        Duration::from_millis(self.max_delay_ms)
    }

    /// The pause after `earlier` failures and one more, or nothing if it is time to give up.
    pub(super) fn pause(&self, earlier: u32) -> Option<Duration> {
        let pause = Duration::from_millis(self.initial_delay_ms).saturating_mul(2_u32.saturating_pow(earlier));
        (self.enabled && earlier < self.max_attempts.map_or(10, NonZeroU32::get)).then(|| pause.min(self.longest()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_ceiling_and_then_end() {
        let pauses: Vec<_> = (0..).map_while(|earlier| Reconnect::default().pause(earlier)).collect();
        let seconds: Vec<_> = pauses.iter().map(Duration::as_secs).collect();
        assert_eq!(seconds, [0, 1, 2, 4, 8, 16, 30, 30, 30, 30]);
    }
}
