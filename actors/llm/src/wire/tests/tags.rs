//! Reasoning that a server leaves in the text.

use serde_json::{Value, json};
use troupe_messages::content::Block;
use troupe_messages::llm::Chunk;

use super::{Outcome, Wire, call, decode, events, reasoning};

/// A body whose text comes in these pieces, followed by a call.
fn body(wire: Wire, pieces: &[&str]) -> String {
    let mut all: Vec<Value> = Vec::new();
    match wire {
        Wire::Messages => {
            all.extend(pieces.iter().map(|piece| json!({"type": "content_block_delta", "delta": {"text": piece}})));
            let call = json!({"type": "tool_use", "id": "a", "name": "f"});
            // As llama-server does, it leaves the text open while the call starts.
            all.push(json!({"type": "content_block_start", "index": 1, "content_block": call}));
            all.push(json!({"type": "message_stop"}));
        }
        _ => {
            all.extend(pieces.iter().map(|piece| json!({"choices": [{"delta": {"content": piece}}]})));
            let extra = json!({"google": {"thought_signature": "s"}});
            let call = json!({"id": "a", "function": {"name": "f"}, "extra_content": extra});
            all.push(json!({"choices": [{"delta": {"tool_calls": [call]}, "finish_reason": "stop"}]}));
        }
    }
    events(all)
}

#[test]
fn tags_are_found_wherever_the_text_is_split() {
    let text = Block::text;
    let cases = [
        ("\n<think>a <b> é</think>\n\nSay `</think>`.", vec![reasoning("a <b> é"), text("Say `</think>`.")]),
        ("[THINK]a[/THINK]b", vec![reasoning("a"), text("b")]),
        ("<think>a</think>\n", vec![reasoning("a")]),
        ("<think>never closed </thi", vec![reasoning("never closed </thi")]),
        ("<thinker> is a tag", vec![text("<thinker> is a tag")]),
        ("<thi", vec![text("<thi")]),
        ("Models write <think>so.</think> first", vec![text("Models write <think>so.</think> first")]),
        ("It ends at </think> or not", vec![text("It ends at </think> or not")]),
        ("See:\n```\n</think>\n```", vec![text("See:\n```\n</think>\n```")]),
    ];
    for (said, mut expected) in cases {
        expected.push(call("a", "f", "{}"));
        let halves = said.char_indices().map(|(at, _)| vec![&said[..at], &said[at..]]);
        for pieces in halves.chain([said.split_inclusive(|_| true).collect()]) {
            assert_eq!(Outcome::of(Wire::Messages, &body(Wire::Messages, &pieces)).blocks, expected, "{pieces:?}");
            let outcome = Outcome::of(Wire::Chat, &body(Wire::Chat, &pieces));
            assert_eq!(outcome.blocks, expected, "{pieces:?}");
            assert_eq!(outcome.replay["blocks"][expected.len() - 1]["signature"], "s", "{pieces:?}");
        }
    }
}

#[test]
fn a_closing_tag_alone_ends_reasoning_that_the_prompt_opened() {
    let body = body(Wire::Chat, &["Let me see.\n</th", "ink>\n\nFix the typo"]);
    let ends = decode(Wire::Chat, [body.as_bytes()]).into_iter().filter_map(|chunk| match chunk {
        Ok(Chunk::BlockEnd { index, block }) => Some((index, block)),
        _ => None,
    });
    let expected = [(0, reasoning("Let me see.\n")), (1, Block::text("Fix the typo")), (2, call("a", "f", "{}"))];
    assert_eq!(Vec::from_iter(ends), expected);
}

#[test]
fn a_reply_that_breaks_off_while_it_reasons_still_fails() {
    let body = events([json!({"choices": [{"delta": {"content": "<think>a"}}], "usage": {"prompt_tokens": 5}})]);
    let outcome = Outcome::of(Wire::Chat, &body);
    assert_eq!((outcome.code(), outcome.usage.unwrap().input_tokens), ("STREAM_CLOSED", 5));
}
