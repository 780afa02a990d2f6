//! Server-sent events, as model servers really send them.
//!
//! Beyond the standard, this reads llama.cpp's `error:` field and a last event without its blank
//! line, bounds an event's size, and keeps a body that is no event stream at all.

use troupe_messages::llm::Failure;

use super::errors;
use crate::code;

const LARGEST_EVENT: usize = 32 << 20;
/// What a buffer keeps between events, as thousands of streams may be open.
const IDLE_CAPACITY: usize = 1024;
/// What is kept of a body that is not JSON either, to quote it.
const OTHER_TEXT: usize = 4096;

/// Takes the data of each event. A failure ends the reading.
type Emit<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), Failure>;

#[derive(Default)]
pub(super) struct Sse {
    /// The start of a line whose end has not come.
    line: Vec<u8>,
    /// The present event's `data` lines.
    data: Vec<u8>,
    after_carriage_return: bool,
    seen_data: bool,
    other: Vec<u8>,
    /// Whether a line that is a JSON object is an event too.
    json_lines: bool,
}

impl Sse {
    pub(super) fn new(json_lines: bool) -> Self {
        Self { json_lines, ..Self::default() }
    }

    pub(super) fn feed(&mut self, mut bytes: &[u8], emit: Emit<'_>) -> Result<(), Failure> {
        while let Some(&first) = bytes.first() {
            if std::mem::take(&mut self.after_carriage_return) && first == b'\n' {
                bytes = &bytes[1..];
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', bytes);
            if self.data.len() + self.other.len() + self.line.len() + end.unwrap_or(bytes.len()) > LARGEST_EVENT {
                return Err(Failure::new(code::MALFORMED_RESPONSE, "the provider sent an event of over 32 MiB"));
            }
            let Some(end) = end else { break };
            if self.line.is_empty() {
                self.take_line(&bytes[..end], emit)?;
            } else {
                let mut line = std::mem::take(&mut self.line);
                line.extend_from_slice(&bytes[..end]);
                self.take_line(&line, emit)?;
            }
            self.after_carriage_return = bytes[end] == b'\r';
            bytes = &bytes[end + 1..];
        }
        self.line.extend_from_slice(bytes);
        Ok(())
    }

    pub(super) fn end(&mut self, emit: Emit<'_>) -> Result<(), Failure> {
        self.after_carriage_return = false;
        self.feed(b"\n\n", emit)
    }

    /// The body, if it held text and no event. A few bytes may be a field's name, cut short.
    pub(super) fn other_text(&self) -> Option<String> {
        (!self.seen_data && self.other.len() > 8).then(|| String::from_utf8_lossy(&self.other).into_owned())
    }

    fn take_line(&mut self, line: &[u8], emit: Emit<'_>) -> Result<(), Failure> {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        if line.is_empty() {
            let data = self.data.trim_ascii();
            let emitted = if data.is_empty() { Ok(()) } else { emit(data) };
            self.data.clear();
            self.data.shrink_to(IDLE_CAPACITY);
            return emitted;
        }
        if let Some(data) = line.strip_prefix(b"data:") {
            self.seen_data = true;
            self.data.extend_from_slice(data);
            self.data.push(b'\n');
        } else if let Some(error) = line.strip_prefix(b"error:") {
            return Err(errors::classify(None, &String::from_utf8_lossy(error)));
        } else if self.json_lines && self.other.is_empty() && line.starts_with(b"{") && line.ends_with(b"}") {
            self.seen_data = true;
            return emit(line);
        } else if ![":", "event:", "id:", "retry:"].iter().any(|field| line.starts_with(field.as_bytes())) {
            let line = line.trim_ascii();
            let may_be_a_reply = !self.seen_data && self.other.first().or(line.first()) == Some(&b'{');
            let room = if may_be_a_reply { line.len() } else { OTHER_TEXT.saturating_sub(self.other.len()) };
            self.other.extend(line.iter().take(room));
        }
        Ok(())
    }
}
