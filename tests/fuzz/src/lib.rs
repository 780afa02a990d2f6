//! What the three stream targets share.

use troupe_messages::llm::{Chunk, Failure};

/// What a decoder makes of a response body.
pub type Decoded = Vec<Result<Chunk, Failure>>;

/// Decodes `input` as a body, and again with each of its lines as an event.
pub fn check_stream(input: &[u8], decode: fn(Vec<&[u8]>) -> Decoded) {
    let events = input.split(|byte| *byte == b'\n').flat_map(|line| [b"data: ", line, b"\n\n"]).collect::<Vec<_>>();
    for body in [input, &events.concat()] {
        let whole = decode(vec![body]);
        let ends = whole.iter().position(|item| matches!(item, Ok(Chunk::Finish { .. }) | Err(_)));
        assert_eq!(ends.map(|index| index + 1), Some(whole.len()), "a reply ends exactly once: {whole:?}");
        assert_eq!(decode(body.chunks(1 + body.len() % 13).collect()), whole, "a reply is the same for any split");
    }
}
