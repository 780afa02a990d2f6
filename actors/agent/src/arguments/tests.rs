use serde_json::{Value, json};
use troupe_messages::llm::ToolSpec;
use troupe_messages::tools::{Output, Tool};

use super::fit_with;

fn fitted(schema: &Value, mut arguments: Value) -> Result<Value, String> {
    let tool = Tool::untyped(ToolSpec::new("theirs", "", schema.clone()), |_| async { Ok(Output::default()) });
    let given = arguments.clone();
    let changed = fit_with(&tool, &mut arguments, || None)?;
    assert_eq!(changed, arguments != given);
    assert_eq!(fit_with(&tool, &mut arguments.clone(), || None), Ok(false), "a second pass changed {arguments}");
    Ok(arguments)
}

#[test]
fn a_value_is_read_by_its_type_only_where_the_meaning_is_plain() {
    let of = |kind: &str| json!({"type": kind});
    let list = json!({"type": "array", "items": of("string")});
    let order = json!({"type": "string", "enum": ["in_progress", "-date"]});
    for (schema, given, meant) in [
        (of("integer"), json!(" 5 "), json!(5)),
        (of("integer"), json!("5.0"), json!(5)),
        (of("integer"), json!(5.0), json!(5)),
        (of("integer"), json!("5.5"), json!("5.5")),
        (of("integer"), json!("123456789012345678901234567890"), json!("123456789012345678901234567890")),
        (of("number"), json!("0.5"), json!(0.5)),
        (of("boolean"), json!("True"), json!(true)),
        (of("boolean"), json!("yes"), json!("yes")),
        (of("object"), json!(r#"{"a": 1}"#), json!({"a": 1})),
        (of("string"), json!("[1,  2]"), json!("[1,  2]")),
        (of("string"), json!("null"), json!("null")),
        (of("string"), json!(404), json!("404")),
        (of("string"), json!(1.1), json!(1.1)),
        (of("string"), json!({"a": 1}), json!({"a": 1})),
        (list.clone(), json!(r#"["a", 1]"#), json!(["a", "1"])),
        (list.clone(), json!("a"), json!(["a"])),
        (list, json!("['a', 'b']"), json!("['a', 'b']")),
        (order.clone(), json!("In Progress"), json!("in_progress")),
        (order, json!("date"), json!("date")),
        (json!({"enum": ["all", "none"]}), json!("None"), json!("none")),
        (json!({"anyOf": [of("integer"), of("null")]}), json!("5"), json!(5)),
        (json!({"anyOf": [of("integer"), of("null")]}), json!(null), json!(null)),
        (json!({"anyOf": [of("integer"), of("string")]}), json!("5"), json!("5")),
        (json!({"type": ["integer", "boolean"]}), json!("false"), json!(false)),
        (json!({"$ref": "#/$defs/count"}), json!("5"), json!(5)),
        (json!({"$ref": "#/$defs/circle"}), json!("5"), json!("5")),
        (json!({}), json!("5"), json!("5")),
    ] {
        let definitions = json!({"count": of("integer"), "circle": {"$ref": "#/$defs/circle"}});
        let whole = json!({"properties": {"it": schema}, "$defs": definitions});
        assert_eq!(fitted(&whole, json!({"it": given})), Ok(json!({"it": meant})), "{given} as {schema}");
    }
}

#[test]
fn a_blank_stands_for_an_optional_value_that_is_left_out() {
    let properties = json!({"count": {"type": "integer"}, "text": {"type": "string"}, "must": {"type": "integer"}});
    let schema = json!({"properties": properties, "required": ["must"]});
    let given = json!({"count": "", "text": "", "must": null, "unknown": null});
    assert_eq!(fitted(&schema, given), Ok(json!({"text": "", "must": null})));
}

#[test]
fn another_name_passes_only_where_the_schema_has_room_for_it() {
    let named = json!({"dryRun": {"type": "boolean"}});
    let extra = json!({"description": "kept"});
    for open in [
        json!({"type": "object"}),
        json!({"properties": named, "additionalProperties": true}),
        json!({"properties": named, "additionalProperties": {"type": "string"}}),
        json!({"properties": named, "patternProperties": {"^d": {}}}),
        json!({"properties": {"description": {"properties": {}}}}),
    ] {
        assert_eq!(fitted(&open, extra.clone()), Ok(extra.clone()), "{open}");
    }

    let closed = json!({"properties": named});
    assert_eq!(fitted(&closed, json!({"dry_run": "true"})), Ok(json!({"dryRun": true})));
    assert_eq!(fitted(&closed, extra.clone()), Err("theirs has no parameter `description`. It takes: dryRun.".into()));
    assert!(fitted(&closed, json!({"dryRun": true, "dry_run": false})).is_err());
    assert!(fitted(&json!({"properties": {}}), extra.clone()).is_err());
    let nested = json!({"properties": {"jobs": {"items": closed}}});
    assert!(fitted(&nested, json!({"jobs": [extra]})).is_err_and(|why| why.starts_with("theirs.jobs has no")));
}
