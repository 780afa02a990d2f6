//! How large a model's window is, and how much output still fits in it.

use serde::{Deserialize, Serialize};
use troupe_messages::agent::Agent;
use troupe_messages::llm::{CallConfig, Failure, Llm, code};
use troupe_messages::log::Record;
use troupe_messages::records::EndSeed;

/// The output limit after a provider has blamed the limit itself for an overflow.
const MODEST_OUTPUT: u64 = 16_384;

/// A provider named its window in an error. It holds until the session is resumed, since a local
/// server may have been restarted with another by then.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ReportedWindow {
    provider: String,
    model: String,
    context_window: u64,
}

impl Record for ReportedWindow {
    const TYPE: &'static str = "compaction/window";
}

/// A model with its defaults filled in.
pub(super) struct Model {
    pub(super) config: CallConfig,
    pub(super) window: Option<u64>,
}

impl Model {
    pub(super) fn resolve(agent: &Agent, llm: &dyn Llm, mut config: CallConfig) -> Result<Self, Failure> {
        let listed = llm.resolve(&agent.ctx(), &mut config)?.context_window;
        let session = agent.session();
        let state = session.state();
        let resumed = || state.events::<EndSeed>().last().map(|event| event.seq);
        let recent = state.events::<ReportedWindow>().iter().rev().take_while(|event| Some(event.seq) > resumed());
        let reported = recent
            .filter_map(|event| event.parse::<ReportedWindow>())
            .find(|reported| reported.provider == config.provider && reported.model == config.model);
        Ok(Self { window: listed.into_iter().chain(reported.map(|reported| reported.context_window)).min(), config })
    }

    /// Takes the window that an overflow names, if it is smaller than was thought.
    pub(super) fn learn(&mut self, overflow: &Failure) -> Option<ReportedWindow> {
        let stated =
            stated_window(&overflow.message).filter(|stated| self.window.is_none_or(|known| *stated < known))?;
        self.window = Some(stated);
        let CallConfig { provider, model, .. } = self.config.clone();
        Some(ReportedWindow { provider, model, context_window: stated })
    }

    /// A lower output limit, if the present one does not fit beside a prompt of `tokens`. It goes down
    /// by halves, so that the request's header changes a few times and not at every step.
    pub(super) fn lower_output<'a>(&self, tokens: u64, failures: impl IntoIterator<Item = &'a Failure>) -> Option<u64> {
        let wanted = self.config.max_tokens?;
        let mut limit = if failures.into_iter().any(blames_output) { wanted.min(MODEST_OUTPUT) } else { wanted };
        if let Some(window) = self.window {
            let room = window.saturating_sub(tokens.saturating_add(tokens / 32));
            while limit > room && limit / 2 > window / 32 {
                limit /= 2;
            }
        }
        (limit < wanted).then_some(limit)
    }
}

/// Whether the provider counted the output limit against the window.
pub(super) fn blames_output(failure: &Failure) -> bool {
    failure.code == code::CONTEXT_WINDOW_EXCEEDED
        && ["max_tokens", "completion", "output"].iter().any(|word| failure.message.contains(word))
}

fn stated_window(message: &str) -> Option<u64> {
    ["maximum context length is ", "context size (", "\"n_ctx\":", " > "].iter().find_map(|before| {
        let (_, after) = message.split_once(before)?;
        let digits: String = after.chars().filter(|c| *c != ',').take_while(char::is_ascii_digit).collect();
        digits.parse().ok().filter(|window| *window >= 256)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_is_read_from_each_providers_wording() {
        for (message, window) in [
            ("This model's maximum context length is 131,072 tokens. You requested 140000", Some(131_072)),
            ("prompt is too long: 210000 tokens > 200000 maximum", Some(200_000)),
            ("request (5000 tokens) exceeds the available context size (4096 tokens)", Some(4096)),
            ("Input token exceed the limit", None),
        ] {
            assert_eq!(stated_window(message), window, "{message}");
        }
    }

    #[test]
    fn the_output_limit_halves_until_it_fits_but_never_to_nothing() {
        let mut model = Model { config: CallConfig::new("p", "m"), window: Some(1_000_000) };
        model.config.max_tokens = Some(256_000);
        let limits = [700_000, 750_000, 790_000, 900_000, u64::MAX].map(|tokens| model.lower_output(tokens, []));
        assert_eq!(limits, [None, Some(128_000), Some(128_000), Some(64_000), Some(32_000)]);
    }
}
