//! JSON-RPC frames from the client, one a line.

use std::io::{self, BufRead, Read};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use troupe_text::saved;

use super::error::{Code, Result, RpcError};

/// One line from the client.
#[derive(Debug, PartialEq)]
pub(super) enum Frame {
    /// Without an id it is carried out but not answered.
    Request { id: Option<Value>, method: String, params: Params },
    /// The answer to a request of ours. An error has no result.
    Response { id: Value, result: Option<Value> },
    /// A line that is answered with an error.
    Invalid { id: Value, error: RpcError },
}

/// The next frame and its size, or nothing at the end of the input. At most `limit` bytes of a line are held.
pub(super) fn read(input: &mut impl BufRead, limit: u64) -> io::Result<Option<(Frame, usize)>> {
    loop {
        let mut line = Vec::new();
        if input.by_ref().take(limit.saturating_add(1)).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
        if line.len() as u64 > limit && !line.ends_with(b"\n") {
            input.skip_until(b'\n')?;
            let message = format!("a line is over {limit} bytes; send less, or raise `maxLineBytes`");
            return Ok(Some((Frame::Invalid { id: leading_id(&line), error: Code::TooLarge.because(message) }, 0)));
        }
        match saved::text(&line).map(str::trim_ascii) {
            Ok("") => {}
            Ok(text) => return Ok(Some((parse(text.as_bytes()), text.len()))),
            Err(_) => return Ok(Some((not_json(&line, "it is not UTF-8 text"), 0))),
        }
    }
}

/// The id of a frame that cannot be parsed whole, if it stands before the damage. Without it the
/// client would wait for its response for ever.
fn leading_id(line: &[u8]) -> Value {
    use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};

    struct FindId<'a>(&'a mut Value);

    impl<'de> Visitor<'de> for FindId<'_> {
        type Value = ();

        fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<(), A::Error> {
            while let Some(key) = map.next_key::<String>()? {
                if key == "id" {
                    *self.0 = map.next_value()?;
                    break;
                }
                map.next_value::<IgnoredAny>()?;
            }
            Ok(())
        }
    }

    let mut id = Value::Null;
    let _ = serde_json::Deserializer::from_slice(line).deserialize_map(FindId(&mut id));
    if is_id(&id) { id } else { Value::Null }
}

fn is_id(id: &Value) -> bool {
    id.is_string() || id.is_number() || id.is_null()
}

fn not_json(line: &[u8], why: impl std::fmt::Display) -> Frame {
    Frame::Invalid { id: leading_id(line), error: Code::Parse.because(format!("not JSON: {why}")) }
}

fn parse(line: &[u8]) -> Frame {
    let invalid = |id: Option<Value>, message: &str| Frame::Invalid {
        id: id.unwrap_or_default(),
        error: Code::InvalidRequest.because(message),
    };
    let mut frame = match serde_json::from_slice(line) {
        Ok(Value::Object(frame)) => frame,
        Ok(_) => return invalid(None, "a frame is one JSON object; batches are not supported"),
        Err(error) => return not_json(line, error),
    };
    match (frame.remove("id"), frame.remove("method"), frame.remove("params")) {
        (Some(id), ..) if !is_id(&id) => invalid(None, "`id` must be a string or a number"),
        (id, Some(Value::String(method)), params) => match params.unwrap_or_default() {
            Value::Object(params) => Frame::Request { id, method, params: Params(params) },
            Value::Null => Frame::Request { id, method, params: Params::default() },
            _ => {
                let error = Code::InvalidParams.because("`params` must be an object");
                Frame::Invalid { id: id.unwrap_or_default(), error }
            }
        },
        (Some(id), None, _) if frame.contains_key("result") || frame.contains_key("error") => {
            Frame::Response { id, result: frame.remove("result") }
        }
        (id, ..) => invalid(id, "a request needs a `method` that is a string"),
    }
}

/// The parameters of a request, which a method takes out one by one.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Params(Map<String, Value>);

impl Params {
    /// A text parameter, left in place.
    pub(super) fn peek(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str()
    }

    /// A parameter, unless it is absent. Its `null` is for `T` to read.
    pub(super) fn nullable<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let parsed = self.0.remove(name).map(serde_json::from_value).transpose();
        parsed.map_err(|error| Code::InvalidParams.because(format!("`{name}`: {error}")))
    }

    /// A parameter, unless it is absent or `null`.
    pub(super) fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        Ok(self.nullable::<Option<T>>(name)?.flatten())
    }

    pub(super) fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| Code::InvalidParams.because(format!("`{name}` is required")))
    }

    /// Refuses what is left, so that a misspelt limit is not ignored. dsh's methods are lenient instead, as there.
    pub(super) fn finish(self) -> Result<()> {
        let unknown = self.0.keys().next();
        unknown.map_or(Ok(()), |name| Err(Code::InvalidParams.because(format!("this method takes no `{name}`"))))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each frame as its id and its method or error code.
    fn frames(mut input: &[u8], limit: u64) -> Value {
        let frames = std::iter::from_fn(|| read(&mut input, limit).unwrap()).map(|(frame, _)| match frame {
            Frame::Request { id, method, .. } => json!([id, method]),
            Frame::Response { id, result } => json!([id, {"result": result}]),
            Frame::Invalid { id, error } => json!([id, error.code]),
        });
        frames.collect()
    }

    #[test]
    fn a_bom_crlf_blank_lines_and_no_last_newline_change_nothing() {
        let input = "\u{feff}{\"id\":1,\"method\":\"a\"}\r\n\r\n  \n{\"id\":\"x\",\"result\":2}\n{\"method\":\"b\"}";
        assert_eq!(frames(input.as_bytes(), 100), json!([[1, "a"], ["x", {"result": 2}], [null, "b"]]));
    }

    #[test]
    fn each_bad_line_gets_its_code_and_the_id_if_that_can_be_read() {
        let deep = format!("{{\"id\":6,\"params\":{}", "[".repeat(500));
        let lines: [&[u8]; 7] = [
            b"nonsense",
            b"{\"id\":2,\"method\":\"\xff\"}",
            b"[]",
            b"{\"id\":4}",
            b"{\"id\":5,\"method\":\"a\",\"params\":[]}",
            deep.as_bytes(),
            b"{\"id\":{},\"method\":\"a\"}",
        ];
        let expected =
            json!([[null, -32700], [2, -32700], [null, -32600], [4, -32600], [5, -32602], [6, -32700], [null, -32600]]);
        assert_eq!(frames(&lines.join(&b'\n'), 1000), expected);
    }

    #[test]
    fn a_line_over_the_limit_is_skipped_whole() {
        let fits = r#"{"id":2,"method":"a"}"#;
        let input = format!("{{\"id\":1,\"method\":\"{}\"}}\n{fits}\n", "x".repeat(99));
        assert_eq!(frames(input.as_bytes(), fits.len() as u64), json!([[1, -32007], [2, "a"]]));
    }
}
