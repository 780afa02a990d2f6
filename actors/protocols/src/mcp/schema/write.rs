//! Writing a shape with only the keywords that every provider takes.
//!
//! Each schema has one `type`, or else `anyOf`, and only the keywords of that type. Gemini refuses the rest, and
//! llama.cpp cannot read a schema that has no type.

use indexmap::IndexSet;
use serde_json::{Map, Number, Value, json};

use super::shape::{Others, Shape};

/// The schema of a tool's arguments. OpenAI wants `properties` there, even if there are none.
pub(super) fn parameters(mut shape: Shape) -> Value {
    shape.types = ["object".to_owned()].into();
    shape.choices = Vec::new();
    shape.default = None;
    let mut schema = schema(shape);
    if schema.get("properties").is_none() {
        schema["properties"] = json!({});
    }
    schema
}

fn schema(mut shape: Shape) -> Value {
    if !shape.properties.is_empty() {
        shape.fold_branches();
    }
    let is_union = !shape.branches.is_empty() && shape.items.is_none() && shape.choices.is_empty();
    let mut alternatives = if is_union { branches(&mut shape) } else { by_type(&mut shape) };
    let mut schema = match alternatives.len() {
        1 => alternatives.remove(0),
        _ => json!({"anyOf": alternatives}),
    };
    match shape.default {
        // llama.cpp would follow a `$ref` in it.
        Some(default @ (Value::Array(_) | Value::Object(_))) => shape.notes.push(format!("(default: {default})")),
        Some(default) => schema["default"] = default,
        None => {}
    }
    let inner = schema.get("description").and_then(Value::as_str).map(str::to_owned);
    let sentences: Vec<_> = shape.description.into_iter().chain(inner).chain(shape.notes).collect();
    if !sentences.is_empty() {
        schema["description"] = sentences.join(" ").into();
    }
    schema
}

fn branches(shape: &mut Shape) -> Vec<Value> {
    let mut alternatives = IndexSet::new();
    for mut branch in std::mem::take(&mut shape.branches) {
        if branch.types.is_empty() {
            branch.types.clone_from(&shape.types);
        }
        let written = schema(branch);
        match written.as_object().filter(|keywords| keywords.len() == 1).and_then(|it| it.get("anyOf")?.as_array()) {
            Some(inner) => alternatives.extend(inner.iter().cloned()),
            None => _ = alternatives.insert(written),
        }
    }
    alternatives.into_iter().collect()
}

fn by_type(shape: &mut Shape) -> Vec<Value> {
    let types = if shape.types.is_empty() { implied_types(shape) } else { std::mem::take(&mut shape.types) };
    if types.is_empty() {
        return anything();
    }
    let choices: IndexSet<_> = shape.choices.drain(..).filter(|choice| !choice.is_null()).collect();
    // Gemini takes only choices that are text, and not empty.
    let are_words = choices.iter().all(|choice| choice.as_str().is_some_and(|text| !text.is_empty()));
    let is_enum = !choices.is_empty() && are_words && types.contains("string");
    if !choices.is_empty() && !is_enum {
        shape.notes.push(format!("One of: {}.", choices.iter().map(Value::to_string).collect::<Vec<_>>().join(", ")));
    }
    let of_type = |kind: String| {
        let mut schema = json!({"type": kind});
        match &*kind {
            "string" if is_enum => schema["enum"] = choices.iter().cloned().collect(),
            "integer" | "number" => bounds(shape, kind == "integer", &mut schema),
            "object" => object(shape, &mut schema),
            "array" => schema["items"] = self::schema(shape.items.take().map(|items| *items).unwrap_or_default()),
            _ => {}
        }
        schema
    };
    types.into_iter().map(of_type).collect()
}

fn implied_types(shape: &Shape) -> IndexSet<String> {
    let of_choices = shape.choices.iter().map(|choice| match choice {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    });
    let is_object = !shape.properties.is_empty() || matches!(shape.others, Others::Nothing | Others::Like(_));
    let structured = [is_object.then_some("object"), shape.items.is_some().then_some("array")];
    of_choices.chain(structured.into_iter().flatten()).map(str::to_owned).collect()
}

/// Any value, spelt out.
fn anything() -> Vec<Value> {
    let mut alternatives =
        Vec::from(["string", "number", "boolean", "object", "null"].map(|kind| json!({"type": kind})));
    alternatives.push(json!({"type": "array", "items": {"anyOf": alternatives}}));
    alternatives
}

fn bounds(shape: &Shape, is_integer: bool, schema: &mut Value) {
    let usable = |bound: &Option<Number>| bound.clone().filter(|bound| !is_integer || bound.is_i64());
    let minimum = usable(&shape.minimum);
    let maximum = usable(&shape.maximum);
    if minimum.as_ref().zip(maximum.as_ref()).is_some_and(|(low, high)| low.as_f64() > high.as_f64()) {
        return;
    }
    for (key, bound) in [("minimum", minimum), ("maximum", maximum)] {
        if let Some(bound) = bound {
            schema[key] = bound.into();
        }
    }
}

fn object(shape: &mut Shape, schema: &mut Value) {
    let mut others = std::mem::take(&mut shape.others);
    let mut properties = std::mem::take(&mut shape.properties);
    properties.retain(|_, property| !property.is_impossible);
    // llama.cpp would take a property of this name for a reference.
    if properties.shift_remove("$ref").is_some() {
        shape.notes.push("It may also have `$ref`.".to_owned());
        others = Others::Anything;
    }
    // Gemini refuses a required name that is no property.
    let (required, unlisted): (Vec<_>, Vec<_>) =
        shape.required.drain(..).partition(|name| properties.contains_key(name));
    if !unlisted.is_empty() && others != Others::Nothing {
        shape.notes.push(format!("It must also have: {}.", unlisted.join(", ")));
        if others == Others::Unstated {
            others = Others::Anything;
        }
    }
    if !properties.is_empty() {
        let properties = properties.into_iter().map(|(name, property)| (name, self::schema(property)));
        schema["properties"] = properties.collect::<Map<_, _>>().into();
    }
    if !required.is_empty() {
        schema["required"] = required.into();
    }
    match others {
        Others::Unstated => {}
        Others::Nothing => schema["additionalProperties"] = false.into(),
        Others::Anything => schema["additionalProperties"] = true.into(),
        Others::Like(others) => schema["additionalProperties"] = self::schema(*others),
    }
}
