//! The path that a model most likely meant, when the one that it wrote is not there.

use std::path::{Path, PathBuf};
use std::time::Duration;

use troupe_messages::fs::{Access, Fs, Listed, Walk};
use troupe_messages::tools::ToolError;

use crate::lookalike;

/// A hint is not worth a longer wait.
const TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_LISTING: usize = 4 << 20;
/// How many of a path's last parts may be wrong.
const MOST_WRONG_PARTS: usize = 8;
const MOST_SAME_NAMED: usize = 3;

/// Adds the nearest existing path to an error that may be due to a missing `path`.
pub(super) async fn suggest(fs: &dyn Fs, access: &Access, path: &Path, mut error: ToolError) -> ToolError {
    if matches!(error.code.as_str(), "FS_NOT_FOUND" | "SEARCH_FAILED")
        && let Ok(Some(hint)) = tokio::time::timeout(TIMEOUT, Box::pin(hint(fs, access, path))).await
    {
        error.message += &hint;
    }
    error
}

async fn hint(fs: &dyn Fs, access: &Access, given: &Path) -> Option<String> {
    let wanted = access.cwd.join(given);
    let respelt = respell(fs, access, &wanted).await;
    if respelt.as_ref() == Some(&wanted) {
        return None;
    }
    if given.to_string_lossy().contains('*') {
        return Some(". A path is taken as it stands, so it cannot hold a glob".to_owned());
    }
    let respelt = respelt.map(|path| path.strip_prefix(&access.cwd).map_or(path.clone(), Path::to_owned));
    let same_named = same_named(fs, access, given).await.unwrap_or_default();
    let others = same_named.into_iter().filter(|path| Some(path) != respelt.as_ref()).take(MOST_SAME_NAMED);
    let paths: Vec<_> = respelt.iter().cloned().chain(others).map(|path| spelt_out(&path)).collect();
    (!paths.is_empty()).then(|| format!(". Did you mean {}?", paths.join(" or ")))
}

/// Goes down from the last directory that exists, and takes the nearest name at each level.
async fn respell(fs: &dyn Fs, access: &Access, wanted: &Path) -> Option<PathBuf> {
    for directory in wanted.ancestors().skip(1).take(MOST_WRONG_PARTS) {
        if entries(fs, access, directory).await.is_none() {
            continue;
        }
        let mut path = directory.to_owned();
        for part in wanted.strip_prefix(directory).ok()? {
            let entries = entries(fs, access, &path).await?;
            let names = entries.iter().filter_map(|entry| entry.path.file_name()?.to_str());
            path.push(nearest(part.to_str()?, names)?);
        }
        return Some(path);
    }
    None
}

async fn entries(fs: &dyn Fs, access: &Access, directory: &Path) -> Option<Vec<Listed>> {
    let mut walk = Walk::new(directory, LONGEST_LISTING);
    walk.max_depth = Some(1);
    walk.ignored = true;
    Some(fs.list(access, walk).await.ok()?.items)
}

/// The project's files and folders of the same name, those that share the most of the path first.
async fn same_named(fs: &dyn Fs, access: &Access, given: &Path) -> Option<Vec<PathBuf>> {
    let mut walk = Walk::new("", LONGEST_LISTING);
    walk.glob = Some(globset::escape(given.file_name()?.to_str()?));
    let mut paths: Vec<_> = fs.list(access, walk).await.ok()?.items.into_iter().map(|entry| entry.path).collect();
    let shared_end = |path: &Path| path.iter().rev().zip(given.iter().rev()).take_while(|(a, b)| a == b).count();
    paths.sort_by_key(|path| std::cmp::Reverse(shared_end(path)));
    Some(paths)
}

fn nearest<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |name: &str| lookalike::plain(name).to_lowercase();
    let plain_wanted = plain(wanted);
    let likeness = |name: &str| match plain(name) {
        _ if name == wanted => 2.0,
        name if name.rsplit_once('.').is_some_and(|(stem, _)| stem == plain_wanted) => 0.9,
        name => strsim::normalized_damerau_levenshtein(&name, &plain_wanted),
    };
    let (score, name) = names.map(|name| (likeness(name), name)).max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score >= 0.7).then_some(name)
}

/// In quotes. A model cannot copy a character that it does not see, so such a name is also given as JSON.
fn spelt_out(path: &Path) -> String {
    let path = path.to_string_lossy();
    match lookalike::escaped(&path) {
        escaped if escaped == path => format!("\"{path}\""),
        escaped => format!("\"{path}\" (in JSON, \"{escaped}\")"),
    }
}
