//! A profile: layers of patches, composed into rows.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::js::Evaluator;
use crate::row::Row;
use crate::tree::Tree;
use crate::yaml::Node;
use crate::{Entry, Environment, Problem, Schemas, dump, entry, schema};

/// The rows of a profile or a preset, with their origins. Expressions in them are not yet evaluated.
#[derive(Clone, Debug)]
pub struct Profile {
    name: String,
    tree: Tree,
    files: Vec<PathBuf>,
}

impl Profile {
    /// The profile's bundles, then its own patch, then the home's.
    pub fn load(name: &str, environment: &Environment) -> Result<Self, Problem> {
        let mut profile = Self::unpatched(name, environment)?;
        for file in environment.patches(name)? {
            profile.patch_from(&file)?;
        }
        profile.tree.warnings.extend(environment.misnamed_patches(name));
        Ok(profile)
    }

    /// The profile's bundles alone.
    pub fn unpatched(name: &str, environment: &Environment) -> Result<Self, Problem> {
        let base = environment.base(name)?;
        let mut profile = Self::empty(name);
        if let Some(rows) = &base.rows {
            profile.tree.append(Row::parse_list(rows, "a file of rows", false)?)?;
            profile.files.push(rows.at.source.as_ref().into());
        }
        for (file, shipped) in &base.bundles {
            if *shipped { profile.tree.patch(file, true) } else { profile.patch_from(file) }?;
        }
        Ok(profile)
    }

    /// The rows of an agent preset. Its expressions see `profile` as the name of the running profile.
    pub fn preset(name: &str, profile: &str, environment: &Environment) -> Result<Self, Problem> {
        let (file, shipped) = environment.preset(name)?;
        let mut preset = Self::empty(profile);
        preset.tree.append(Row::parse_list(&file, "a preset", shipped)?)?;
        Ok(preset)
    }

    /// A profile without rows.
    pub fn empty(name: &str) -> Self {
        Self { name: name.to_owned(), tree: Tree::default(), files: Vec::new() }
    }

    /// Applies a patch file, which must exist. After an error, some of its items may have been applied.
    pub fn patch_file(&mut self, path: &Path) -> Result<(), Problem> {
        self.patch_from(&Node::read(path)?)
    }

    fn patch_from(&mut self, file: &Node) -> Result<(), Problem> {
        self.files.push(file.at.source.as_ref().into());
        self.tree.patch(file, false)
    }

    /// Applies a patch that messages and dumps call `source`.
    pub fn patch(&mut self, source: &str, yaml: &str) -> Result<(), Problem> {
        self.tree.patch(&Node::parse(source, yaml)?, false)
    }

    /// Takes out every row that runs `plugin`, whatever its id.
    pub fn remove_plugin(&mut self, plugin: &str) {
        fn remove(rows: &mut Vec<Row>, plugin: &str) {
            rows.retain(|row| row.plugin != plugin);
            rows.iter_mut().for_each(|row| remove(&mut row.rows, plugin));
        }
        remove(&mut self.tree.rows, plugin);
    }

    /// The files that its rows and patches were read from. One in the home may be a link to anywhere.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Patch items and files that were skipped.
    pub fn warnings(&self) -> &[Problem] {
        &self.tree.warnings
    }

    /// The rows as YAML, under comments that name the files they come from.
    pub fn dump(&self) -> String {
        dump::rows(&self.tree.rows)
    }

    /// A JSON Schema for [`Profile::dump`], with one for patch files at `#/$defs/patchList`.
    pub fn schema(&self, schemas: Schemas) -> Value {
        schema::describe(&self.name, &self.tree.all(), schemas)
    }

    /// The enabled rows. Expressions may block for up to 2 s in all; those of a disabled row never run.
    pub fn evaluate(&self, environment: &Environment) -> Result<Vec<Entry<'_>>, Problem> {
        entry::evaluate(&self.tree.rows, &mut Evaluator::new(environment, &self.name))
    }
}
