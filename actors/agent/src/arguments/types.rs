//! What a JSON Schema says of a value's type, and reading a value as that type.

use serde_json::Value;

use crate::names::same_name;

/// How many references and alternatives are followed, so that a circle of them ends.
const MAX_HOPS: usize = 8;
/// With one of these, `properties` is not the whole list of names.
const OPENERS: [&str; 7] =
    ["patternProperties", "anyOf", "oneOf", "allOf", "if", "dependentSchemas", "unevaluatedProperties"];

/// One part of a tool's schema.
#[derive(Clone, Copy)]
pub(super) struct Schema<'a> {
    /// Where references start.
    root: &'a Value,
    part: &'a Value,
    /// It was one of two alternatives, and the other was null.
    nullable: bool,
}

impl<'a> Schema<'a> {
    pub(super) fn new(root: &'a Value) -> Self {
        Self { root, part: root, nullable: false }.at(root)
    }

    /// The schema that `part` stands for, past references and past a choice between it and null.
    fn at(self, part: &'a Value) -> Self {
        let mut schema = Self { part, nullable: false, ..self };
        for _ in 0..MAX_HOPS {
            let reference = schema.part["$ref"].as_str().and_then(|path| path.strip_prefix('#'));
            match (reference.and_then(|path| self.root.pointer(path)), schema.alternatives()) {
                _ if schema.part.get("properties").is_some() => break,
                (Some(target), _) => schema.part = target,
                (None, [only, null] | [null, only]) if null["type"] == "null" => {
                    schema.part = only;
                    schema.nullable = true;
                }
                _ => break,
            }
        }
        schema
    }

    fn alternatives(self) -> &'a [Value] {
        self.part["anyOf"].as_array().or(self.part["oneOf"].as_array()).map_or(&[], Vec::as_slice)
    }

    pub(super) fn items(self) -> Option<Self> {
        let items = self.part.get("items").filter(|_| self.part.get("prefixItems").is_none())?;
        Some(self.at(items))
    }

    pub(super) fn property(self, name: &str) -> Option<Self> {
        Some(self.at(self.part["properties"].get(name)?))
    }

    pub(super) fn has(self, name: &str) -> bool {
        self.part["properties"].get(name).is_some()
    }

    pub(super) fn names(self) -> impl Iterator<Item = &'a str> {
        self.part["properties"].as_object().into_iter().flatten().map(|(name, _)| name.as_str())
    }

    /// JSON Schema allows other names by default, but a tool that lists its own drops those unread.
    /// Below the top, an empty list is how generators write an object of any shape.
    pub(super) fn lists_every_name(self, top: bool) -> bool {
        let Some(properties) = self.part["properties"].as_object() else { return false };
        let closed = match self.part.get("additionalProperties") {
            Some(others) => others == false,
            None => top || !properties.is_empty(),
        };
        closed && OPENERS.iter().all(|keyword| self.part.get(keyword).is_none())
    }

    /// Whether `value` is how a model leaves out the optional property `name`.
    pub(super) fn means_absent(self, name: &str, value: &Value) -> bool {
        let is_required = || self.part["required"].as_array().is_some_and(|names| names.iter().any(|it| it == name));
        is_blank(value) && !is_required() && self.property(name).is_some_and(|property| !property.admits(value))
    }

    /// Gives `value` the type that is wanted, if it plainly stands for a value of that type.
    pub(super) fn retype(self, value: &mut Value) -> bool {
        if self.admits(value) {
            return false;
        }
        let Some(meant) = self.readings(value).find(|reading| self.admits(reading)) else { return false };
        *value = meant;
        true
    }

    /// What else `value` may stand for, likeliest first.
    fn readings(self, value: &Value) -> impl Iterator<Item = Value> {
        let listed = self.items().filter(|items| items.admits(value)).map(|_| Value::Array(vec![value.clone()]));
        let mut readings = Vec::new();
        match value {
            Value::String(text) => {
                let text = text.trim();
                let parsed = serde_json::from_str::<Value>(text).ok();
                readings.extend(parsed.clone());
                readings.extend(parsed.as_ref().and_then(whole_number));
                readings.extend(text.to_ascii_lowercase().parse::<bool>().ok().map(Value::Bool));
                let choices = self.part["enum"].as_array().into_iter().flatten();
                let alike: Vec<_> = choices.filter(|it| it.as_str().is_some_and(|it| same_word(it, text))).collect();
                if let [only] = alike[..] {
                    readings.push(only.clone());
                }
                // A list that does not parse is a broken list, and a blank is none at all.
                readings.extend(listed.filter(|_| !text.starts_with('[') && !is_blank(value)));
            }
            // A fraction has lost its spelling, as 1.10 has, so it does not become text.
            Value::Number(number) if number.is_f64() => readings.extend(whole_number(value).into_iter().chain(listed)),
            Value::Number(_) | Value::Bool(_) => readings.extend([value.to_string().into()].into_iter().chain(listed)),
            Value::Object(_) => readings.extend(listed),
            Value::Array(_) | Value::Null => {}
        }
        readings.into_iter()
    }

    /// Whether the value's type fits. Bounds and patterns are for the tool to check.
    fn admits(self, value: &Value) -> bool {
        let alternatives = self.alternatives();
        let in_an_alternative = || alternatives.iter().any(|part| self.at(part).admits_plainly(value));
        (self.nullable && value.is_null())
            || (self.admits_plainly(value) && (alternatives.is_empty() || in_an_alternative()))
    }

    fn admits_plainly(self, value: &Value) -> bool {
        let has_type = match &self.part["type"] {
            Value::Array(types) => types.iter().any(|name| is_of_type(value, name)),
            Value::Null => true,
            name => is_of_type(value, name),
        };
        has_type && self.part["enum"].as_array().is_none_or(|choices| choices.contains(value))
    }
}

fn is_blank(value: &Value) -> bool {
    value.is_null() || matches!(value.as_str(), Some("" | "null" | "None"))
}

fn is_of_type(value: &Value, name: &Value) -> bool {
    match (value, name.as_str().unwrap_or_default()) {
        (Value::Number(number), "integer") => !number.is_f64(),
        (Value::Null, "null") | (Value::Bool(_), "boolean") | (Value::Number(_), "number") => true,
        (Value::String(_), "string") | (Value::Array(_), "array") | (Value::Object(_), "object") => true,
        _ => false,
    }
}

/// 5.0 as 5, within the range where a float is exact.
fn whole_number(value: &Value) -> Option<Value> {
    let number = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 2_f64.powi(53))?;
    Some((number as i64).into())
}

/// A leading dash is no separator here, since `-date` and `date` are opposite orders.
fn same_word(choice: &str, text: &str) -> bool {
    choice.starts_with('-') == text.starts_with('-') && same_name(choice, text)
}
