//! The files in a project that decide what code it runs, each with a digest.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::project::{self, MAX_FILE_BYTES};
use crate::{hooks, mcp};

const MAX_ENTRIES: usize = 10_000;
const MAX_BYTES: u64 = 256 << 20;
const SCRIPTS: [&str; 19] = [
    "bash", "cjs", "cts", "fish", "jar", "js", "jsx", "lua", "mjs", "mts", "php", "pl", "py", "pyc", "rb", "sh", "ts",
    "tsx", "zsh",
];

/// Which files in a tree count.
#[derive(Clone, Copy, PartialEq)]
enum Cover {
    Everything,
    /// Hooks keep logs and state beside their scripts, which must not end the trust.
    Code,
}

pub(super) struct Manifest<'a> {
    folder: &'a Path,
    /// Digests, by path below the folder.
    pub(super) files: BTreeMap<String, String>,
    /// The commands and addresses in the settings, for a person to look over.
    pub(super) runs: Vec<String>,
    wanted: Option<&'a Path>,
    /// The bytes of the wanted file that went into its digest.
    pub(super) content: Option<Vec<u8>>,
    entries: usize,
    bytes: u64,
}

impl<'a> Manifest<'a> {
    /// Reads the project. `home` is troupe's, which is no project's `.troupe`.
    pub(super) fn of(folder: &'a Path, home: &Path, wanted: Option<&'a Path>) -> Result<Self, String> {
        let (files, runs) = Default::default();
        let mut manifest = Self { folder, files, runs, wanted, content: None, entries: 0, bytes: 0 };
        for file in hooks::PROJECT_FILES {
            // Claude Code rewrites the rest of these files whenever it is granted a permission.
            manifest.settings(file, |all| Some(json!([hooks::events_in(all)?, all.get("disableAllHooks")])))?;
        }
        manifest.settings(mcp::PROJECT_FILE, |all| Some(all.clone().into()))?;
        manifest.tree(".claude/hooks".into(), Cover::Code)?;
        if folder.join(".troupe").canonicalize().ok() != home.canonicalize().ok() {
            manifest.tree(".troupe".into(), Cover::Everything)?;
        }
        Ok(manifest)
    }

    fn settings(&mut self, file: &str, part: impl Fn(&Map<String, Value>) -> Option<Value>) -> Result<(), String> {
        if !self.folder.join(file).exists() {
            return Ok(());
        }
        let bytes = self.load(Path::new(file), MAX_FILE_BYTES)?;
        let all = project::object(&bytes).map_err(|why| format!("cannot use {file}: {why}"))?;
        let Some(part) = part(&all) else { return Ok(()) };
        self.files.insert(file.to_owned(), project::digest(part.to_string()));
        let mut runs = Vec::new();
        collect_runs(&part, &mut runs);
        for run in &runs {
            for path in named_paths(run) {
                let path = Path::new(&path);
                let path = path.strip_prefix(self.folder).unwrap_or(path);
                if path.is_relative() && is_code(&self.folder.join(path)) {
                    self.file(&path.components().filter(|part| part.as_os_str() != ".").collect::<PathBuf>())?;
                }
            }
        }
        self.runs.extend(runs);
        Ok(())
    }

    /// Links are followed, since running the code would follow them. The limit on entries ends a loop.
    fn tree(&mut self, top: PathBuf, cover: Cover) -> Result<(), String> {
        let mut pending = vec![top];
        while let Some(path) = pending.pop() {
            let whole = self.folder.join(&path);
            let installed = ["node_modules", ".venv"].iter().any(|name| path.ends_with(name));
            if whole.is_dir() && !(installed && cover == Cover::Code) {
                let unlisted = |error: io::Error| format!("cannot list {}: {error}", path.display());
                for entry in whole.read_dir().map_err(unlisted)? {
                    pending.push(path.join(entry.map_err(unlisted)?.file_name()));
                    self.entries += 1;
                    if self.entries > MAX_ENTRIES {
                        return Err(format!("the project's hooks and plugins have more than {MAX_ENTRIES} files"));
                    }
                }
            } else if is_code(&whole) || (cover == Cover::Everything && whole.exists()) {
                self.file(&path)?;
            }
        }
        Ok(())
    }

    fn file(&mut self, path: &Path) -> Result<(), String> {
        let name = path.to_str().ok_or_else(|| format!("the name of {} is not UTF-8", path.display()))?;
        if !self.files.contains_key(name) {
            let digest = project::digest(self.load(path, MAX_BYTES)?);
            self.files.insert(name.to_owned(), digest);
        }
        Ok(())
    }

    fn load(&mut self, path: &Path, limit: u64) -> Result<Vec<u8>, String> {
        let bytes = project::read(&self.folder.join(path), limit)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        self.bytes += bytes.len() as u64;
        if self.bytes > MAX_BYTES {
            return Err(format!("the project's hooks and plugins are larger than {} MiB", MAX_BYTES >> 20));
        }
        if self.wanted == Some(path) {
            self.content = Some(bytes.clone());
        }
        Ok(bytes)
    }
}

fn is_code(path: &Path) -> bool {
    let is_script = path.extension().is_some_and(|ending| SCRIPTS.iter().any(|own| ending.eq_ignore_ascii_case(own)));
    path.metadata().is_ok_and(|file| file.is_file() && (is_script || file.permissions().mode() & 0o111 != 0))
}

/// Each command with its arguments, and each address, at any depth.
fn collect_runs(value: &Value, runs: &mut Vec<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| collect_runs(item, runs)),
        Value::Object(fields) => {
            if let Some(start) = value["command"].as_str().or(value["url"].as_str()) {
                let args = value["args"].as_array().into_iter().flatten().filter_map(Value::as_str);
                let quoted = args.map(|arg| if arg.contains(' ') { format!("'{arg}'") } else { arg.to_owned() });
                runs.push(std::iter::once(start.to_owned()).chain(quoted).collect::<Vec<_>>().join(" "));
            }
            fields.values().for_each(|field| collect_runs(field, runs));
        }
        _ => {}
    }
}

/// Whatever in a command line could be a path. Too many do no harm, as only code that exists counts.
fn named_paths(command: &str) -> Vec<String> {
    let roots = ["${CLAUDE_PROJECT_DIR:-.}", "${CLAUDE_PROJECT_DIR}", "$CLAUDE_PROJECT_DIR", "${PWD}", "$PWD"];
    let command = roots.iter().fold(command.to_owned(), |command, root| command.replace(root, "."));
    let bare = command.replace(['"', '\''], "");
    let words = bare.split(|letter: char| letter.is_whitespace() || ";&|()<>=`".contains(letter));
    let quoted = command.split(['"', '\'']);

    words.chain(quoted).filter(|word| !word.is_empty()).map(str::to_owned).collect()
}
