//! Finding and reading the files that a project or a user brings along.

use std::collections::HashSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};
use troupe_kernel::Ctx;
use troupe_markdown::Document;
use troupe_messages::agent::Agent;
use troupe_messages::host::Host;
use troupe_messages::log::Draft;
use troupe_messages::machine::{Machine, repository_root};
use troupe_messages::trust::Untrusted;
use troupe_text::plain;
use troupe_text::saved;

/// A project's hooks, MCP servers or `env` are not used, since its folder is not trusted.
const SKIPPED: &str = "trust/skipped";
/// The largest settings file or skill.
pub(crate) const MAX_FILE_BYTES: u64 = 1 << 20;

/// Where an agent's project is on this machine.
pub(crate) fn workspace(agent: &Agent) -> PathBuf {
    local_workspace(&agent.ctx(), &agent.header().cwd)
}

/// `cwd`, unless tools run on another host. Then the project's settings are where troupe started.
pub(crate) fn local_workspace(ctx: &Ctx, cwd: &Path) -> PathBuf {
    match (Machine::of(ctx), ctx.service::<Host>()) {
        (Ok(machine), Ok(host)) if !machine.is_local => host.cwd.clone(),
        _ => cwd.to_owned(),
    }
}

/// The folders whose settings apply in a workspace: itself, then the root of its repository.
pub(crate) fn folders(workspace: &Path) -> Vec<PathBuf> {
    let root = repository_root(workspace, Path::exists);
    std::iter::once(workspace).chain(root.filter(|root| *root != workspace)).map(Path::to_owned).collect()
}

/// A path from a config: `~` is the user's home, and a relative one starts where troupe did.
pub(crate) fn resolve(host: &Host, path: &Path) -> PathBuf {
    host.path(path).unwrap_or_else(|_| host.cwd.join(path))
}

/// A regular file's bytes. A pipe or a device would block or never end.
pub(crate) fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("it is larger than {} MiB", limit >> 20)));
    }
    Ok(bytes)
}

/// A settings file's bytes, read off the arbiter.
pub(crate) async fn read_async(path: &Path) -> io::Result<Vec<u8>> {
    let path = path.to_owned();
    tokio::task::spawn_blocking(move || read(&path, MAX_FILE_BYTES)).await?
}

/// Text without its byte order mark.
fn text(bytes: &[u8]) -> Result<&str, String> {
    saved::text(bytes).map_err(|why| format!("it {why}"))
}

/// A Markdown file.
pub(crate) fn document(path: &Path) -> Result<Document, String> {
    let bytes = read(path, MAX_FILE_BYTES).map_err(|error| error.to_string())?;
    Ok(Document::parse(text(&bytes)?)?)
}

/// What a Markdown file says that it is for, or else its first line.
pub(crate) fn description(document: &Document) -> Option<String> {
    let mut lines = document.body.lines().map(|line| line.trim_start_matches('#').trim());
    document.text("description").or_else(|| lines.find(|line| !line.is_empty()).map(str::to_owned))
}

/// A name as one word in lower case.
pub(crate) fn typable(name: &str) -> String {
    name.to_lowercase().replace(|letter: char| letter.is_whitespace() || letter.is_control(), "-")
}

/// The object in a JSON file, which may have comments and trailing commas. An empty file has no settings.
pub(crate) fn object(bytes: &[u8]) -> Result<Map<String, Value>, String> {
    let mut json = text(bytes)?.as_bytes().to_vec();
    // If this stops at a stray `/`, the parser names the place.
    let _ = json_strip_comments::strip_slice(&mut json);
    if json.trim_ascii().is_empty() {
        return Ok(Map::new());
    }
    match saved::json(&json).map_err(|why| format!("it {why}"))? {
        Value::Object(object) => Ok(object),
        _ => Err("it is not a JSON object".to_owned()),
    }
}

/// SHA-256, in hexadecimal.
pub(crate) fn digest(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// The first `chars` characters, with a mark if there were more.
pub(crate) fn shorten(text: &str, chars: usize) -> String {
    text.char_indices().nth(chars).map_or_else(|| text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}

/// The length at which to cut the descriptions in a list, so that together they fit their room.
///
/// Every request carries such a list, and people install skills and kinds of subagent by the hundred.
pub(crate) fn description_width<'a>(descriptions: impl Iterator<Item = &'a String>) -> usize {
    const SHARED_CHARS: usize = 12_000;
    const SHORTEST: usize = 80;
    const LONGEST: usize = 500;

    let lengths: Vec<_> = descriptions.map(|text| text.chars().count()).collect();
    let fits = |width: &usize| lengths.iter().map(|length| length.min(width)).sum::<usize>() <= SHARED_CHARS;
    (SHORTEST..=LONGEST).rfind(fits).unwrap_or(SHORTEST)
}

/// Warns of each thing once, however many agents come across it.
#[derive(Default)]
#[expect(clippy::disallowed_types, reason = "a filter on diagnostics, on which no decision rests")]
pub(crate) struct Warnings(parking_lot::Mutex<HashSet<String>>);

impl Warnings {
    const REMEMBERED: usize = 1024;

    pub(crate) fn warn(&self, warning: String) {
        let mut given = self.0.lock();
        if !given.contains(&warning) {
            tracing::warn!("{}", plain(&warning));
            if given.len() == Self::REMEMBERED {
                given.clear();
            }
            given.insert(warning);
        }
    }

    /// Says that `what` does not run. It is logged too, for front ends that show no standard error.
    pub(crate) fn skipped(&self, agent: &Agent, what: &str, file: &Path, why: &Untrusted) {
        let message = format!("skipped the {what} in {}: {why}", file.display());
        drop(agent.session().append(Draft::raw(SKIPPED, &json!({"file": file.to_string_lossy(), "message": message}))));
        self.warn(message);
    }
}
