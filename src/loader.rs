//! Turns the rows of a profile into rows that the kernel can mount.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::Value;
use tokio::sync::watch;
use troupe_kernel::{Definition, Row};
use troupe_profiles::{Entry, Environment, Problem, Profile, Schemas};

use crate::supervision::Supervision;
use crate::{catalogue, foreign};

pub(crate) struct ProfileLoader {
    pub(crate) profile: String,
    pub(crate) environment: Environment,
    pub(crate) shipped: Vec<Definition>,
    /// The host program's own plugins. One replaces any earlier or shipped plugin of its name.
    pub(crate) defined: Vec<Definition>,
    /// Those of failed attempts too, so that mending a file is noticed.
    pub(crate) sources: watch::Sender<BTreeSet<PathBuf>>,
}

impl ProfileLoader {
    /// Adds the files of its process and script plugins to `files`.
    pub(crate) fn rows(&self, profile: &Profile, files: &mut Vec<PathBuf>) -> Result<Vec<Row>, Problem> {
        self.note_sources(profile.files());
        let rows = self.build_all(profile.evaluate(&self.environment)?, files);
        self.note_sources(files);
        rows
    }

    pub(crate) fn note_sources(&self, paths: &[PathBuf]) {
        self.sources.send_if_modified(|sources| {
            let known = sources.len();
            sources.extend(paths.iter().filter_map(|path| std::path::absolute(path).ok()));
            sources.len() > known
        });
    }

    pub(crate) fn schemas(&self) -> Schemas {
        let mut generator = SchemaGenerator::default();
        let mut schemas = Schemas::default();
        for plugin in self.plugins().filter_map(|plugin| self.plugin(plugin.name())) {
            schemas.configs.push((plugin.name().to_owned(), plugin.schema(&mut generator).to_value()));
        }
        schemas.supervision = Supervision::json_schema(&mut generator).to_value();
        schemas.definitions = generator.take_definitions(true);
        schemas
    }

    pub(crate) fn plugin(&self, name: &str) -> Option<&Definition> {
        self.plugins().rfind(|plugin| plugin.name() == name)
    }

    fn plugins(&self) -> impl DoubleEndedIterator<Item = &Definition> {
        self.shipped.iter().chain(&self.defined)
    }

    fn build_all(&self, entries: Vec<Entry<'_>>, files: &mut Vec<PathBuf>) -> Result<Vec<Row>, Problem> {
        entries.into_iter().filter_map(|entry| self.build(entry, files).transpose()).collect()
    }

    fn build(&self, mut entry: Entry<'_>, files: &mut Vec<PathBuf>) -> Result<Option<Row>, Problem> {
        if !self.defined.iter().any(|plugin| plugin.name() == entry.plugin) {
            for warning in entry.drop_unsupported(self.environment.cwd())? {
                tracing::warn!("{warning}");
            }
        }
        let hosted = foreign::resolve(&entry, self.environment.cwd());
        files.extend_from_slice(&hosted.files);
        let members = entry.members.take().map(|members| self.build_all(members, files)).transpose()?;
        let inner: Vec<_> = members.iter().flatten().map(Row::version).collect();
        let inputs = (entry.id, &hosted, &entry.supervision, &entry.inject, &entry.isolate, inner);
        let version = BuildHasherDefault::<DefaultHasher>::default().hash_one(inputs);
        let mut row = match (members, self.plugin(hosted.plugin)) {
            (Some(members), _) => Row::group(entry.id, members),
            (None, Some(plugin)) => plugin.row(hosted.config).map(|row| row.with_id(entry.id)).map_err(|error| {
                entry.invalid("config", &error.path, &error.message, &standalone(|generator| plugin.schema(generator)))
            })?,
            (None, None) if entry.is_shipped() && !catalogue::COMPLETE => return Ok(None),
            (None, None) if entry.is_spare() => {
                tracing::warn!("{}", entry.problem("skipped: troupe has no counterpart of this plugin of dsh's"));
                return Ok(None);
            }
            (None, None) if catalogue::OF_THE_CLUSTER.contains(&hosted.plugin) => {
                return Err(entry.problem("this build lacks that plugin; install one with `--features cluster`"));
            }
            (None, None) => return Err(entry.unknown_plugin(self.plugins().map(Definition::name))),
        };
        if !entry.supervision.is_null() {
            let supervision: Supervision = serde_path_to_error::deserialize(&entry.supervision).map_err(|error| {
                let (path, message) = (error.path().to_string(), error.inner().to_string());
                entry.invalid("supervision", &path, &message, &standalone(Supervision::json_schema))
            })?;
            row = row.supervise(|spec| supervision.apply(spec));
        }
        row = entry.inject.iter().fold(row, Row::inject);
        Ok(Some(entry.isolate.iter().fold(row, Row::isolate).with_version(version)))
    }
}

/// A schema together with its definitions. Making one is slow, so only an error does.
fn standalone(describe: impl FnOnce(&mut SchemaGenerator) -> Schema) -> Value {
    let mut generator = SchemaGenerator::default();
    let mut schema = describe(&mut generator);
    schema.insert("$defs".into(), generator.take_definitions(true).into());
    schema.to_value()
}
