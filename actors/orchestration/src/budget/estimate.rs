//! A bound on the input tokens of a request that has not been sent. It errs on the high side.

use troupe_messages::agent::Agent;
use troupe_messages::content::{Block, Message, Node};
use troupe_messages::ids::Seq;
use troupe_messages::llm::{ToolSpec, Usage};
use troupe_messages::tools::Tool;

/// For the role and delimiters that a provider puts around a message or a tool.
const FRAME: u64 = 16;
/// For what is logged between the reservation and the request, such as the runtime context.
const SLACK: u64 = 512;
/// Providers charge for an image by its area, commonly a token for 750 to 1,000 pixels.
const PIXELS_PER_TOKEN: usize = 400;

/// The input of the step that the agent is about to take.
pub(super) fn next_step(agent: &Agent) -> u64 {
    let tools = agent.ctx().entries::<Tool>();
    let session = agent.session();
    let state = session.state();
    let counted = state.last_usage.and_then(|counted| input_since(counted, state.system.as_ref(), &state.history));
    counted.unwrap_or_else(|| {
        let system = state.system.as_ref().map(|node| &*node.message);
        input(system, tools.iter().map(|tool| &*tool.spec), &state.history)
    })
}

/// A request's input. Messages can hold anything, and no tokeniser makes more than a token of a byte.
/// Tools are prose and JSON, which take three bytes a token or more.
pub(super) fn input<'a>(system: Option<&Message>, tools: impl Iterator<Item = &'a ToolSpec>, history: &[Node]) -> u64 {
    let tools = tools.map(|tool| FRAME + (tool.description.len() + tool.parameters.to_string().len()) as u64 / 3);
    let messages = system.into_iter().chain(history.iter().map(|node| &*node.message));
    SLACK + tools.sum::<u64>() + messages.map(bytes).sum::<u64>()
}

/// The same from what the provider counted for the reply at `seq`, if the history has only grown since.
fn input_since((seq, usage): (Seq, Usage), system: Option<&Node>, history: &[Node]) -> Option<u64> {
    let (before, after) = history.split_at(history.iter().rposition(|node| node.seq == seq)? + 1);
    let unchanged = usage.total_tokens > 0 && system.into_iter().chain(before).all(|node| node.seq <= seq);
    let added = after.iter().map(|node| bytes(&node.message)).sum::<u64>();
    unchanged.then(|| usage.total_tokens.saturating_add(SLACK + added))
}

fn bytes(message: &Message) -> u64 {
    let size = |block: &Block| match block {
        Block::Text { text } | Block::Reasoning { text } => text.len(),
        Block::ToolCall(call) => call.id.as_str().len() + call.name.len() + call.arguments.len(),
        Block::Image { attachment: image } => 256 + image.width as usize * image.height as usize / PIXELS_PER_TOKEN,
        other => serde_json::to_string(other).map_or(0, |json| json.len()),
    };
    FRAME + message.content.iter().map(size).sum::<usize>() as u64
}

#[cfg(test)]
mod tests {
    use troupe_messages::attachments::Image;

    use super::*;

    fn history(seqs: &[Seq]) -> Vec<Node> {
        seqs.iter().map(|seq| Node::new(*seq, Message::user("0123456789").into())).collect()
    }

    #[test]
    fn an_image_counts_by_its_area_and_not_by_its_reference() {
        let mut prompt = Message::user("look");
        prompt.content.push(Block::image(Image::new("sha256:0".into(), "image/png", 9, 2000, 1500)));
        assert!(input(None, std::iter::empty(), &[Node::new(1, prompt.into())]) > 2000 * 1500 / 750);
    }

    #[test]
    fn the_last_count_is_trusted_only_while_the_history_has_just_grown() {
        let counted = (5, Usage::new(900, 100, 0, 0));
        assert_eq!(input_since(counted, None, &history(&[2, 5, 7])), Some(1_000 + SLACK + FRAME + 10));
        assert_eq!(input_since(counted, None, &history(&[9, 5, 7])), None, "a summary replaced the start");
        assert_eq!(input_since(counted, None, &history(&[9])), None);
    }
}
