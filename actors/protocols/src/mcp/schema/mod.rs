//! A tool's schema, in the subset of JSON Schema that every provider takes.
//!
//! One schema that a provider refuses fails every request, so none is passed on as it came. It is read into a
//! [`Shape`](shape::Shape) and written anew. What the subset cannot say goes into descriptions, and the server still
//! checks what it is sent.

mod read;
mod shape;
#[cfg(test)]
mod tests;
mod write;

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use self::read::Unusable;
use self::shape::Shape;

/// How many levels of objects and arrays are described. Each is tried in turn, until the schema is small enough.
const DEPTHS: [usize; 4] = [10, 5, 3, 1];
const MAX_BYTES: usize = 256 << 10;
/// Anthropic's limit on the name of a parameter.
const MAX_NAME_CHARS: usize = 64;

/// The server's own names for the parameters that were renamed.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Renamed(BTreeMap<String, String>);

impl Renamed {
    /// The arguments of a call, under the names that the server knows.
    pub(super) fn restore(&self, arguments: &Value) -> Map<String, Value> {
        let given = arguments.as_object().into_iter().flatten();
        given.map(|(name, value)| (self.0.get(name).unwrap_or(name).clone(), value.clone())).collect()
    }
}

/// The schema to offer, or why the tool must be left out.
pub(super) fn mend(given: &Value) -> Result<(Value, Renamed), &'static str> {
    if !matches!(given, Value::Null | Value::Bool(true) | Value::Object(_)) {
        return Err("its schema is not an object");
    }
    for depth in DEPTHS {
        let mut shape = match read::shape(given, depth, MAX_BYTES) {
            Ok(shape) => shape,
            Err(Unusable::TooLarge) => continue,
            Err(Unusable::Malformed) => return Err("its schema is not valid JSON Schema"),
        };
        if !shape.may_be("object") {
            return Err("its arguments are not an object");
        }
        // Providers refuse alternatives at the top.
        shape.fold_branches();
        let renamed = rename(&mut shape);
        let schema = write::parameters(shape);
        if !jsonschema::draft202012::meta::is_valid(&schema) {
            return Err("its schema is not valid JSON Schema");
        }
        if schema.to_string().len() <= MAX_BYTES {
            return Ok((schema, renamed));
        }
    }
    Err("its schema is larger than 256 KiB")
}

fn rename(shape: &mut Shape) -> Renamed {
    let fits = |letter: char| letter.is_ascii_alphanumeric() || matches!(letter, '_' | '.' | '-');
    let mut renamed = BTreeMap::new();
    for index in 0..shape.properties.len() {
        let Some((own, _)) = shape.properties.get_index(index) else { break };
        if (1..=MAX_NAME_CHARS).contains(&own.len()) && own.chars().all(fits) {
            continue;
        }
        let own = own.clone();
        let parts: Vec<_> = own.split(|letter| !fits(letter)).filter(|part| !part.is_empty()).collect();
        let mut name: String = parts.join("_").chars().take(MAX_NAME_CHARS).collect();
        if name.is_empty() || shape.properties.contains_key(&name) {
            // A hash, unlike a count, stays the same when the server adds a parameter.
            name = format!("{name:.50}_{}", &crate::project::digest(&own)[..12]);
        }
        if shape.properties.replace_index(index, name.clone()).is_err() {
            continue;
        }
        if shape.required.swap_remove(&own) {
            shape.required.insert(name.clone());
        }
        if parts.is_empty() {
            shape.properties[index].notes.push(format!("Named `{own}`."));
        }
        renamed.insert(name, own);
    }
    // What is left is a name whose hash the server has taken too.
    shape.properties.retain(|name, _| (1..=MAX_NAME_CHARS).contains(&name.len()) && name.chars().all(fits));
    Renamed(renamed)
}
