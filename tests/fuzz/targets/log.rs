#![no_main]

use troupe_session::read_log;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    read_log(input);

    // Random bytes never pass a checksum, so the lines are also read from sound frames.
    let mut compressor = zstd::bulk::Compressor::new(1).unwrap();
    compressor.include_checksum(true).unwrap();
    let (header, events) = input.split_at(input.iter().position(|byte| *byte == b'\n').map_or(0, |end| end + 1));
    read_log(&[header, events].map(|lines| compressor.compress(lines).unwrap()).concat());
});
