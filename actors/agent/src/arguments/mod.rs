//! Reading a call's arguments as the model meant them, before policy or the tool sees them.
//!
//! Nothing is dropped on a guess. A name that the tool lacks is a known spelling of one that it has,
//! a known harmless extra, or a reason to refuse the call.

mod paths;
mod spellings;
#[cfg(test)]
mod tests;
mod types;

use serde_json::{Map, Value};
use troupe_kernel::Ctx;
use troupe_messages::machine::Machine;
use troupe_messages::tools::{Tool, ToolError};
use troupe_text::nearest;

use self::spellings::Meaning;
use self::types::Schema;
use crate::names::same_name;

type Object = Map<String, Value>;

/// Anything that nests deeper is left as it came, for the tool to judge.
const MAX_DEPTH: usize = 32;

/// The arguments in a call's text, which some servers encode twice.
pub(crate) fn parse(text: &str) -> Result<Value, ToolError> {
    let parsed = match serde_json::from_str(text) {
        Err(_) if text.trim().is_empty() => Ok(Object::new()),
        Ok(Value::Null) => Ok(Object::new()),
        Ok(Value::String(inner)) => serde_json::from_str(&inner),
        parsed => parsed.and_then(|value| match value {
            Value::Object(object) => Ok(object),
            other => serde_json::from_value(other),
        }),
    };
    parsed.map(Value::Object).map_err(|error| {
        let why = format!("the arguments are not a JSON object ({error}), so the call was not run");
        ToolError::new("INVALID_ARGS", why)
    })
}

/// Makes `arguments` fit the tool's schema where their meaning is plain, and tells whether they changed.
pub(crate) fn fit(ctx: &Ctx, tool: &Tool, arguments: &mut Value) -> Result<bool, ToolError> {
    let home = || Some(Machine::of(ctx).ok()?.host.var("HOME")?.to_owned());
    fit_with(tool, arguments, home).map_err(|why| ToolError::invalid(format_args!("{why} The call was not run.")))
}

fn fit_with(tool: &Tool, arguments: &mut Value, home: impl Fn() -> Option<String>) -> Result<bool, String> {
    let mut fitter = Fitter { keeps_extras: tool.keeps_extras, changed: false };
    fitter.members(arguments, Schema::new(&tool.spec.parameters), &tool.spec.name, 0)?;
    let expanded = paths::expand(&tool.spec.name, arguments, home)?;
    Ok(fitter.changed || expanded)
}

struct Fitter {
    keeps_extras: bool,
    changed: bool,
}

impl Fitter {
    /// Fits what a list or an object holds. `place` is the tool and the names down to it, as in `todo_write.todos`.
    fn members(&mut self, value: &mut Value, schema: Schema<'_>, place: &str, depth: usize) -> Result<(), String> {
        match value {
            _ if depth > MAX_DEPTH => Ok(()),
            Value::Object(object) => self.object(object, schema, place, depth),
            Value::Array(items) => {
                let Some(schema) = schema.items() else { return Ok(()) };
                for item in items {
                    self.changed |= schema.retype(item);
                    self.members(item, schema, place, depth + 1)?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn object(&mut self, object: &mut Object, schema: Schema<'_>, place: &str, depth: usize) -> Result<(), String> {
        if !self.keeps_extras && schema.lists_every_name(depth == 0) {
            self.settle_unknown(object, schema, place)?;
        }
        for (name, value) in &mut *object {
            let Some(schema) = schema.property(name) else { continue };
            self.changed |= spellings::respell_value(place, name, value);
            self.changed |= schema.retype(value);
            if value.is_object() || value.is_array() {
                self.members(value, schema, &format!("{place}.{name}"), depth + 1)?;
            }
        }
        let given = object.len();
        object.retain(|name, value| !schema.means_absent(name, value));
        self.changed |= object.len() < given;
        Ok(())
    }

    /// Renames, converts or drops each name that the schema lacks, or refuses the call.
    fn settle_unknown(&mut self, object: &mut Object, schema: Schema<'_>, place: &str) -> Result<(), String> {
        if object.keys().all(|name| schema.has(name)) {
            return Ok(());
        }
        self.changed = true;
        let (known, unknown): (Object, Object) =
            std::mem::take(object).into_iter().partition(|(name, _)| schema.has(name));
        *object = known;

        // A conversion may build on another argument, so it waits until all have their right names.
        let mut conversions = Vec::new();
        for (name, value) in unknown.into_iter().filter(|(_, value)| !value.is_null()) {
            if let Some(right) = respelling(schema, &name) {
                insert(object, right, &name, value)?;
                continue;
            }
            match spellings::meaning(place, &name) {
                Some(Meaning::Same(right)) if schema.has(right) => insert(object, right, &name, value)?,
                Some(Meaning::Converts(right, convert)) if schema.has(right) => {
                    conversions.push((name, value, right, convert));
                }
                Some(Meaning::Harmless) => {}
                Some(Meaning::HarmlessAs(usual)) if spellings::is(&value, usual) => {}
                Some(Meaning::Instead(advice)) => return Err(format!("{place} has no parameter `{name}`; {advice}.")),
                _ => return Err(unknown_name(schema, place, &name)),
            }
        }
        for (name, value, right, convert) in conversions {
            let converted = convert(&value, object).ok_or_else(|| unknown_name(schema, place, &name))?;
            object.insert(right.to_owned(), converted);
        }
        Ok(())
    }
}

/// The one name of the schema's that differs from `name` only in letter case and separators.
fn respelling<'a>(schema: Schema<'a>, name: &str) -> Option<&'a str> {
    let mut alike = schema.names().filter(|right| same_name(right, name));
    alike.next().filter(|_| alike.next().is_none())
}

fn insert(object: &mut Object, right: &str, given: &str, value: Value) -> Result<(), String> {
    if object.get(right).is_some_and(|other| !other.is_null() && *other != value) {
        return Err(format!("`{given}` means `{right}`, which has another value; give only `{right}`."));
    }
    object.insert(right.to_owned(), value);
    Ok(())
}

fn unknown_name(schema: Schema<'_>, place: &str, name: &str) -> String {
    let names: Vec<_> = schema.names().collect();
    if names.is_empty() {
        return format!("{place} takes no parameters, and was given `{name}`.");
    }
    let guess = nearest(name, schema.names()).map(|right| format!(" Did you mean `{right}`?"));
    format!("{place} has no parameter `{name}`.{} It takes: {}.", guess.unwrap_or_default(), names.join(", "))
}
