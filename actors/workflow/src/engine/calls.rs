//! Checks and numbers what a script asks for, before any of it reaches the journal.

use serde::de::DeserializeOwned;
use serde_json::Value;
use troupe_messages::llm::Failure;
use troupe_messages::workflow::Request;

use super::{Limits, Step};
use crate::options::AgentOptions;

/// A run's journal stays in memory, so what a script can put there is bounded.
const MAX_CALLS: u64 = 100_000;
const MAX_BYTES: usize = 64 << 20;

pub(super) struct Calls {
    limits: Limits,
    count: u64,
    agents: usize,
    bytes: usize,
    /// What has happened since the last step was taken.
    pub(super) step: Step,
}

impl Calls {
    pub(super) fn new(limits: Limits) -> Self {
        Self { limits, count: 0, agents: 0, bytes: 0, step: Step::default() }
    }

    pub(super) fn accept(&mut self, json: &str) -> Result<u64, Failure> {
        if self.count == MAX_CALLS {
            return Err(Failure::new(
                "CALL_CAP",
                format!("a run may make {MAX_CALLS} calls, logs and sleeps included"),
            ));
        }
        let request = self.decode(json, "INVALID_ARGUMENT")?;
        if let Request::Agent { options, .. } = &request {
            AgentOptions::parse(options)?;
            if self.agents == self.limits.agents {
                let message = format!("a run may start {} agents; the setting is maxTotalAgents", self.agents);
                return Err(Failure::new("AGENT_CAP", message));
            }
            self.agents += 1;
        }
        self.count += 1;
        // Promises that are still pending may run on after the script has returned.
        if self.step.end.is_none() {
            self.step.calls.push((self.count, request));
        }
        Ok(self.count)
    }

    pub(super) fn finish(&mut self, json: &str) {
        let value = self.decode(json, "RESULT_UNSERIALIZABLE");
        self.step.end.get_or_insert(value);
    }

    pub(super) fn fail(&mut self, failure: Failure) {
        self.step.end.get_or_insert(Err(failure));
    }

    fn decode<T: DeserializeOwned>(&mut self, json: &str, code: &str) -> Result<T, Failure> {
        self.bytes += json.len();
        if self.bytes > MAX_BYTES {
            let message = format!("a run's prompts, logs and result may come to {} MiB in all", MAX_BYTES >> 20);
            return Err(Failure::new("CALL_CAP", message));
        }
        let invalid = |error: serde_json::Error| Failure::new(code, error.to_string());
        let value: Value = serde_json::from_str(json).map_err(invalid)?;
        crate::journal::check_depth(&value).map_err(|reason| Failure::new(code, reason))?;
        serde_json::from_value(value).map_err(invalid)
    }
}
