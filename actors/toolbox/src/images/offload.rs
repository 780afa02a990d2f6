//! Swaps images that a provider refuses for notes, in the log, so that no session is stuck on one.

use std::ops::Range;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use troupe_kernel::{Ctx, Fault, Next, Plugin};
use troupe_messages::agent::{Recovery, RequestError};
use troupe_messages::attachments::{Image, TOO_MANY_IMAGES};
use troupe_messages::content::{Block, Message, Node, Role};
use troupe_messages::ids::MessageId;
use troupe_messages::llm::{Failure, code};
use troupe_messages::log::{Draft, Record};
use troupe_messages::records::{At, ToolResult, UserMessage};
use troupe_messages::session::{Durability, State};

const NOTE: &str = "[An image was removed here, because the request was refused:";

/// Images were taken out after a refusal that did not name them. They go back if the step is still refused.
#[derive(Serialize, Deserialize)]
struct Suspected {
    #[serde(flatten)]
    at: At,
    images: Vec<Taken>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Taken {
    message_id: MessageId,
    /// Among the message's blocks.
    index: usize,
    attachment: Image,
}

impl Record for Suspected {
    const TYPE: &'static str = "compaction/images-suspected";
}

/// Takes refused images out of a conversation, and tries again.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ImageOffload {}

impl Plugin for ImageOffload {
    const NAME: &'static str = "compaction-image-offload";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.first().optional().around(|error: RequestError, next: Next<RequestError>| async move {
            let session = error.agent.session();
            if suspects(&session.state().history, &error.failure).is_empty() {
                // Refused without any image too, so the images were not the cause.
                if is_vague(&error.failure) && !restore(&session.state()).is_empty() {
                    session.update(Durability::Synced, Box::new(restore)).await?;
                }
                return next.run(error).await;
            }
            // Each retry has fewer images, so this ends.
            session.update(Durability::Synced, Box::new(move |state| swap(state, &error.failure))).await?;
            Ok(Recovery::Retry)
        });
        Ok(())
    }
}

fn names_images(failure: &Failure) -> bool {
    failure.message.to_lowercase().contains("image")
}

/// Whether it is a refusal that may have any cause. Providers have no code for a bad image.
fn is_vague(failure: &Failure) -> bool {
    failure.code == code::INVALID_REQUEST && matches!(failure.status, Some(400 | 415 | 422)) && !names_images(failure)
}

/// Which of the history's images, counted from the oldest, may have caused `failure`.
fn suspects(history: &[Node], failure: &Failure) -> Range<usize> {
    let count = |node: &Node| node.message.images().count();
    let all: usize = history.iter().map(count).sum();
    if failure.code == TOO_MANY_IMAGES || failure.status == Some(413) {
        return 0..all.div_ceil(2);
    }
    // A server without vision may even answer 404 or 500.
    let named = matches!(failure.code.as_str(), code::INVALID_REQUEST | code::SERVER) && names_images(failure);
    let refused = named || is_vague(failure);
    let unseen = history.iter().rev().take_while(|node| node.message.role != Role::Assistant).map(count).sum();
    match (refused, unseen) {
        (false, _) => 0..0,
        // They were all taken before, but perhaps by another model.
        (true, 0) => 0..all,
        (true, unseen) => all - unseen..all,
    }
}

fn swap(state: &State, failure: &Failure) -> Vec<Draft> {
    let suspects = suspects(&state.history, failure);
    let mut ordinals = 0..;
    let cause: String = failure.message.chars().take(300).collect();
    let mut images = Vec::new();
    let mut drafts = rewrite(state, |message, index, block| {
        let Block::Image { attachment } = block else { return None };
        ordinals.next().filter(|at| suspects.contains(at))?;
        images.push(Taken { message_id: message.id.clone(), index, attachment: (**attachment).clone() });
        Some(Block::text(format!("{NOTE} {cause}]")))
    });
    drafts.extend(is_vague(failure).then(|| Suspected { at: state.at, images }.into()));
    drafts
}

/// Puts back what this step took out on suspicion.
fn restore(state: &State) -> Vec<Draft> {
    let trials = state.own::<Suspected>().rev().take_while(|trial| trial.at == state.at);
    let taken: Vec<_> = trials.flat_map(|trial| trial.images).collect();
    rewrite(state, |message, index, block| {
        let image = taken.iter().find(|image| image.message_id == message.id && image.index == index)?;
        matches!(block, Block::Text { text } if text.starts_with(NOTE)).then(|| Block::image(image.attachment.clone()))
    })
}

/// A replacement for each message in which `change` gives a block in the place of another.
fn rewrite(state: &State, mut change: impl FnMut(&Message, usize, &Block) -> Option<Block>) -> Vec<Draft> {
    let replacement = |Node { seq, message, .. }: &Node| {
        let mut changed = None;
        for (index, block) in message.content.iter().enumerate() {
            if let Some(block) = change(message, index, block) {
                changed.get_or_insert_with(|| Message::clone(message)).content[index] = block;
            }
        }
        let changed = Arc::new(changed?);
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
