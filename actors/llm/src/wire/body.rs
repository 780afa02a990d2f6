//! A request body made of shared segments.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use http_body::{Frame, SizeHint};
use serde::Serialize;
use serde_json::{Map, Value};

/// A segment of this size goes to the socket as it is. Smaller ones are gathered as they are sent:
/// hyper writes 16 frames a system call, which costs far more than copying so few bytes.
const OWN_FRAME: usize = 4096;
const GATHERED_FRAME: usize = 32 << 10;

pub(crate) struct Body {
    segments: VecDeque<Bytes>,
    remaining: u64,
}

impl Body {
    pub(super) fn new(segments: impl Iterator<Item = Bytes>) -> Self {
        let segments: VecDeque<_> = segments.collect();
        Self { remaining: segments.iter().map(|segment| segment.len() as u64).sum(), segments }
    }

    pub(super) fn next_frame(&mut self) -> Option<Bytes> {
        let mut size = 0;
        let small = self.segments.iter().take_while(|segment| {
            let fits = segment.len() < OWN_FRAME && size + segment.len() <= GATHERED_FRAME;
            size += if fits { segment.len() } else { 0 };
            fits
        });
        let frame = match small.count() {
            0 | 1 => self.segments.pop_front()?,
            count => {
                let mut frame = BytesMut::with_capacity(size);
                self.segments.drain(..count).for_each(|segment| frame.extend_from_slice(&segment));
                frame.freeze()
            }
        };
        self.remaining -= frame.len() as u64;
        Some(frame)
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.next_frame().map(|frame| Ok(Frame::data(frame))))
    }

    fn is_end_stream(&self) -> bool {
        self.remaining == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.remaining)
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
