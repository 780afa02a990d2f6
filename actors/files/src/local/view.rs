//! From the paths that an agent's commands see to those that the harness sees, and back.
//!
//! Commands find private directories mounted over `/tmp` and others. The harness has no such mounts,
//! so it follows a path as the kernel would for them. What comes out is checked like any other path.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

use rustix::io::Errno;
use troupe_messages::fs::{Changed, Found, Listed, Matches, Page, Walk};
use troupe_messages::policy::{Confinement, Redirect};

use super::place;

/// As many as Linux follows.
const MOST_LINKS: usize = 40;

/// Where the absolute `path` really is. If only the machine has it, that one is meant: the user may
/// have pointed the agent to it, and a change must not go to a private copy in silence.
pub(super) fn locate(limits: &Confinement, path: &Path) -> io::Result<PathBuf> {
    if limits.redirects.is_empty() || (limits.locate(path) == path && place::is_direct(path)) {
        return Ok(path.to_owned());
    }
    let seen = follow(limits, path)?;
    let real = limits.locate(&seen);
    if !real.exists() && seen.exists() {
        return Ok(seen);
    }
    // No command may have run yet.
    for redirect in limits.redirects.iter().filter(|redirect| real.starts_with(&redirect.to)) {
        if limits.may_write(&redirect.to) {
            DirBuilder::new().recursive(true).mode(0o700).create(&redirect.to)?;
        }
    }
    Ok(real)
}

/// Moves a walk to its real `root`. A pattern that spells out the agent's name for that moves with it.
pub(super) fn start_at(limits: &Confinement, mut walk: Walk, root: &Path) -> Walk {
    let name = limits.name_of(root);
    let below = walk.glob.as_ref().filter(|_| name != root).and_then(|glob| Path::new(glob).strip_prefix(&name).ok());
    if let Some(below) = below {
        walk.glob = Some(format!("./{}", below.display()));
    }
    walk.root = root.to_owned();
    walk
}

/// The name under which file tools find the real `path`.
pub(super) fn name_of(limits: &Confinement, path: &Path) -> PathBuf {
    let covered = |redirect: &Redirect| {
        let rest = path.strip_prefix(&redirect.from).ok()?;
        redirect.locate(path)?.exists().then(|| redirect.from.join(Redirect::ORIGINAL).join(rest))
    };
    limits.redirects.iter().find_map(covered).unwrap_or_else(|| limits.name_of(path))
}

/// Resolves links and `..` as commands would, even if the end of the path does not exist.
fn follow(limits: &Confinement, path: &Path) -> io::Result<PathBuf> {
    let mut seen = PathBuf::new();
    let mut rest = path.to_owned();
    let mut links = 0;
    loop {
        let mut parts = rest.components();
        let Some(part) = parts.next() else { return Ok(seen) };
        let after = parts.as_path().to_owned();
        match part {
            Component::CurDir => {}
            Component::ParentDir => _ = seen.pop(),
            _ => seen.push(part),
        }
        rest = match limits.locate(&seen).read_link() {
            Ok(_) if links == MOST_LINKS => return Err(Errno::LOOP.into()),
            Ok(target) => {
                links += 1;
                seen.pop();
                target.join(after)
            }
            Err(_) => after,
        };
    }
}

/// A result that names files.
pub(super) trait Named {
    /// Gives each file the name by which the agent knows it.
    fn rename(&mut self, _name_of: impl Fn(&Path) -> PathBuf) {}
}

impl Named for Vec<u8> {}

impl Named for PathBuf {
    fn rename(&mut self, name_of: impl Fn(&Path) -> PathBuf) {
        *self = name_of(self);
    }
}

impl Named for Page {
    fn rename(&mut self, name_of: impl Fn(&Path) -> PathBuf) {
        self.observed.path = name_of(self.observed.path.as_ref()).to_string_lossy().into_owned();
    }
}

impl Named for Changed {
    fn rename(&mut self, name_of: impl Fn(&Path) -> PathBuf) {
        self.observed.path = name_of(self.observed.path.as_ref()).to_string_lossy().into_owned();
    }
}

impl Named for Found<Listed> {
    fn rename(&mut self, name_of: impl Fn(&Path) -> PathBuf) {
        self.items.iter_mut().for_each(|item| item.path = name_of(&item.path));
    }
}

impl Named for Found<Matches> {
    fn rename(&mut self, name_of: impl Fn(&Path) -> PathBuf) {
        self.items.iter_mut().for_each(|item| item.path = name_of(&item.path));
    }
}
