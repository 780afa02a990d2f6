//! Reading a schema of any draft, with the slips that servers make.

use indexmap::IndexSet;
use serde_json::{Map, Value};

use super::shape::{Others, Shape};
use crate::project::shorten;

/// How far references and combinators are followed, which bounds the stack.
const MAX_NESTING: usize = 40;
const MAX_DESCRIPTION_CHARS: usize = 8000;
/// A longer pattern or example would cost more tokens than it is worth.
const MAX_NOTE_BYTES: usize = 200;
/// What a schema counts as, besides its text.
const BYTES_PER_SCHEMA: usize = 16;
/// Zod gives every integer this bound, which says nothing.
const LARGEST_EXACT: f64 = 9_007_199_254_740_991.0;
/// OpenAI refuses some patterns, Gemini most formats, and llama.cpp cannot build a grammar for long repetitions.
const NOTED: [&str; 11] = [
    "format",
    "pattern",
    "minLength",
    "maxLength",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "minItems",
    "maxItems",
    "uniqueItems",
    "examples",
];

pub(super) enum Unusable {
    Malformed,
    TooLarge,
}

type Keywords = Map<String, Value>;
type Read<T> = Result<T, Unusable>;

/// The shape of `root`, down to `depth` levels. References can multiply a schema, so it stops after `max_bytes`.
pub(super) fn shape(root: &Value, depth: usize, max_bytes: usize) -> Read<Shape> {
    Reader { root, enclosing: Vec::new(), room: max_bytes }.schema(root, depth)
}

struct Reader<'a> {
    root: &'a Value,
    /// The schemas that are being read. Meeting one of them again is recursion.
    enclosing: Vec<&'a Keywords>,
    room: usize,
}

impl<'a> Reader<'a> {
    fn spend(&mut self, bytes: usize) -> Read<()> {
        self.room = self.room.checked_sub(bytes).ok_or(Unusable::TooLarge)?;
        Ok(())
    }

    fn schema(&mut self, schema: &'a Value, depth: usize) -> Read<Shape> {
        self.spend(BYTES_PER_SCHEMA)?;
        let keywords = match schema {
            Value::Object(keywords) => keywords,
            Value::Null | Value::Bool(_) => return Ok(Shape { is_impossible: schema == false, ..Shape::default() }),
            _ => return Err(Unusable::Malformed),
        };
        let mut shape = self.own_keywords(keywords)?;
        let is_recursive = self.enclosing.iter().any(|outer| std::ptr::eq(*outer, keywords));
        if is_recursive || self.enclosing.len() == MAX_NESTING {
            shape
                .notes
                .extend(is_recursive.then(|| "It has the same structure as the value that holds it.".to_owned()));
            shape.others = Others::Anything;
            return Ok(shape);
        }
        self.enclosing.push(keywords);
        if let Some(below) = depth.checked_sub(1) {
            self.properties(keywords, below, &mut shape)?;
            self.items(keywords, below, &mut shape)?;
        } else if keywords.contains_key("properties") {
            shape.others = Others::Anything;
        }
        self.combinations(keywords, depth, &mut shape)?;
        self.enclosing.pop();
        Ok(shape)
    }

    /// The keywords that hold no schema.
    fn own_keywords(&mut self, keywords: &Keywords) -> Read<Shape> {
        let mut shape = Shape { types: types(keywords)?, ..Shape::default() };
        // Zod writes `undefined` so.
        shape.is_impossible = get(keywords, "not").is_some_and(|not| *not == true || *not == Value::Object(Map::new()));
        shape.choices = match keywords.get("const") {
            Some(only) => vec![only.clone()],
            None => list(keywords, "enum").to_vec(),
        };
        // Other titles only repeat a property's name.
        let title = get(keywords, "title").filter(|_| keywords.contains_key("const"));
        let description = get(keywords, "description").or(title).and_then(Value::as_str);
        shape.description =
            description.filter(|text| !text.is_empty()).map(|text| shorten(text, MAX_DESCRIPTION_CHARS));
        shape.default = get(keywords, "default").cloned();

        let bound = |key| get(keywords, key).filter(|bound| bound.as_f64().is_some_and(|it| it.abs() < LARGEST_EXACT));
        shape.minimum = bound("minimum").and_then(Value::as_number).cloned();
        shape.maximum = bound("maximum").and_then(Value::as_number).cloned();
        let mut bytes = 0;
        for (key, value) in NOTED.iter().filter_map(|key| Some((key, get(keywords, key).filter(|it| **it != false)?))) {
            let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            bytes += value.len();
            shape.notes.extend((value.len() <= MAX_NOTE_BYTES).then(|| format!("({key}: {value})")));
        }
        bytes += shape.description.iter().chain(&shape.types).map(String::len).sum::<usize>();
        bytes += shape.choices.iter().chain(&shape.default).map(|value| value.to_string().len()).sum::<usize>();
        self.spend(bytes).map(|()| shape)
    }

    fn properties(&mut self, keywords: &'a Keywords, depth: usize, shape: &mut Shape) -> Read<()> {
        let listed = match get(keywords, "properties") {
            Some(Value::Object(listed)) => Some(listed),
            // PHP writes an empty object as an empty list.
            Some(Value::Array(none)) if none.is_empty() => None,
            Some(_) => return Err(Unusable::Malformed),
            None => None,
        };
        for (name, property) in listed.into_iter().flatten() {
            self.spend(name.len())?;
            // Draft 3 marks the property itself.
            shape.required.extend((property["required"] == true).then(|| name.clone()));
            shape.properties.insert(name.clone(), self.schema(property, depth)?);
        }
        for name in list(keywords, "required") {
            self.spend(1 + name.as_str().map_or(0, str::len))?;
            shape.required.extend(name.as_str().map(str::to_owned));
        }
        let patterned = get(keywords, "patternProperties").and_then(Value::as_object).is_some_and(|it| !it.is_empty());
        shape.others = match get(keywords, "additionalProperties").or(get(keywords, "unevaluatedProperties")) {
            _ if patterned => Others::Anything,
            None => Others::Unstated,
            Some(others) => match self.schema(others, depth)? {
                others if others.is_impossible => Others::Nothing,
                others if others == Shape::default() => Others::Anything,
                others => Others::Like(Box::new(others)),
            },
        };
        Ok(())
    }

    /// A tuple becomes a list whose items may each be any of its members.
    fn items(&mut self, keywords: &'a Keywords, depth: usize, shape: &mut Shape) -> Read<()> {
        let (members, rest) = match get(keywords, "items") {
            Some(Value::Array(members)) => (&members[..], get(keywords, "additionalItems")),
            rest => (list(keywords, "prefixItems"), rest),
        };
        let mut order = Vec::new();
        for schema in members.iter().chain(rest) {
            let item = self.schema(schema, depth)?;
            order.push(item.types.first().cloned().unwrap_or_else(|| "value".to_owned()));
            match &mut shape.items {
                Some(items) => items.or(item),
                None => shape.items = Some(Box::new(item)),
            }
        }
        if !members.is_empty() {
            shape.notes.push(format!("In this order: {}.", order[..members.len()].join(", ")));
        }
        Ok(())
    }

    fn combinations(&mut self, keywords: &'a Keywords, depth: usize, shape: &mut Shape) -> Read<()> {
        if let Some(reference) = get(keywords, "$ref") {
            // Nothing is fetched, and what cannot be found may be anything.
            let unknown = Shape { others: Others::Anything, ..Shape::default() };
            shape.and(self.target(reference).map_or(Ok(unknown), |target| self.schema(target, depth))?);
        }
        for part in list(keywords, "allOf") {
            shape.and(self.schema(part, depth)?);
        }
        for key in ["anyOf", "oneOf"] {
            let branches = list(keywords, key).iter().map(|branch| self.schema(branch, depth));
            let mut branches = branches.collect::<Read<Vec<_>>>()?;
            branches.retain(|branch| !branch.is_impossible);
            match branches.len() {
                1 => shape.and(branches.remove(0)),
                _ => shape.and(Shape { branches, ..Shape::default() }),
            }
        }
        // What applies only under a condition is offered as optional.
        let dependent = ["dependentSchemas", "dependencies"].map(|key| get(keywords, key).and_then(Value::as_object));
        let dependent = dependent.into_iter().flatten().flat_map(Map::values);
        for schema in ["then", "else"].iter().filter_map(|key| get(keywords, key)).chain(dependent) {
            self.spend(1)?;
            if schema.is_object() {
                let mut conditional = self.schema(schema, depth)?;
                conditional.fold_branches();
                for (name, property) in conditional.properties.into_iter().filter(|(_, it)| !it.is_impossible) {
                    shape.properties.entry(name).or_insert(property);
                }
            }
        }
        Ok(())
    }

    fn target(&self, reference: &Value) -> Option<&'a Value> {
        let pointer = reference.as_str()?.strip_prefix('#')?;
        let decoded = percent_encoding::percent_decode_str(pointer).decode_utf8().ok()?;
        self.root.pointer(&decoded).filter(|target| target.is_object() || target.is_boolean())
    }
}

/// Some servers write null for each keyword that they do not set.
fn get<'a>(keywords: &'a Keywords, key: &str) -> Option<&'a Value> {
    keywords.get(key).filter(|value| !value.is_null())
}

/// The items of a keyword that holds a list, or its one value.
fn list<'a>(keywords: &'a Keywords, key: &str) -> &'a [Value] {
    get(keywords, key).map_or(&[], |value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice))
}

/// A name that is neither JSON Schema's nor a common language's is kept, and fails the meta-schema.
fn types(keywords: &Keywords) -> Read<IndexSet<String>> {
    let mut types = IndexSet::new();
    for name in list(keywords, "type") {
        let name =
            if name.is_null() { "null".to_owned() } else { name.as_str().ok_or(Unusable::Malformed)?.to_lowercase() };
        let standard = match &*name {
            "" | "any" => return Ok(IndexSet::new()),
            "str" | "text" => "string",
            "int" | "long" => "integer",
            "float" | "double" => "number",
            "bool" => "boolean",
            "list" => "array",
            "dict" | "map" => "object",
            name => name,
        };
        types.insert(standard.to_owned());
    }
    // OpenAPI's way to allow null.
    if !types.is_empty() && get(keywords, "nullable").is_some_and(|nullable| *nullable == true) {
        types.insert("null".to_owned());
    }
    Ok(types)
}
