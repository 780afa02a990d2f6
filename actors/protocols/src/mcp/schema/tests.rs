use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::mend;

fn mended(given: Value) -> Value {
    let (schema, _) = mend(&given).expect("a usable schema");
    assert_portable(&schema);
    schema
}

/// What becomes of the schema of one parameter.
fn parameter(given: Value) -> Value {
    mended(json!({"properties": {"a": given}}))["properties"]["a"].take()
}

/// The rules that providers are known to enforce.
#[track_caller]
fn assert_portable(schema: &Value) {
    assert!(jsonschema::draft202012::meta::is_valid(schema), "{schema}");
    assert!(schema["type"] == "object" && schema.get("anyOf").is_none() && schema.get("enum").is_none(), "{schema}");
    for name in schema["properties"].as_object().expect("properties").keys() {
        let fits = |letter: char| letter.is_ascii_alphanumeric() || "_.-".contains(letter);
        assert!((1..=64).contains(&name.len()) && name.chars().all(fits), "{name}");
    }
    assert_in_subset(schema);
}

fn assert_in_subset(schema: &Value) {
    let allowed: &[&str] = match schema["type"].as_str() {
        None => &["anyOf"],
        Some("object") => &["type", "properties", "required", "additionalProperties"],
        Some("array") => &["type", "items"],
        Some("string") => &["type", "enum"],
        Some("number" | "integer") => &["type", "minimum", "maximum"],
        Some(_) => &["type"],
    };
    let keywords = schema.as_object().expect("no schema is `true`");
    assert!(keywords.contains_key(allowed[0]), "{schema}");
    assert!(
        keywords.keys().all(|key| allowed.contains(&&**key) || key == "description" || key == "default"),
        "{schema}"
    );
    assert_eq!(schema["type"] == "array", keywords.contains_key("items"), "{schema}");
    assert!(schema["properties"].get("$ref").is_none(), "{schema}");
    let each = |key: &str| schema[key].as_array().into_iter().flatten();
    assert!(each("enum").all(|choice| choice.as_str().is_some_and(|text| !text.is_empty())), "{schema}");
    assert!(
        each("required").all(|name| schema["properties"].get(name.as_str().unwrap_or_default()).is_some()),
        "{schema}"
    );
    let properties = schema["properties"].as_object().into_iter().flat_map(Map::values);
    let others = keywords.get("additionalProperties").filter(|others| !others.is_boolean());
    properties.chain(each("anyOf")).chain(keywords.get("items")).chain(others).for_each(assert_in_subset);
}

#[test]
fn a_plain_schema_stays_as_it_is() {
    let plain = json!({"type": "object", "required": ["path"], "additionalProperties": false, "properties": {
        "path": {"type": "string", "description": "Where."},
        "mode": {"type": "string", "enum": ["a", "b"], "default": "a"},
        "lines": {"type": "array", "items": {"type": "integer", "minimum": 1}},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    }});
    assert_eq!(mended(plain.clone()), plain);
    assert_eq!(mended(Value::Null), json!({"type": "object", "properties": {}}));
}

#[test]
fn each_form_that_a_provider_refuses_keeps_its_meaning() {
    let (number, string) = (json!({"type": "number"}), json!({"type": "string"}));
    for (given, expected) in [
        (
            json!({"type": "array", "items": [number, string, number]}),
            json!({"type": "array", "items": {"anyOf": [number, string]}, "description": "In this order: number, string, number."}),
        ),
        (
            json!({"type": "number", "minimum": 0, "exclusiveMinimum": true}),
            json!({"type": "number", "minimum": 0, "description": "(exclusiveMinimum: true)"}),
        ),
        (
            json!({"type": "string", "description": "A name.", "pattern": "\\p{L}", "maxLength": 65536}),
            json!({"type": "string", "description": "A name. (pattern: \\p{L}) (maxLength: 65536)"}),
        ),
        (json!({"type": ["STRING", "null"]}), json!({"anyOf": [string, {"type": "null"}]})),
        (json!({"type": "float", "required": false, "enum": null}), number.clone()),
        (json!({"enum": [0.5, 0.9]}), json!({"type": "number", "description": "One of: 0.5, 0.9."})),
        (json!({"const": "x"}), json!({"type": "string", "enum": ["x"]})),
        (json!({"anyOf": [{"not": {}}, string]}), string.clone()),
        (json!({"type": "integer", "minimum": 5, "maximum": 1}), json!({"type": "integer"})),
        (json!({"type": "object", "properties": []}), json!({"type": "object"})),
    ] {
        assert_eq!(parameter(given.clone()), expected, "{given}");
    }
}

#[test]
fn what_is_left_open_takes_any_value() {
    let open = [json!(true), json!({}), json!({"$ref": "#/$defs/gone"}), json!({"$ref": "https://example.com/a.json"})];
    let items = parameter(json!({"type": "array"}))["items"].take();
    for schema in open.map(parameter).iter().chain([&items]) {
        for value in [json!("a"), json!(1), json!(null), json!({"a": [1]}), json!([{"b": 2}])] {
            assert!(jsonschema::is_valid(schema, &value), "{value} in {schema}");
        }
    }
}

#[test]
fn branches_at_the_top_become_one_object() {
    let closed = |kind: &str, own: &str| {
        json!({"type": "object", "properties": {"kind": {"const": kind}, own: {"type": "string"}},
               "required": ["kind", own], "additionalProperties": false})
    };
    let schema = mended(json!({
        "$defs": {"By Id": closed("id", "id"), "ByName": closed("name", "name")},
        "oneOf": [{"$ref": "#/$defs/By%20Id"}, {"$ref": "#/$defs/ByName"}],
    }));
    let (kind, string) = (json!({"type": "string", "enum": ["id", "name"]}), json!({"type": "string"}));
    let expected = json!({"type": "object", "properties": {"kind": kind, "id": string, "name": string},
                          "required": ["kind"], "additionalProperties": false, "description": "Give id, or name."});
    assert_eq!(schema, expected);

    let part = |name: &str| json!({"properties": {name: string}, "required": [name]});
    let schema = mended(json!({"definitions": {"A": part("a")}, "allOf": [{"$ref": "#/definitions/A"}, part("b")]}));
    assert_eq!(schema["required"], json!(["a", "b"]));
}

#[test]
fn it_still_says_whether_other_properties_are_allowed() {
    let closed = json!({"properties": {"a": {"type": "string"}}, "additionalProperties": false});
    for (given, others) in [
        (json!({"properties": {"a": true}}), Value::Null),
        (json!({"additionalProperties": {}}), json!(true)),
        (json!({"additionalProperties": {"type": "string"}}), json!({"type": "string"})),
        (json!({"patternProperties": {"^x-": true}, "additionalProperties": false}), json!(true)),
        (json!({"allOf": [{"properties": {"a": true}}], "unevaluatedProperties": false}), json!(false)),
        (json!({"anyOf": [closed, {"properties": {"b": true}}]}), json!(true)),
        (json!({"$ref": "other.json"}), json!(true)),
        (json!({"properties": {"a": true}, "required": ["a", "z"]}), json!(true)),
    ] {
        assert_eq!(mended(given.clone())["additionalProperties"], others, "{given}");
    }
}

#[test]
fn parameters_are_renamed_for_the_model_and_back_for_the_server() {
    let names = ["ids[]", "ids", "$filter", "名前", "", &"x".repeat(70), &"x".repeat(71)].map(str::to_owned);
    let properties: Map<_, _> = names.iter().map(|name| (name.clone(), json!({"type": "string"}))).collect();
    let (schema, renamed) = mend(&json!({"properties": properties, "required": ["$filter"]})).expect("a schema");

    assert_portable(&schema);
    assert_eq!(schema["required"], json!(["filter"]));
    assert_eq!(Vec::from_iter(renamed.restore(&schema["properties"]).keys().cloned()), names);
}

#[test]
fn recursion_depth_and_multiplying_references_end() {
    let tree = mended(json!({"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#"}}}}));
    assert!(jsonschema::is_valid(&tree, &json!({"children": [{"children": [{"children": []}]}]})));
    mended(json!({"$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}));

    let chain = |link: fn(Value) -> Value| {
        let links = (0..5000).map(|n| (n.to_string(), link(json!({"$ref": format!("#/$defs/{}", n + 1)}))));
        json!({"$defs": links.collect::<Map<_, _>>(), "$ref": "#/$defs/0"})
    };
    mended(chain(|next| next));
    let wide = mended(chain(|next| json!({"type": "object", "properties": {"a": next, "b": next, "c": next}})));
    assert_eq!(wide["properties"]["a"]["properties"]["b"]["type"], "object");
    assert_eq!(mend(&chain(|next| json!({"allOf": [next, next]}))), Err("its schema is larger than 256 KiB"));
}

#[test]
fn what_cannot_be_mended_is_refused_with_the_cause() {
    for (given, cause) in [
        (json!("object"), "not an object"),
        (json!({"type": "string"}), "arguments are not an object"),
        (json!({"properties": {"a": {"type": "banana"}}}), "not valid"),
        (json!({"properties": {"type": "object"}}), "not valid"),
        (json!({"properties": {"a": {"enum": ["x".repeat(300_000)]}}}), "larger"),
    ] {
        assert!(mend(&given).is_err_and(|why| why.contains(cause)), "{cause}");
    }
}

fn pick(rng: &mut Rng, choices: Value) -> Value {
    choices[rng.usize(..choices.as_array().map_or(1, Vec::len))].clone()
}

fn random_schema(rng: &mut Rng, depth: usize) -> Value {
    if depth == 0 || rng.u8(..10) == 0 {
        return pick(rng, json!([true, false, null, {}, {"type": "string"}, {"type": "array"}, {"type": "integer"}]));
    }
    let names = json!(["a", "b", "ids[]", "$ref", "", "type", "é"]);
    let keyword = |rng: &mut Rng| {
        let several = |rng: &mut Rng| Vec::from_iter((0..rng.usize(..4)).map(|_| random_schema(rng, depth - 1)));
        let (keys, value) = match rng.u8(..9) {
            0 => (
                json!(["type"]),
                pick(rng, json!(["object", "array", "int", ["array", "null"], ["object", "string"], []])),
            ),
            1 | 2 => {
                let schemas = several(rng).into_iter();
                let named = schemas.map(|it| (pick(rng, names.clone()).as_str().unwrap_or_default().to_owned(), it));
                (json!(["properties", "properties", "$defs", "patternProperties"]), named.collect::<Map<_, _>>().into())
            }
            3 => (json!(["anyOf", "oneOf", "allOf", "items", "prefixItems"]), several(rng).into()),
            4 => (json!(["items", "additionalProperties", "not", "then"]), random_schema(rng, depth - 1)),
            5 => (json!(["$ref"]), pick(rng, json!(["#", "#/$defs/a", "#/properties/b", "#/type", "a.json", 5]))),
            6 => (json!(["required"]), json!([pick(rng, names.clone()), pick(rng, names.clone())])),
            _ => (
                json!(["enum", "const", "default", "minimum", "maximum", "exclusiveMinimum", "pattern", "description"]),
                pick(rng, json!([[], ["a", ""], ["a", "a"], [1, null], "(", -1.5, 3, true, {"$ref": "#"}])),
            ),
        };
        (pick(rng, keys).as_str().unwrap_or_default().to_owned(), value)
    };
    (0..rng.usize(1..5)).map(|_| keyword(rng)).collect::<Map<_, _>>().into()
}

#[test]
fn any_schema_is_made_portable_or_refused() {
    let mut usable = 0;
    for seed in 0..3000 {
        let given = random_schema(&mut Rng::with_seed(seed), 4);
        if let Ok((schema, _)) = mend(&given) {
            assert_portable(&schema);
            usable += usize::from(schema["properties"] != json!({}));
        }
    }
    assert!(usable > 500, "only {usable} schemas kept a parameter");
}
