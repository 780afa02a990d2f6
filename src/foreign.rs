//! Rows that run a file: which plugin hosts it, and which files the row then depends on.

use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use troupe_profiles::Entry;

const PROCESS: &str = "process-plugin";
const SCRIPT: &str = "script-plugin";
/// An argument with another ending may be a file that the plugin writes, which must not restart it.
const SOURCE_ENDINGS: &[&str] = &["py", "js", "mjs", "cjs", "ts", "rb", "sh", "pl", "lua", "php", "jar"];
/// A larger file is known by its length and time.
const HASHED_BYTES: u64 = 1 << 20;

/// A row as its plugin will see it.
pub(crate) struct Resolved<'a> {
    pub(crate) plugin: &'a str,
    pub(crate) config: Value,
    pub(crate) files: Vec<PathBuf>,
}

/// Spells out a row whose `name` is a path, and starts relative paths at the file that gave them.
pub(crate) fn resolve<'a>(entry: &Entry<'a>, workspace: &Path) -> Resolved<'a> {
    let folder = |key| entry.folder_of(key).unwrap_or_else(|| workspace.to_owned());
    let name = entry.plugin;
    let config = entry.config.clone();
    let is_path = ["./", "../", "/"].iter().any(|start| name.starts_with(start));
    let (plugin, mut config, folder) = match ending(name) {
        _ if name == PROCESS || name == SCRIPT => (name, config, folder("config")),
        _ if !is_path => return Resolved { plugin: name, config, files: Vec::new() },
        "js" | "mjs" => (SCRIPT, json!({ "file": name, "config": config }), folder("name")),
        "py" => (PROCESS, json!({ "command": ["python3", name], "config": config }), folder("name")),
        "ts" | "cjs" => return Resolved { plugin: name, config, files: Vec::new() },
        _ if folder("name").join(name).is_dir() => return Resolved { plugin: name, config, files: Vec::new() },
        _ => (PROCESS, json!({ "command": [name], "config": config }), folder("name")),
    };
    let folder = folder.join(config["cwd"].as_str().unwrap_or_default());
    let words = |key| config[key].as_array().into_iter().flatten().filter_map(Value::as_str);
    let source = words("command").find(|word| SOURCE_ENDINGS.contains(&ending(word)));
    let code = source.or_else(|| words("command").next().filter(|program| program.contains('/')));
    let named = code.into_iter().chain(words("watch")).chain(config["file"].as_str());
    let files = named.map(|word| folder.join(word).components().collect()).collect();
    if let Some(config) = config.as_object_mut() {
        config.insert("cwd".into(), folder.to_string_lossy().into());
    }
    Resolved { plugin, config, files }
}

fn ending(word: &str) -> &str {
    Path::new(word).extension().and_then(|ending| ending.to_str()).unwrap_or_default()
}

impl Hash for Resolved<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.plugin, &self.config).hash(state);
        for file in &self.files {
            match file.metadata() {
                Ok(about) if about.is_file() && about.len() <= HASHED_BYTES => std::fs::read(file).ok().hash(state),
                Ok(about) => (about.len(), about.modified().ok()).hash(state),
                Err(_) => {}
            }
        }
    }
}
