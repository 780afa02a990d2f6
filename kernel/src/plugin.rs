//! Plugins, the rows that mount them, and the definitions that build rows from config.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::ctx::Ctx;
use crate::error::Fault;
use crate::spec::{OnLimit, Spec};

/// A feature. The value is its config; [`Plugin::start`] registers effects, and unloading undoes them.
pub trait Plugin: Clone + Send + Sync + 'static {
    /// What a profile row calls it.
    const NAME: &'static str;
    /// Keys of the services that it needs. It is pending until they exist, and unloads when one goes.
    const INJECT: &'static [&'static str] = &[];
    /// Whether it can deny things. Events then wait for it from before any plugin starts,
    /// policy events fail while it is down, and its supervisor never gives up on it.
    const POLICY: bool = false;
    /// Whether it runs code from outside the program. Its failures then never spread, and a reload
    /// tries the new row out before it stops the old one.
    const FOREIGN: bool = false;

    /// Runs at each load and restart. An error at boot fails the boot.
    fn start(self, ctx: Ctx) -> impl Future<Output = Result<(), Fault>>;
}

#[derive(Clone)]
pub(crate) enum Body {
    Plugin(Arc<dyn Fn(Ctx) -> LocalBoxFuture<'static, Result<(), Fault>> + Send + Sync>),
    Group(Vec<Row>),
}

/// A plugin or a group of rows, ready to mount.
#[derive(Clone)]
pub struct Row {
    pub(crate) spec: Spec,
    pub(crate) inject: Vec<String>,
    pub(crate) isolate: Vec<String>,
    pub(crate) policy: bool,
    pub(crate) foreign: bool,
    version: u64,
    pub(crate) body: Body,
}

impl Row {
    /// A row whose id is the plugin's name.
    pub fn new<P: Plugin>(plugin: P) -> Self {
        Self {
            spec: Spec::new(P::NAME).on_limit(if P::FOREIGN { OnLimit::Persist } else { OnLimit::Escalate }),
            inject: P::INJECT.iter().map(|key| (*key).to_owned()).collect(),
            isolate: Vec::new(),
            policy: P::POLICY,
            foreign: P::FOREIGN,
            version: 0,
            body: Body::Plugin(Arc::new(move |ctx| plugin.clone().start(ctx).boxed_local())),
        }
    }

    /// A supervisor over `rows`.
    pub fn group(id: impl Into<String>, rows: impl IntoIterator<Item = Row>) -> Self {
        let body = Body::Group(rows.into_iter().collect());
        let spec = Spec::new(id.into());
        Self { spec, inject: Vec::new(), isolate: Vec::new(), policy: false, foreign: false, version: 0, body }
    }

    /// The name of its cell.
    pub fn id(&self) -> &str {
        &self.spec.name
    }

    /// Renames it.
    pub fn with_id(mut self, id: impl Into<String>) -> Self {
        self.spec.name = id.into().into();
        self
    }

    /// What tells it from an earlier row of the same id; 0 unless set.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Sets its version: a hash of all that it was built from, say.
    pub fn with_version(self, version: u64) -> Self {
        Self { version, ..self }
    }

    /// Makes it wait for one more service.
    pub fn inject(mut self, key: impl Into<String>) -> Self {
        self.inject.push(key.into());
        self
    }

    /// Gives it and the rows inside it a service of their own under `key`, apart from the outer one.
    pub fn isolate(mut self, key: impl Into<String>) -> Self {
        self.isolate.push(key.into());
        self
    }

    /// Changes how it is supervised.
    pub fn supervise(mut self, change: impl FnOnce(Spec) -> Spec) -> Self {
        self.spec = change(self.spec);
        self
    }
}

/// A plugin that profiles can name.
#[derive(Clone, Copy)]
pub struct Definition {
    name: &'static str,
    schema: fn(&mut SchemaGenerator) -> Schema,
    build: fn(Value) -> Result<Row, ConfigError>,
}

/// A config that does not fit its plugin.
#[derive(Debug, thiserror::Error)]
#[error("{path}: {message}")]
#[non_exhaustive]
pub struct ConfigError {
    /// Where in the config, such as `models[0].id`; `.` for the whole of it.
    pub path: String,
    /// What is wrong there.
    pub message: String,
}

impl Definition {
    /// The definition of `P`, which is read from its row's `config`.
    pub fn of<P: Plugin + DeserializeOwned + JsonSchema>() -> Self {
        Self {
            name: P::NAME,
            schema: P::json_schema,
            build: |config| match serde_path_to_error::deserialize::<_, P>(config) {
                Ok(plugin) => Ok(Row::new(plugin)),
                Err(error) => Err(ConfigError { path: error.path().to_string(), message: error.inner().to_string() }),
            },
        }
    }

    /// The plugin's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The schema of its config.
    pub fn schema(&self, generator: &mut SchemaGenerator) -> Schema {
        (self.schema)(generator)
    }

    /// A row with this config. `null` counts as an empty map, so declare a plugin without settings
    /// as `struct Name {}`.
    pub fn row(&self, config: Value) -> Result<Row, ConfigError> {
        (self.build)(if config.is_null() { Value::Object(serde_json::Map::new()) } else { config })
    }
}
