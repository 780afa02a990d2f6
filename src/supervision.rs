//! A row's `supervision` key.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{OnLimit, Restart, Spec, Strategy};

/// How a row is supervised.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(crate) struct Supervision {
    /// When it is started again.
    restart: Restart,
    /// For a group: which members restart when one does.
    strategy: Strategy,
    /// How many restarts are allowed within the window.
    max_restarts: u32,
    /// The window, in milliseconds.
    window_ms: u32,
    /// What happens past the limit. Default: `persist` for a policy, otherwise `escalate`.
    on_limit: Option<OnLimit>,
    /// The pause before a restart, in milliseconds. It doubles with each restart in the window.
    backoff_ms: u32,
    /// The longest pause, in milliseconds.
    max_backoff_ms: u32,
}

impl Default for Supervision {
    fn default() -> Self {
        Self {
            restart: Restart::Transient,
            strategy: Strategy::OneForOne,
            max_restarts: 5,
            window_ms: 10_000,
            on_limit: None,
            backoff_ms: 10,
            max_backoff_ms: 2_000,
        }
    }
}

impl Supervision {
    pub(crate) fn apply(self, spec: Spec) -> Spec {
        let millis = |count: u32| Duration::from_millis(count.into());
        let spec = spec
            .restart(self.restart)
            .strategy(self.strategy)
            .limit(self.max_restarts, millis(self.window_ms))
            .backoff(millis(self.backoff_ms), millis(self.max_backoff_ms.max(self.backoff_ms)));
        self.on_limit.into_iter().fold(spec, Spec::on_limit)
    }
}
