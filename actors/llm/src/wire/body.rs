//! A request body made of shared segments.

use bytes::Bytes;
use serde::Serialize;
use serde_json::{Map, Value};

/// A segment of this size goes to the socket as it is. Smaller ones are joined: hyper writes 16 frames a system
/// call, which costs far more than copying so few bytes.
const OWN_FRAME: usize = 4096;

/// The same bytes, as the frames to send.
pub(super) fn frames(segments: &[Bytes]) -> Vec<Bytes> {
    let runs = segments.chunk_by(|one, next| one.len() < OWN_FRAME && next.len() < OWN_FRAME);
    runs.map(|run| if let [only] = run { only.clone() } else { run.concat().into() }).collect()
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

/// Puts `fields` over an object. Objects are merged, and null removes a field.
pub(super) fn merge(value: &mut Value, fields: &Map<String, Value>) {
    let Some(object) = value.as_object_mut() else { return };
    for (key, value) in fields {
        match (object.get_mut(key), value) {
            (_, Value::Null) => drop(object.shift_remove(key)),
            (Some(inner @ Value::Object(_)), Value::Object(fields)) => merge(inner, fields),
            _ => drop(object.insert(key.clone(), value.clone())),
        }
    }
}
