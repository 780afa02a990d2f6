//! Listing and searching trees, with ripgrep's libraries.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, UNIX_EPOCH};

use globset::GlobBuilder;
use grep_regex::RegexMatcherBuilder;
use grep_searcher::{BinaryDetection, SearcherBuilder, sinks};
use ignore::{DirEntry, WalkBuilder};
use rustix::fs::AtFlags;
use troupe_messages::fs::{Access, Found, Line, Listed, Matches, Walk};

use super::place;
use super::problem::Problem;

const VERSION_CONTROL: [&str; 6] = [".git", ".svn", ".hg", ".bzr", ".jj", ".sl"];
/// A file with a longer line is counted as unreadable.
const LONGEST_LINE: usize = 64 << 20;
const LARGEST_IGNORE_FILE: u64 = 16 << 20;

pub(super) fn list(access: &Access, walk: &Walk) -> Result<Found<Listed>, Problem> {
    visit(access, walk, |entry, shown, room| {
        let is_directory = is_directory(entry);
        if entry.depth() == 0 && is_directory {
            return Ok(None);
        }
        // The walk goes by name, so this also proves that no swapped link has led it astray.
        let (directory, name) = place::open_parent(entry.path(), |_| false)?;
        let stat = rustix::fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let age = Duration::new(stat.st_mtime.try_into().unwrap_or(0), stat.st_mtime_nsec.try_into().unwrap_or(0));
        *room = room.saturating_sub(shown.as_os_str().len() + 1);
        Ok(Some(Listed::new(shown, is_directory, UNIX_EPOCH.checked_add(age).unwrap_or(UNIX_EPOCH))))
    })
}

pub(super) fn grep(access: &Access, walk: &Walk, pattern: &str, max_line: usize) -> Result<Found<Matches>, Problem> {
    let matcher = RegexMatcherBuilder::new().multi_line(true).crlf(true).line_terminator(Some(b'\n')).build(pattern);
    let matcher = matcher.map_err(|error| Problem::Pattern(error.to_string()))?;
    let mut searcher = SearcherBuilder::new().heap_limit(Some(LONGEST_LINE)).build();
    visit(access, walk, |entry, shown, room| {
        if !entry.file_type().is_some_and(|kind| kind.is_file()) {
            return Ok(None);
        }
        let file = place::open_resolved(entry.path())?;
        place::regular(&file)?;
        let named = entry.depth() == 0;
        searcher.set_binary_detection(if named { BinaryDetection::none() } else { BinaryDetection::quit(0) });
        let mut lines = Vec::new();
        let keep = sinks::Lossy(|number, line: &str| {
            let line = line.trim_end_matches(['\r', '\n']);
            let kept = &line[..line.floor_char_boundary(max_line)];
            lines.push(Line::new(number as usize, kept.to_owned(), kept.len() < line.len()));
            *room = room.saturating_sub(kept.len() + size_of::<Line>());
            Ok(*room > 0)
        });
        searcher.search_reader(&matcher, UntilCancelled(file, access), keep)?;
        Ok((!lines.is_empty()).then(|| Matches::new(shown, lines)))
    })
}

/// Ends the search of one huge file early.
struct UntilCancelled<'a>(std::fs::File, &'a Access);

impl std::io::Read for UntilCancelled<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        if self.1.cancel.is_cancelled() { Ok(0) } else { self.0.read(buffer) }
    }
}

/// Gives `examine` each entry that the walk selects, its path as it is to be shown, and the bytes
/// that results may still take.
fn visit<T>(
    access: &Access,
    walk: &Walk,
    mut examine: impl FnMut(&DirEntry, PathBuf, &mut usize) -> Result<Option<T>, Problem>,
) -> Result<Found<T>, Problem> {
    let (cwd, root) = (place::resolve(&access.cwd)?, place::resolve(&access.cwd.join(&walk.root))?);
    place::check_read(&access.confinement, &root)?;
    root.metadata()?;
    let glob = walk.glob.as_deref().map(|glob| {
        let matcher = GlobBuilder::new(glob.trim_start_matches("./")).literal_separator(true).build();
        matcher.map(|matcher| (matcher.compile_matcher(), glob.contains('/')))
    });
    let glob = glob.transpose().map_err(|error| Problem::Pattern(error.to_string()))?;
    let selected = |entry: &DirEntry| match &glob {
        None => true,
        Some((glob, false)) => glob.is_match(entry.file_name()),
        // Models write such a pattern from any of these places.
        Some((glob, true)) => [&root, &cwd, Path::new("")]
            .into_iter()
            .any(|base| entry.path().strip_prefix(base).is_ok_and(|relative| glob.is_match(relative))),
    };

    let (confinement, passed_over) = (access.confinement.clone(), Arc::new(AtomicUsize::new(0)));
    let (ignoring, count) = (!walk.ignored && root.ancestors().all(has_plain_ignore_files), passed_over.clone());
    let mut builder = WalkBuilder::new(&root);
    // The user's global excludes would be found through the process's environment.
    builder.standard_filters(ignoring).git_global(false).hidden(!walk.ignored);
    builder.max_depth(walk.max_depth).sort_by_file_name(Ord::cmp).filter_entry(move |entry| {
        let allowed = !VERSION_CONTROL.iter().any(|name| entry.file_name() == *name)
            && place::check_read(&confinement, entry.path()).is_ok();
        let trapped = allowed && ignoring && is_directory(entry) && !has_plain_ignore_files(entry.path());
        count.fetch_add(usize::from(trapped), Ordering::Relaxed);
        allowed && !trapped
    });

    let (mut found, mut room) = (Found::new(Vec::new(), 0), walk.max_bytes);
    for entry in builder.build() {
        match entry {
            Ok(entry) if selected(&entry) => {
                let shown = entry.path().strip_prefix(&cwd).unwrap_or(entry.path()).to_owned();
                match examine(&entry, shown, &mut room) {
                    Ok(item) => found.items.extend(item),
                    Err(_) => found.unreadable += 1,
                }
            }
            Ok(_) => {}
            // Anything else is a bad line in an ignore file, which git passes over too.
            Err(error) => found.unreadable += usize::from(error.is_io()),
        }
        if access.cancel.is_cancelled() {
            return Err(Problem::Cancelled);
        }
        if room == 0 {
            return Err(Problem::TooMany(walk.max_bytes));
        }
    }
    found.unreadable += passed_over.load(Ordering::Relaxed);
    Ok(found)
}

fn is_directory(entry: &DirEntry) -> bool {
    entry.file_type().is_some_and(|kind| kind.is_dir())
}

/// The walker reads these whole and cannot be cancelled meanwhile, so a FIFO or a device would never let go.
fn has_plain_ignore_files(directory: &Path) -> bool {
    let mut files =
        [".gitignore", ".ignore", ".git/info/exclude"].iter().flat_map(|name| directory.join(name).metadata());
    files.all(|file| file.is_dir() || (file.is_file() && file.len() <= LARGEST_IGNORE_FILE))
}
