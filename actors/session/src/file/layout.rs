//! Where logs lie: `<root>/<project>/<id>/session.v<version>.jsonl[.zstd]`, with names escaped as dsh does.

use std::fmt::Write;
use std::io;
use std::path::{Path, PathBuf};

use ring::digest::{SHA256, digest};
use troupe_messages::ids::SessionId;

use super::disk::{self, Context};
use super::format::{Compression, hex};

/// The longest name that common file systems take.
const NAME_LIMIT: usize = 255;

/// The log of one session.
#[derive(Debug, Clone)]
pub(crate) struct LogFile {
    pub(crate) folder: PathBuf,
    pub(crate) version: u32,
    pub(crate) compression: Compression,
}

impl LogFile {
    pub(crate) fn path(&self) -> PathBuf {
        self.folder.join(format!("session.v{}.{}", self.version, self.compression.extension()))
    }

    /// The logs in a session's folder. An empty file is a creation that a crash cut short, and no log.
    pub(crate) fn all_in(folder: &Path) -> io::Result<Vec<Self>> {
        let logs = disk::names(folder)?.into_iter().filter_map(|name| {
            let rest = name.strip_prefix("session.")?;
            // dsh's first format had no version in its name.
            let (version, extension) =
                rest.strip_prefix('v').and_then(|rest| rest.split_once('.')).unwrap_or(("0", rest));
            let version = version.parse().ok()?;
            let compression = Compression::of_extension(extension)?;
            let filled = folder.join(&name).metadata().is_ok_and(|file| file.len() > 0);
            filled.then(|| Self { folder: folder.to_owned(), version, compression })
        });
        Ok(logs.collect())
    }
}

pub(crate) fn project_name(cwd: &Path) -> String {
    let path = cwd.to_string_lossy();
    let path = path.strip_prefix('/').unwrap_or(&path).replace('/', "-");
    format!("--{}--", escape(&path, NAME_LIMIT - 4))
}

pub(crate) fn session_name(id: &SessionId) -> String {
    match id.as_str() {
        dots @ ("." | "..") => dots.replace('.', "~002E"),
        id => escape(id, NAME_LIMIT),
    }
}

/// Keeps letters, digits and `._-`, and writes other UTF-16 units as `~XXXX`. What would pass `limit`
/// ends in `~~` and a hash of the whole, which no plain escape contains.
fn escape(text: &str, limit: usize) -> String {
    let mut name = String::new();
    for unit in text.encode_utf16().take(limit + 1) {
        match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii_alphanumeric() || b"._-".contains(&byte) => name.push(byte.into()),
            _ => _ = write!(name, "~{unit:04X}"),
        }
    }
    if name.len() > limit {
        name.truncate(limit - 34);
        name = format!("{name}~~{}", hex(&digest(&SHA256, text.as_bytes()).as_ref()[..16]));
    }
    name
}

/// The project folders under `root`.
pub(crate) fn projects(root: &Path) -> io::Result<Vec<PathBuf>> {
    let names = disk::names(root)?.into_iter().filter(|name| name.starts_with("--"));
    Ok(names.map(|name| root.join(name)).collect())
}

/// The folder of every session under `root`.
pub(crate) fn sessions(root: &Path) -> io::Result<Vec<PathBuf>> {
    let mut folders = Vec::new();
    for project in projects(root)? {
        folders.extend(disk::names(&project)?.into_iter().map(|name| project.join(name)));
    }
    Ok(folders)
}

/// The logs of `id` under `root`, in whichever project.
pub(crate) fn find(root: &Path, id: &SessionId) -> io::Result<Vec<LogFile>> {
    let name = session_name(id);
    let mut logs = Vec::new();
    for project in projects(root)?.into_iter().filter(|_| !name.is_empty()) {
        logs.extend(LogFile::all_in(&project.join(&name)).at("search", &project)?);
    }
    Ok(logs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_escaped_as_dsh_does() {
        assert_eq!(project_name(Path::new("/p/a b/é")), "--p-a~0020b-~00E9--");
        assert_eq!(session_name(&"a/b~c".into()), "a~002Fb~007Ec");
        assert_eq!(session_name(&"..".into()), "~002E~002E");
    }

    #[test]
    fn long_ids_get_distinct_names_that_fit() {
        let [one, other] = ["1", "2"].map(|last| session_name(&format!("{}{last}", "é".repeat(500)).into()));
        assert_ne!(one, other);
        assert_eq!(one.len(), NAME_LIMIT);
    }
}
