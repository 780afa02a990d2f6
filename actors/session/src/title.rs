//! Titles a session with the first words of its first prompt. No model is asked.

use std::num::NonZeroUsize;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Next, Plugin};
use troupe_messages::agent::ChooseModel;
use troupe_messages::content::Source;
use troupe_messages::log::Draft;
use troupe_messages::session::{Durability, State};
use troupe_messages::store::Title;

/// Titles a session with the first words of its first prompt.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(crate) struct Titles {
    /// The most words in a title. Default: 8.
    fallback_max_words: Option<NonZeroUsize>,
    /// The most bytes in a title made from a prompt. Default: 60.
    fallback_max_bytes: Option<NonZeroUsize>,
    /// The most bytes in any title. Default: 80.
    max_title_bytes: Option<NonZeroUsize>,
}

impl Plugin for Titles {
    const NAME: &'static str = "session-title";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        // Just before a request, the title shares a write with the rest of the step.
        ctx.optional().around(move |request: ChooseModel, next: Next<ChooseModel>| async move {
            let session = request.agent.session();
            if request.at.step == 1 && !is_titled(&session.state()) {
                session.update(Durability::Buffered, Box::new(move |state| self.title(state))).await?;
            }
            next.run(request).await
        });
        Ok(())
    }
}

fn is_titled(state: &State) -> bool {
    state.events::<Title>().last().is_some_and(|title| title.seq >= state.own_from)
}

impl Titles {
    fn title(self, state: &State) -> Vec<Draft> {
        let own = state.history.iter().filter(|node| node.seq >= state.own_from && node.message.source.kind == "user");
        let mut titles = own.map(|node| (node.seq, self.shorten(&node.message.text())));
        let Some((seq, text)) = titles.find(|(_, text)| !text.is_empty()) else { return Vec::new() };
        let mut title = Title::new(text, Source::new("fallback"));
        title.message_seqs = vec![seq];
        vec![title.into()]
    }

    fn shorten(self, prompt: &str) -> String {
        let or = |limit: Option<NonZeroUsize>, default| limit.map_or(default, NonZeroUsize::get);
        let words = prompt.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
        let title = words.take(or(self.fallback_max_words, 8)).collect::<Vec<_>>().join(" ");
        let bytes = or(self.fallback_max_bytes, 60).min(or(self.max_title_bytes, 80));
        title[..title.floor_char_boundary(bytes)].trim_end().to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_title_is_the_first_words_on_one_line_cut_between_characters() {
        let limits = serde_json::json!({"fallbackMaxWords": 3, "fallbackMaxBytes": 16, "maxTitleBytes": 80});
        let titles = Titles::deserialize(limits).unwrap();
        assert_eq!(titles.shorten("\n fix\tthe\u{7}\r\nbuild now"), "fix the build");
        assert_eq!(titles.shorten("修复这个项目的构建"), "修复这个项");
        assert_eq!(titles.shorten(" \n"), "");
    }
}
