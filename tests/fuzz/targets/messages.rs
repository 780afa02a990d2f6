#![no_main]

use troupe_fuzz::check_stream;
use troupe_llm::decode_messages;

libfuzzer_sys::fuzz_target!(|input: &[u8]| check_stream(input, |pieces| decode_messages(pieces)));
