#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| troupe_fuzz::check_stream(input, |pieces| troupe_llm::decode_messages(pieces)));
