//! A reply is the same however its bytes are split, and no damage makes a decoder break its contract.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use troupe_messages::content::Block;

use super::{Outcome, Wire, call, decode, reasoning};

/// The deltas of a reply's reasoning, its text, and the arguments of each call.
#[derive(Debug, Clone)]
struct Sample {
    thought: Vec<String>,
    said: Vec<String>,
    calls: Vec<Vec<String>>,
}

impl Sample {
    fn blocks(&self) -> Vec<Block> {
        let calls = self.calls.iter().enumerate().map(|(n, pieces)| call(&format!("c{n}"), "run", &pieces.concat()));
        [reasoning(&self.thought.concat()), Block::text(self.said.concat())].into_iter().chain(calls).collect()
    }

    fn events(&self, wire: Wire) -> Vec<Value> {
        let mut events = Vec::new();
        for (index, pieces) in [&self.thought, &self.said].into_iter().chain(&self.calls).enumerate() {
            let (kind, id) = (index.min(2), format!("c{}", index.saturating_sub(2)));
            let pieces = pieces.iter();
            match wire {
                Wire::Messages => {
                    let (start, delta, field) = [
                        ("thinking", "thinking_delta", "thinking"),
                        ("text", "text_delta", "text"),
                        ("tool_use", "input_json_delta", "partial_json"),
                    ][kind];
                    let block = json!({"type": start, "id": id, "name": "run"});
                    events.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
                    let deltas = pieces.map(|piece| json!({"type": delta, field: piece}));
                    events.extend(
                        deltas.map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})),
                    );
                    events.push(json!({"type": "content_block_stop", "index": index}));
                }
                Wire::Chat => events.extend(pieces.enumerate().map(|(position, piece)| {
                    let (id, name) = if position == 0 { (&*id, "run") } else { ("", "") };
                    let call = json!({"index": index, "id": id, "function": {"name": name, "arguments": piece}});
                    let deltas =
                        [json!({"reasoning": piece}), json!({"content": piece}), json!({"tool_calls": [call]})];
                    json!({"choices": [{"delta": deltas[kind]}]})
                })),
                _ => {
                    let (item, delta) = [
                        ("reasoning", "response.reasoning_summary_text.delta"),
                        ("message", "response.output_text.delta"),
                        ("function_call", "response.function_call_arguments.delta"),
                    ][kind];
                    let item = json!({"type": item, "call_id": id, "name": "run"});
                    events.push(json!({"type": "response.output_item.added", "output_index": index, "item": item}));
                    events.extend(pieces.map(|piece| json!({"type": delta, "output_index": index, "delta": piece})));
                    events.push(json!({"type": "response.output_item.done", "output_index": index, "item": item}));
                }
            }
        }
        events.push(match wire {
            Wire::Messages => json!({"type": "message_stop"}),
            Wire::Chat => json!({"choices": [{"finish_reason": "stop"}]}),
            _ => json!({"type": "response.completed", "response": {}}),
        });
        events
    }
}

/// A wire, a reply, and its bytes with any line ending, and maybe a BOM, comments and data over several lines.
fn bodies() -> impl Strategy<Value = (Wire, Sample, String)> {
    let pieces = || prop::collection::vec("[a-z][ é漢🙂\"\\\\\n\r:]{0,6}", 1..5);
    let sample = (pieces(), pieces(), prop::collection::vec(pieces(), 0..3));
    let wire = select(&[Wire::Messages, Wire::Chat, Wire::Responses]);
    (wire, sample, select(&["\n", "\r\n", "\r"]), any::<[bool; 3]>()).prop_map(
        |(wire, (thought, said, calls), end, [bom, comments, spread])| {
            let sample = Sample { thought, said, calls };
            let mut body = String::from(if bom { "\u{feff}" } else { "" });
            for event in sample.events(wire) {
                let json = if spread { format!("{event:#}") } else { event.to_string() };
                body.extend(json.lines().map(|line| format!("data: {line}{end}")));
                body.extend(comments.then(|| format!(": keep-alive{end}")));
                body.push_str(end);
            }
            (wire, sample, body)
        },
    )
}

fn split<'a>(body: &'a [u8], cuts: &[Index]) -> Vec<&'a [u8]> {
    let mut cuts: Vec<_> = cuts.iter().map(|cut| cut.index(body.len())).chain([0, body.len()]).collect();
    cuts.sort_unstable();
    cuts.windows(2).map(|ends| &body[ends[0]..ends[1]]).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(7), ..Default::default() })]

    #[test]
    fn any_split_gives_the_same_reply((wire, sample, body) in bodies(), cuts: Vec<Index>) {
        let body = body.into_bytes();
        let whole = decode(wire, [&body[..]]);
        prop_assert_eq!(&decode(wire, split(&body, &cuts)), &whole);
        prop_assert_eq!(&decode(wire, body.chunks(1)), &whole);
        let outcome = Outcome::from_chunks(whole);
        prop_assert!(outcome.end.is_ok());
        prop_assert_eq!(outcome.blocks, sample.blocks());
    }

    #[test]
    fn a_stream_cut_anywhere_is_never_a_success((wire, _, body) in bodies(), cut: Index) {
        let body = body.into_bytes();
        let last_brace = body.iter().rposition(|byte| *byte == b'}').unwrap();
        let outcome = Outcome::from_chunks(decode(wire, [&body[..cut.index(last_brace)]]));
        prop_assert_eq!(outcome.code(), "STREAM_CLOSED");
    }

    #[test]
    fn damaged_bytes_keep_the_contract((wire, _, body) in bodies(), damage: [(Index, u8); 3], cuts: Vec<Index>) {
        let mut body = body.into_bytes();
        for (at, byte) in damage {
            *at.get_mut(&mut body) = byte;
        }
        let whole = decode(wire, [&body[..]]);
        prop_assert_eq!(&decode(wire, split(&body, &cuts)), &whole);
        Outcome::from_chunks(whole);
    }

    #[test]
    fn events_in_any_order_keep_the_contract((wire, sample, _) in bodies(), picks: Vec<Index>) {
        let events = sample.events(wire);
        Outcome::of(wire, &super::events(picks.iter().map(|pick| pick.get(&events).clone())));
    }
}
