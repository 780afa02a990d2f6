//! Telling the model of its tools as TypeScript declarations, in the description of `run_code`.

use std::collections::VecDeque;
use std::sync::Arc;

use serde_json::Value;
use troupe_messages::llm::{ToolSet, ToolSpec};

use super::RUN_CODE;

pub(super) const USAGE: &str = "Run JavaScript, as the body of an async function. It is the way to use every other \
    tool: `await tools.name(args)` gives `{text, ...details}`, and throws an error with a `code` if the call fails. \
    Use Promise.all for independent calls. You see only what you console.log and return, so filter first. \
    There are no imports, timers, files or network, and no variable outlives the run.";
const CACHED_SETS: usize = 16;
/// Anything nested deeper is declared as `unknown`.
const MAX_DEPTH: usize = 16;

/// Remembers recent tool sets, so that a step neither renders nor encodes them again.
#[derive(Default)]
#[expect(
    clippy::disallowed_types,
    reason = "a cache of a pure function, which a mailbox would put a hop away from each step"
)]
pub(super) struct Declarations(parking_lot::Mutex<VecDeque<(Arc<ToolSet>, Arc<ToolSet>)>>);

impl Declarations {
    /// The set with only `run_code`, which describes the rest. A set that lacks it stays as it is.
    pub(super) fn fold(&self, tools: &Arc<ToolSet>) -> Arc<ToolSet> {
        let runner = tools.specs.iter().find(|spec| spec.name == RUN_CODE);
        let Some(runner) = runner.filter(|_| tools.specs.len() > 1) else { return tools.clone() };
        let mut cache = self.0.lock();
        if let Some((_, folded)) = cache.iter().find(|(seen, _)| Arc::ptr_eq(seen, tools)) {
            return folded.clone();
        }
        let methods: String =
            tools.specs.iter().filter(|spec| spec.name != RUN_CODE).map(|spec| method(spec)).collect();
        let description = format!("{USAGE}\n\ndeclare const tools: {{\n{methods}}}");
        let folded =
            Arc::new(ToolSet::new(vec![ToolSpec::new(RUN_CODE, description, runner.parameters.clone()).into()]));
        cache.truncate(CACHED_SETS - 1);
        cache.push_front((tools.clone(), folded.clone()));
        folded
    }
}

fn method(spec: &ToolSpec) -> String {
    format!("{}\n{}(args: {})\n", comment(&spec.description), key(&spec.name), type_of(&spec.parameters, 0))
}

fn comment(text: &str) -> String {
    format!("/** {} */", text.replace("*/", "*\\/"))
}

fn key(name: &str) -> String {
    let plain = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    let identifier = name.chars().all(plain) && name.starts_with(|first: char| !first.is_ascii_digit());
    if identifier { name.to_owned() } else { Value::from(name).to_string() }
}

fn type_of(schema: &Value, depth: usize) -> String {
    let union = |types: Vec<String>| types.join(" | ");
    if depth > MAX_DEPTH {
        "unknown".into()
    } else if let Some(only) = schema.get("const") {
        only.to_string()
    } else if let Some(choices) = schema["enum"].as_array() {
        union(choices.iter().map(Value::to_string).collect())
    } else if let Some(choices) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
        union(choices.iter().map(|choice| type_of(choice, depth + 1)).collect())
    } else if let Some(kinds) = schema["type"].as_array() {
        union(kinds.iter().map(|kind| type_of_kind(kind, schema, depth)).collect())
    } else {
        type_of_kind(&schema["type"], schema, depth)
    }
}

fn type_of_kind(kind: &Value, schema: &Value, depth: usize) -> String {
    match (kind.as_str(), schema["properties"].as_object()) {
        (Some(plain @ ("string" | "number" | "boolean" | "null")), _) => plain.into(),
        (Some("integer"), _) => "number".into(),
        (Some("array"), _) => format!("Array<{}>", type_of(&schema["items"], depth + 1)),
        (_, Some(properties)) => {
            let field = |(name, field): (&String, &Value)| {
                let required = schema["required"].as_array().is_some_and(|all| all.iter().any(|one| one == name));
                let about = field["description"].as_str().map(|text| comment(text) + " ").unwrap_or_default();
                format!("{about}{}{}: {}", key(name), if required { "" } else { "?" }, type_of(field, depth + 1))
            };
            format!("{{{}}}", properties.iter().map(field).collect::<Vec<_>>().join(", "))
        }
        (Some("object"), None) => "object".into(),
        _ => "unknown".into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_schema_becomes_a_declaration_whose_comments_stay_comments() {
        let schema = json!({"type": "object", "required": ["glob"], "properties": {
            "glob": {"type": "string", "description": "Such as **/*.rs"},
            "sort-by": {"enum": ["name", "time"]},
            "lines": {"type": "array", "items": {"type": ["integer", "null"]}},
        }});

        assert_eq!(
            method(&ToolSpec::new("my-find", "Finds.", schema)),
            "/** Finds. */\n\"my-find\"(args: {/** Such as **\\/*.rs */ glob: string, \
             \"sort-by\"?: \"name\" | \"time\", lines?: Array<number | null>})\n"
        );
    }
}
