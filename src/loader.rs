//! Turns the rows of a profile into rows that the kernel can mount.

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::Value;
use troupe_kernel::{Definition, Fault, Row};
use troupe_messages::host::Loader;
use troupe_profiles::{Entry, Environment, Problem, Profile, Schemas};

use crate::catalogue;
use crate::supervision::Supervision;

pub(crate) struct ProfileLoader {
    pub(crate) profile: String,
    pub(crate) environment: Environment,
    /// Where two share a name, the later one counts.
    pub(crate) plugins: Vec<Definition>,
}

impl ProfileLoader {
    pub(crate) fn rows(&self, profile: &Profile) -> Result<Vec<Row>, Problem> {
        self.build_all(&profile.evaluate(&self.environment)?)
    }

    pub(crate) fn schemas(&self) -> Schemas {
        let mut generator = SchemaGenerator::default();
        let mut schemas = Schemas::default();
        for plugin in self.plugins.iter().filter_map(|plugin| self.plugin(plugin.name())) {
            schemas.configs.push((plugin.name().to_owned(), plugin.schema(&mut generator).to_value()));
        }
        schemas.supervision = Supervision::json_schema(&mut generator).to_value();
        schemas.definitions = generator.take_definitions(true);
        schemas
    }

    fn plugin(&self, name: &str) -> Option<&Definition> {
        self.plugins.iter().rfind(|plugin| plugin.name() == name)
    }

    fn build_all(&self, entries: &[Entry<'_>]) -> Result<Vec<Row>, Problem> {
        entries.iter().filter_map(|entry| self.build(entry).transpose()).collect()
    }

    fn build(&self, entry: &Entry<'_>) -> Result<Option<Row>, Problem> {
        let mut row = match (&entry.members, self.plugin(entry.plugin)) {
            (Some(members), _) => Row::group(entry.id, self.build_all(members)?),
            (None, Some(plugin)) => {
                plugin.row(entry.config.clone()).map(|row| row.with_id(entry.id)).map_err(|error| {
                    entry.misfit(
                        "config",
                        &error.path,
                        &error.message,
                        &standalone(|generator| plugin.schema(generator)),
                    )
                })?
            }
            (None, None) if entry.is_shipped() && !catalogue::COMPLETE => return Ok(None),
            (None, None) if entry.is_spare() => {
                tracing::warn!("{}", entry.problem("skipped: troupe has no counterpart of this plugin of dsh's"));
                return Ok(None);
            }
            (None, None) => return Err(entry.unknown_plugin(self.plugins.iter().map(Definition::name))),
        };
        if !entry.supervision.is_null() {
            let supervision: Supervision = serde_path_to_error::deserialize(&entry.supervision).map_err(|error| {
                let (path, message) = (error.path().to_string(), error.inner().to_string());
                entry.misfit("supervision", &path, &message, &standalone(Supervision::json_schema))
            })?;
            row = row.supervise(|spec| supervision.apply(spec));
        }
        row = entry.inject.iter().fold(row, Row::inject);
        Ok(Some(entry.isolate.iter().fold(row, Row::isolate)))
    }
}

impl Loader for ProfileLoader {
    fn preset(&self, name: &str) -> Result<Vec<Row>, Fault> {
        Ok(self.rows(&Profile::preset(name, &self.profile, &self.environment)?)?)
    }
}

/// A schema together with its definitions. Making one is slow, so only an error does.
fn standalone(describe: impl FnOnce(&mut SchemaGenerator) -> Schema) -> Value {
    let mut generator = SchemaGenerator::default();
    let mut schema = describe(&mut generator);
    schema.insert("$defs".into(), generator.take_definitions(true).into());
    schema.to_value()
}
