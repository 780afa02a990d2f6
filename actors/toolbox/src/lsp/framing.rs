//! The base protocol: JSON after a `Content-Length` header.

use std::io;

use serde_json::Value;
use tokio_util::bytes::{Buf, BytesMut};
use tokio_util::codec::Decoder;

const LONGEST_HEADER: usize = 8192;

pub(super) struct Frames {
    pub(super) most_bytes: usize,
}

pub(super) fn frame(mut message: Value) -> String {
    message["jsonrpc"] = "2.0".into();
    let body = message.to_string();
    format!("Content-Length: {}\r\n\r\n{body}", body.len())
}

impl Decoder for Frames {
    type Item = Value;
    type Error = io::Error;

    fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Value>> {
        let not_lsp = || io::Error::other("its output is not LSP; it may need an argument such as --stdio");
        let Some(end) = buffer.windows(4).take(LONGEST_HEADER).position(|bytes| bytes == b"\r\n\r\n") else {
            return if buffer.len() > LONGEST_HEADER { Err(not_lsp()) } else { Ok(None) };
        };
        let header = String::from_utf8_lossy(&buffer[..end]).to_lowercase();
        let length = header.lines().find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok());
        let length: usize = length.ok_or_else(not_lsp)?;
        if length > self.most_bytes {
            return Err(io::Error::other(format!("it sent {length} bytes at once, more than maxMessageBytes")));
        }
        if buffer.len() - (end + 4) < length {
            return Ok(None);
        }
        buffer.advance(end + 4);
        Ok(Some(serde_json::from_slice(&buffer.split_to(length))?))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn messages_survive_arriving_a_byte_at_a_time_after_a_banner() {
        let message = json!({"result": "世界", "jsonrpc": "2.0"});
        let (mut frames, mut buffer) = (Frames { most_bytes: 99 }, BytesMut::from("starting\n"));
        let arrive = |byte| {
            buffer.extend([byte]);
            frames.decode(&mut buffer).unwrap()
        };
        let messages: Vec<_> = frame(message.clone()).repeat(2).bytes().filter_map(arrive).collect();
        assert_eq!(messages, [message.clone(), message]);
    }

    #[test]
    fn huge_messages_and_other_output_are_refused_before_they_fill_memory() {
        for output in ["Content-Length: 100\r\n\r\n", "Usage:\r\n\r\n", &"x".repeat(LONGEST_HEADER + 1)] {
            assert!(Frames { most_bytes: 99 }.decode(&mut output.into()).is_err());
        }
    }
}
