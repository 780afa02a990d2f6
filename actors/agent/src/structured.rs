//! Typed results: an agent with an output schema gets a `structured_output` tool.

use std::sync::{Arc, OnceLock};

use jsonschema::Validator;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use troupe_kernel::{Cell, Ctx, Entry, Fault, Next, Plugin, State};
use troupe_messages::agent::{Agent, OutputSchema, StructuredOutput};
use troupe_messages::ids::Seq;
use troupe_messages::llm::ToolSpec;
use troupe_messages::prompt::{Assembly, Section};
use troupe_messages::tools::{Call, Effects, Output, Tool, ToolError};

const NAME: &str = "structured_output";
const DESCRIPTION: &str = "Hand in your final result. This ends your turn.";
const GUIDANCE: &str =
    "Your result is read by a program. Finish by calling structured_output; a reply in text does not count.";
const REPORTED_FAULTS: usize = 10;

/// Keeps each agent's tool in step with the schema in its log.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct StructuredOutputTool {}

impl Plugin for StructuredOutputTool {
    const NAME: &'static str = "structured-output";

    async fn start(self, ctx: Ctx) -> Result<(), Fault> {
        ctx.around(|assembly: Assembly, next: Next<Assembly>| async move {
            install(&assembly.agent).await;
            next.run(assembly).await
        });
        Ok(())
    }
}

/// Which schema event the agent's tool was made from, and the cell that owns the tool.
struct Installed {
    seq: Seq,
    owner: Cell,
}

impl Entry for Installed {
    fn name(&self) -> &str {
        NAME
    }
}

async fn install(agent: &Agent) {
    let ctx = agent.ctx();
    let session = agent.session();
    let installed = ctx.entries::<Installed>().first().cloned();
    let (seq, schema) = {
        let state = session.state();
        // A fork does not inherit the duty to answer its parent's caller.
        let Some(event) = state.events::<OutputSchema>().last().filter(|event| event.seq >= state.own_from) else {
            return;
        };
        if installed.as_ref().is_some_and(|installed| installed.seq == event.seq) {
            return;
        }
        (event.seq, event.parse::<OutputSchema>().and_then(|record| record.schema))
    };
    if let Some(installed) = installed {
        installed.owner.stop().await;
    }
    let owner = ctx.supervisor("structured-output", move |ctx| {
        let tool = schema.clone().map(tool);
        async move {
            if let Some(tool) = tool {
                ctx.register(tool)?;
                ctx.register(Section::new(NAME, 900, GUIDANCE))?;
            }
            Ok(ctx.register(Installed { seq, owner: ctx.cell().clone() })?)
        }
    });
    owner.cell().wait_for(|status| status.state == State::Running).await;
}

fn tool(schema: Value) -> Tool {
    let has_branches = ["anyOf", "oneOf", "allOf"].iter().any(|keyword| schema.get(keyword).is_some());
    let wrapped = has_branches || schema.get("type").is_none_or(|kind| kind != "object");
    let parameters = if wrapped { wrap(schema.clone()) } else { schema.clone() };
    let validator = OnceLock::new();
    let body = move |call: Call| {
        let value = if wrapped { call.arguments["value"].clone() } else { Value::clone(&call.arguments) };
        let validator =
            validator.get_or_init(|| Validator::new(&schema).map(Arc::new).map_err(|error| error.to_string()));
        accept(call, value, validator.clone())
    };
    // The caller's schema alone says which names a result may have.
    Tool::untyped(ToolSpec::new(NAME, DESCRIPTION, parameters), body).effects(Effects::None).keeping_extras()
}

/// Providers only take a plain object at the top. Definitions stay there, where references look for them.
fn wrap(mut schema: Value) -> Value {
    let mut wrapper = json!({"type": "object", "properties": {}, "required": ["value"]});
    for key in ["$defs", "definitions"] {
        if let Some(definitions) = schema.as_object_mut().and_then(|schema| schema.remove(key)) {
            wrapper[key] = definitions;
        }
    }
    wrapper["properties"]["value"] = schema;
    wrapper
}

async fn accept(call: Call, value: Value, validator: Result<Arc<Validator>, String>) -> Result<Output, ToolError> {
    let validator = match validator {
        Ok(validator) => validator,
        Err(error) => {
            return Ok(Output::from(ToolError::new(
                "INVALID_SCHEMA",
                format!("the output schema is not valid: {error}"),
            ))
            .concluding());
        }
    };
    let describe = |fault: jsonschema::ValidationError<'_>| format!("at `{}`: {fault}", fault.instance_path());
    let faults: Vec<_> = validator.iter_errors(&value).take(REPORTED_FAULTS).map(describe).collect();
    if !faults.is_empty() {
        return Err(ToolError::new(
            "INVALID_ARGS",
            format!("the result does not fit the schema:\n{}", faults.join("\n")),
        ));
    }
    let session = call.agent.session();
    let turn = session.state().at.turn;
    session.append(StructuredOutput::new(turn, value)).await?;
    Ok(Output::from("Result accepted.").concluding())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_with_branches_is_offered_below_the_top() {
        let schema = json!({"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]});
        let offered = tool(schema.clone());
        assert_eq!(offered.spec.parameters["properties"], json!({"value": schema}));
    }

    #[test]
    fn a_list_keeps_its_references_under_either_name_for_definitions() {
        for key in ["$defs", "definitions"] {
            let items = json!({"$ref": format!("#/{key}/item")});
            let offered = tool(json!({"type": "array", "items": items, key: {"item": {"type": "integer"}}}));

            let validator = Validator::new(&offered.spec.parameters).unwrap();

            assert!(validator.is_valid(&json!({"value": [1]})) && !validator.is_valid(&json!({"value": ["1"]})));
        }
    }
}
