//! Evaluation of `!!js`. QuickJS starts with the first expression, so a profile without one never pays for it.

use std::time::Duration;

use rquickjs::{CatchResultExt, CaughtError, Context, Function};
use serde_json::{Map, Value, json};
use troupe_quickjs::{cpu_time, stop_when};

use crate::yaml::{Kind, Node};
use crate::{Environment, Problem};

/// CPU time, for all the expressions of one profile together.
const MAX_TIME: Duration = Duration::from_secs(2);
const MAX_MEMORY: usize = 32 << 20;
const MAX_STACK: usize = 256 << 10;
const MAX_RESULT_BYTES: usize = 8 << 20;
/// A global that holds the function which the prelude returns.
const RUN: &str = "troupe:run";

pub(crate) struct Evaluator<'a> {
    environment: &'a Environment,
    profile: &'a str,
    engine: Option<Engine>,
}

impl<'a> Evaluator<'a> {
    pub(crate) fn new(environment: &'a Environment, profile: &'a str) -> Self {
        Self { environment, profile, engine: None }
    }

    /// The node as JSON. `undefined` gives `None`, and so leaves out the key that holds it.
    pub(crate) fn value(&mut self, node: &Node) -> Result<Option<Value>, Problem> {
        Ok(Some(match &node.kind {
            Kind::Scalar(value) => value.clone(),
            Kind::Js(code) => return self.run(node, code, false),
            Kind::List(items) => {
                items.iter().map(|item| Ok(self.value(item)?.unwrap_or_default())).collect::<Result<_, _>>()?
            }
            Kind::Map(fields) => {
                let mut map = Map::new();
                for (key, field) in fields {
                    map.extend(self.value(field)?.map(|value| (key.clone(), value)));
                }
                map.into()
            }
        }))
    }

    /// Whether the node is true, or an expression that JavaScript counts as true.
    pub(crate) fn condition(&mut self, node: &Node) -> Result<bool, Problem> {
        let value = match &node.kind {
            Kind::Js(code) => self.run(node, code, true)?,
            _ => self.value(node)?,
        };
        Ok(value == Some(Value::Bool(true)))
    }

    fn run(&mut self, node: &Node, code: &str, as_condition: bool) -> Result<Option<Value>, Problem> {
        let failed = |cause| node.at.problem(format_args!("`!!js` failed: {cause}"));
        let engine = match &mut self.engine {
            Some(engine) => engine,
            None => {
                let engine = Engine::start(&self.facts()).map_err(|error| failed(error.to_string()))?;
                self.engine.insert(engine)
            }
        };
        engine.run(code, as_condition).map_err(failed)
    }

    fn facts(&self) -> Value {
        let mut env = self.environment.variables().clone();
        for (name, value) in self.environment.variables() {
            if let Some(rest) = name.strip_prefix("TROUPE_").filter(|rest| *rest != "HOME" && !value.is_empty()) {
                env.insert(format!("DSH_{rest}"), value.clone());
            }
        }
        json!({
            "env": env,
            "cwd": self.environment.cwd().to_string_lossy(),
            "home": self.environment.home().to_string_lossy(),
            "profile": self.profile,
            "platform": node_name(std::env::consts::OS),
            "arch": node_name(std::env::consts::ARCH),
        })
    }
}

/// What Node calls an operating system or an architecture.
fn node_name(name: &str) -> &str {
    match name {
        "macos" => "darwin",
        "windows" => "win32",
        "x86_64" => "x64",
        "aarch64" => "arm64",
        other => other,
    }
}

struct Engine {
    context: Context,
    /// On the clock of [`cpu_time`].
    deadline: Duration,
    result_bytes: usize,
}

impl Engine {
    fn start(facts: &Value) -> rquickjs::Result<Self> {
        let context = Context::full(&troupe_quickjs::runtime(MAX_MEMORY, MAX_STACK)?)?;
        context.with(|js| {
            let prelude: Function = js.eval(include_str!("prelude.js"))?;
            let run: Function = prelude.call((js.json_parse(facts.to_string())?,))?;
            js.globals().set(RUN, run)
        })?;
        let deadline = cpu_time() + MAX_TIME;
        stop_when(&context, move || cpu_time() > deadline);
        Ok(Self { context, deadline, result_bytes: 0 })
    }

    fn run(&mut self, code: &str, as_condition: bool) -> Result<Option<Value>, String> {
        let json = self.context.with(|js| {
            let run = js.globals().get::<_, Function>(RUN);
            run.and_then(|run| run.call::<_, Option<String>>((code, as_condition))).catch(&js).map_err(|error| {
                match error {
                    _ if cpu_time() > self.deadline => format!("it ran past the limit of {MAX_TIME:?}"),
                    CaughtError::Exception(exception) => exception.message().unwrap_or_default(),
                    // QuickJS throws null when it has no memory left for an error object.
                    CaughtError::Value(value) if value.is_null() => "out of memory".to_owned(),
                    other => other.to_string(),
                }
            })
        })?;
        self.result_bytes += json.as_ref().map_or(0, String::len);
        if self.result_bytes > MAX_RESULT_BYTES {
            return Err(format!("the results exceed the limit of {} MiB", MAX_RESULT_BYTES >> 20));
        }
        json.map(|json| serde_json::from_str(&json)).transpose().map_err(|error| error.to_string())
    }
}
