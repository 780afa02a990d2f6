//! JSON Schema: the one that describes a profile, and reading a plugin's own to mend a misspelling.

use serde_json::{Map, Value, json};

use crate::problem::suggest;
use crate::row::{GROUP, Row};

/// The schemas that only the program which holds the plugins knows.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Schemas {
    /// Each plugin's config, by the plugin's name.
    pub configs: Vec<(String, Value)>,
    /// A row's `supervision`.
    pub supervision: Value,
    /// What the others refer to as `#/$defs/…`.
    pub definitions: Map<String, Value>,
}

pub(crate) fn describe(profile: &str, rows: &[&Row], schemas: Schemas) -> Value {
    let refer = |name: &str| json!({ "$ref": format!("#/$defs/{name}") });
    let when = |key: &str, values: Value, config: Value| {
        json!({
            "if": { "properties": { key: { "enum": values } }, "required": [key] },
            "then": { "properties": { "config": config } },
        })
    };
    let mut definitions = schemas.definitions;
    definitions.values_mut().for_each(admit_expressions);
    let mut by_name = vec![when("name", json!([GROUP]), refer("entryList"))];
    let groups: Vec<_> = rows.iter().filter(|row| row.is_group()).map(|row| &row.id).collect();
    let mut by_id = Vec::from_iter((!groups.is_empty()).then(|| when("id", json!(groups), refer("entryList"))));
    for (plugin, mut config) in schemas.configs {
        admit_expressions(&mut config);
        let name = format!("config.{}", plugin.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "."));
        definitions.insert(name.clone(), json!({ "anyOf": [config, refer("loaderExpression"), { "type": "null" }] }));
        by_name.push(when("name", json!([plugin, format!("@deepseek-ai/dsh-{plugin}")]), refer(&name)));
        let ids: Vec<_> = rows.iter().filter(|row| row.plugin == plugin).map(|row| &row.id).collect();
        by_id.extend((!ids.is_empty()).then(|| when("id", json!(ids), refer(&name))));
    }
    let mut keys = json!({
        "id": { "type": "string", "description": "What patches call the row. Default: its plugin's name." },
        "name": { "type": "string", "description": "The plugin. In a patch, a guard: the item is skipped if it differs." },
        "config": { "description": "Replaced whole by a patch." },
        "disabled": { "anyOf": [{ "type": ["boolean", "null"] }, refer("loaderExpression")] },
        "group": { "type": ["boolean", "null"] },
        "inject": { "type": ["array", "object", "null"], "items": { "type": "string" } },
        "isolate": { "type": ["object", "null"], "additionalProperties": { "anyOf": [{ "const": true }, { "type": "string" }] } },
        "intercept": { "type": ["object", "null"], "maxProperties": 0 },
        "supervision": schemas.supervision,
    });
    admit_expressions(&mut keys["supervision"]);
    let closed = |keys: &Value, rules: Vec<Value>, needs: [&str; 2]| {
        let needs = needs.map(|key| json!({ "required": [key] }));
        json!({ "type": "object", "properties": keys, "additionalProperties": false, "allOf": rules, "anyOf": needs })
    };
    definitions.insert("entry".into(), closed(&keys, by_name, ["name", "group"]));
    keys["insert"] = refer("entryList");
    by_id.push(true.into()); // `allOf` may not be empty.
    definitions.insert("patch".into(), closed(&keys, by_id, ["id", "insert"]));
    definitions.insert("entryList".into(), json!({ "type": "array", "items": refer("entry") }));
    definitions.insert("patchList".into(), json!({ "type": "array", "items": refer("patch") }));
    definitions.insert(
        "loaderExpression".into(),
        json!({
            "description": "Stands for a `!!js` scalar, whose result is checked at boot.",
            "type": "object",
            "properties": { "__jsExpr": { "type": "string" } },
            "required": ["__jsExpr"],
        }),
    );
    json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": format!("Rows of the profile {profile}"),
        "description": "What --dump-config prints. A patch file follows #/$defs/patchList.",
        "type": "array",
        "items": refer("entry"),
        "$defs": definitions,
    })
}

/// Lets an expression stand for the value of any property.
fn admit_expressions(schema: &mut Value) {
    for property in schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut) {
        admit_expressions(property);
        *property = json!({ "anyOf": [property.take(), { "$ref": "#/$defs/loaderExpression" }] });
    }
}

/// A better message, if the last of `steps` is a key that `root` does not know, or `word` a value that it does not.
pub(crate) fn misspelling(root: &Value, steps: &[&str], word: Option<&str>) -> Option<String> {
    let mut here = alternatives(root, root, 0);
    for step in steps {
        let inner = here.iter().filter_map(|schema| {
            let rest =
                || ["items", "additionalProperties"].iter().find_map(|key| schema.get(key).filter(|s| **s != false));
            schema["properties"].get(step).or_else(rest)
        });
        let inner: Vec<_> = inner.flat_map(|schema| alternatives(root, schema, 0)).collect();
        if inner.is_empty() {
            let keys = here.iter().filter_map(|schema| schema["properties"].as_object()).flat_map(Map::keys);
            let closed = here.iter().any(|schema| schema["additionalProperties"] == false);
            return closed.then(|| format!("unknown key `{step}`{}", suggest(step, keys.map(String::as_str))));
        }
        here = inner;
    }
    let word = word?;
    let words =
        here.iter().flat_map(|schema| schema["enum"].as_array().into_iter().flatten().chain([&schema["const"]]));
    let words: Vec<_> = words.filter_map(Value::as_str).collect();
    (!words.is_empty() && !words.contains(&word)).then(|| format!("unknown value `{word}`{}", suggest(word, words)))
}

/// A schema, with all that it refers to or combines.
fn alternatives<'a>(root: &'a Value, schema: &'a Value, depth: usize) -> Vec<&'a Value> {
    let referred = schema["$ref"].as_str().and_then(|target| root.pointer(target.strip_prefix('#')?));
    let combined = ["anyOf", "oneOf", "allOf"].iter().filter_map(|key| schema[key].as_array()).flatten();
    // A recursive type refers to itself.
    let inner = referred.into_iter().chain(combined).filter(|_| depth < 8);
    std::iter::once(schema).chain(inner.flat_map(|inner| alternatives(root, inner, depth + 1))).collect()
}
