//! A request body made of shared segments.

use std::collections::VecDeque;
use std::convert::Infallible;

use bytes::{Bytes, BytesMut};
use serde::Serialize;
use serde_json::{Map, Value};

/// A segment of this size goes to the socket as it is. Smaller ones are gathered as they are sent:
/// hyper writes 16 frames a system call, which costs far more than copying so few bytes.
const OWN_FRAME: usize = 4096;
const GATHERED_FRAME: usize = 32 << 10;

/// It yields the frames to send.
pub(crate) struct Body {
    pub(super) segments: VecDeque<Bytes>,
}

impl Body {
    pub(crate) fn size(&self) -> usize {
        self.segments.iter().map(Bytes::len).sum()
    }
}

impl From<Body> for reqwest::Body {
    fn from(body: Body) -> Self {
        Self::wrap_stream(futures::stream::iter(body.map(Ok::<_, Infallible>)))
    }
}

impl Iterator for Body {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let mut size = 0;
        let small = self.segments.iter().take_while(|segment| {
            let fits = segment.len() < OWN_FRAME && size + segment.len() <= GATHERED_FRAME;
            size += if fits { segment.len() } else { 0 };
            fits
        });
        let count = small.count();
        if count < 2 {
            return self.segments.pop_front();
        }
        let mut frame = BytesMut::with_capacity(size);
        for segment in self.segments.drain(..count) {
            frame.extend_from_slice(&segment);
        }
        Some(frame.freeze())
    }
}

/// `value` as JSON, in no more memory than it needs, since it is kept as long as its message.
pub(super) fn json(value: &(impl Serialize + ?Sized)) -> Bytes {
    serde_json::to_vec(value).expect("wire types have only string keys").into_boxed_slice().into()
}

/// An array or a string as JSON without its brackets or quotes, so that several can be joined.
pub(super) fn json_inside(value: &(impl Serialize + ?Sized)) -> Bytes {
    let whole = json(value);
    whole.slice(1..whole.len() - 1)
}

/// Puts `fields` over `object`. Objects are merged, and null removes a field.
pub(super) fn merge(object: &mut Map<String, Value>, fields: &Map<String, Value>) {
    for (key, value) in fields {
        match (object.get_mut(key), value) {
            (_, Value::Null) => drop(object.shift_remove(key)),
            (Some(Value::Object(inner)), Value::Object(fields)) => merge(inner, fields),
            _ => drop(object.insert(key.clone(), value.clone())),
        }
    }
}
