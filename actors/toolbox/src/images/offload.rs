//! Swaps images that a provider refuses for notes, in the log, so that no session is stuck on one.

use std::ops::Range;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use troupe_kernel::{Ctx, Fault, Next, Plugin};
use troupe_messages::agent::{Recovery, RequestError};
use troupe_messages::attachments::TOO_MANY_IMAGES;
use troupe_messages::content::{Block, Message, Node, Role};
use troupe_messages::llm::{Failure, code};
use troupe_messages::log::Draft;
use troupe_messages::records::{ToolResult, UserMessage};
use troupe_messages::session::{Durability, State};

/// Takes refused images out of a conversation, and tries again.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ImageOffload {}

impl Plugin for ImageOffload {
    const NAME: &'static str = "compaction-image-offload";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.first().around(|error: RequestError, next: Next<RequestError>| async move {
            let session = error.agent.session();
            if suspects(&session.state().history, &error.failure).is_empty() {
                return next.run(error).await;
            }
            // Each retry has fewer images, so this ends.
            session.update(Durability::Synced, Box::new(move |state| swap(state, &error.failure))).await?;
            Ok(Recovery::Retry)
        });
        Ok(())
    }
}

/// Which of the history's images, counted from the oldest, may have caused `failure`.
fn suspects(history: &[Node], failure: &Failure) -> Range<usize> {
    let count = |node: &Node| node.message.images().count();
    let all: usize = history.iter().map(count).sum();
    if failure.code == TOO_MANY_IMAGES || failure.status == Some(413) {
        return 0..all.div_ceil(2);
    }
    // Providers have no code for this. A server without vision may even answer 404 or 500.
    let named = failure.message.to_lowercase().contains("image");
    let refused = match failure.code.as_str() {
        code::INVALID_REQUEST => named || matches!(failure.status, Some(400 | 415 | 422)),
        code::SERVER => named,
        _ => false,
    };
    let unseen = history.iter().rev().take_while(|node| node.message.role != Role::Assistant).map(count).sum();
    match (refused, unseen) {
        (false, _) => 0..0,
        // They were all taken before, but perhaps by another model.
        (true, 0) => 0..all,
        (true, unseen) => all - unseen..all,
    }
}

fn swap(state: &State, failure: &Failure) -> Vec<Draft> {
    let (suspects, mut ordinals) = (suspects(&state.history, failure), 0..);
    let cause: String = failure.message.chars().take(300).collect();
    let note = Block::text(format!("[An image was removed here, because the request was refused: {cause}]"));
    let replacement = |Node { seq, message, .. }: &Node| {
        message.images().next()?;
        let mut changed = Message::clone(message);
        let images = changed.content.iter_mut().filter(|block| matches!(block, Block::Image { .. }));
        images.zip(&mut ordinals).filter(|(_, at)| suspects.contains(at)).for_each(|(block, _)| *block = note.clone());
        let changed = Arc::new(Some(changed).filter(|changed| *changed != **message)?);
        let draft: Draft = match message.role {
            Role::Tool => ToolResult::new(state.at.turn, state.at.step, changed).into(),
            _ => UserMessage(changed).into(),
        };
        Some(draft.replacing(*seq, *seq).citing([*seq]))
    };
    state.history.iter().filter_map(replacement).collect()
}

#[cfg(test)]
mod tests {
    use troupe_messages::attachments::Image;
    use troupe_messages::content::Source;

    use super::*;

    #[test]
    fn new_images_are_blamed_first_and_old_ones_make_room_first() {
        let node = |role, images| {
            let content = vec![Block::image(Image::new(String::new(), "image/png", 1, 1, 1)); images];
            Node::new(1, Arc::new(Message::new(role, content, Source::new("user"))))
        };
        let history = [node(Role::User, 2), node(Role::Assistant, 0), node(Role::Tool, 1)];
        let blamed = |nodes, code, status, message| {
            let mut failure = Failure::new(code, message);
            failure.status = status;
            suspects(&history[..nodes], &failure)
        };
        assert_eq!(blamed(3, code::INVALID_REQUEST, Some(400), "bad"), 2..3);
        assert_eq!(blamed(2, code::INVALID_REQUEST, Some(400), "bad"), 0..2);
        assert_eq!(blamed(3, code::SERVER, Some(500), "Image input is not supported"), 2..3);
        assert_eq!(blamed(3, TOO_MANY_IMAGES, None, ""), 0..2);
        assert_eq!(blamed(3, code::INVALID_REQUEST, Some(404), "no such model"), 0..0);
        assert_eq!(blamed(3, code::RATE_LIMIT, Some(429), "images per minute"), 0..0);
    }
}
