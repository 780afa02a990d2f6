//! Putting new content in a file's place, so that a reader or a crash sees the old or the new.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{File, TryLockError};
use std::io::{self, Seek, Write};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Gid, Mode, OFlags, RenameFlags, Stat, Uid, XattrFlags};
use rustix::io::Errno;
use tokio_util::sync::CancellationToken;
use troupe_messages::ids::CallId;

use super::place;
use super::problem::Problem;

const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

/// A name in an open directory.
pub(super) struct Slot<'a> {
    pub(super) directory: OwnedFd,
    pub(super) name: &'a OsStr,
}

/// A file that no other agent, in this process or another, can change until it is dropped.
pub(super) struct Locked {
    pub(super) file: File,
    pub(super) stat: Stat,
}

impl Slot<'_> {
    /// Opens and locks the file, if there is one.
    pub(super) fn lock(&self, cancel: &CancellationToken) -> Result<Option<Locked>, Problem> {
        let deadline = Instant::now() + LOCK_TIMEOUT;
        while Instant::now() < deadline {
            if cancel.is_cancelled() {
                return Err(Problem::Cancelled);
            }
            // For writing, so that a file that its owner made read-only is refused.
            let file = match place::open_in(&self.directory, self.name, OFlags::RDWR) {
                Err(Problem::NotFound) => return Ok(None),
                opened => opened?,
            };
            let stat = place::regular(&file)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
                Err(TryLockError::Error(error)) => return Err(error.into()),
                // The last holder may have renamed a new file into this place since we opened it.
                Ok(()) => match rustix::fs::statat(&self.directory, self.name, AtFlags::SYMLINK_NOFOLLOW) {
                    Ok(now) if (now.st_dev, now.st_ino) == (stat.st_dev, stat.st_ino) => {
                        return Ok(Some(Locked { file, stat }));
                    }
                    _ => {}
                },
            }
        }
        Err(Problem::Locked)
    }

    /// Makes the file, unless somebody else has meanwhile.
    pub(super) fn create(&self, content: &[impl AsRef<[u8]>]) -> Result<(), Problem> {
        let staged = self.stage(Mode::from(0o666), content, |_| {})?;
        let directory = &self.directory;
        let placed =
            match rustix::fs::renameat_with(directory, &staged.name, directory, self.name, RenameFlags::NOREPLACE) {
                // NFS and some FUSE file systems lack that flag.
                Err(Errno::INVAL | Errno::NOSYS) => self
                    .create_new(self.name, Mode::from(0o600))
                    .and_then(|_| rustix::fs::renameat(directory, &staged.name, directory, self.name)),
                placed => placed,
            };
        placed.map_err(|errno| if errno == Errno::EXIST { Problem::NotObserved } else { errno.into() })?;
        self.sync_directory();
        Ok(())
    }

    /// Gives the file new content.
    pub(super) fn replace(&self, mut old: Locked, content: &[impl AsRef<[u8]>]) -> Result<(), Problem> {
        let mut alike = false;
        let set_metadata = |new: &File| alike = old.stat.st_nlink == 1 && copy_metadata(&old.file, new).is_ok();
        let mut staged = self.stage(Mode::from(0o600), content, set_metadata)?;
        if alike && rustix::fs::renameat(&self.directory, &staged.name, &self.directory, self.name).is_ok() {
            self.sync_directory();
            return Ok(());
        }
        // A new file would break a hard link, lose an owner or an attribute, or cannot cover a mount
        // point. Overwriting is not atomic, so the staged copy stays until it has succeeded.
        overwrite(&mut old.file, content).map_err(|error| {
            staged.keep = true;
            Problem::Io(io::Error::other(format!("{error}; the whole new content is beside it in {}", staged.name)))
        })
    }

    /// Writes and syncs a new file beside this one. `set_metadata` gives it its metadata.
    fn stage(
        &self,
        mode: Mode,
        content: &[impl AsRef<[u8]>],
        mut set_metadata: impl FnMut(&File),
    ) -> Result<Staged<'_>, Problem> {
        let directory = &self.directory;
        let staged = Staged { directory, name: format!(".troupe-{}.tmp", CallId::random()), keep: false };
        let mut fill = |mut file: &File| {
            content.iter().try_for_each(|part| file.write_all(part.as_ref()))?;
            set_metadata(file);
            file.sync_all()
        };
        // Where the file system allows, it has no name until it is whole, so a kill leaves nothing behind.
        #[cfg(target_os = "linux")]
        if let Ok(nameless) =
            rustix::fs::openat(directory, ".", OFlags::WRONLY | OFlags::TMPFILE | OFlags::CLOEXEC, mode)
        {
            let handle = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&nameless));
            let file = File::from(nameless);
            fill(&file)?;
            if rustix::fs::linkat(rustix::fs::CWD, handle, directory, &staged.name, AtFlags::SYMLINK_FOLLOW).is_ok() {
                return Ok(staged);
            }
        }
        fill(&self.create_new(staged.name.as_ref(), mode)?)?;
        Ok(staged)
    }

    fn create_new(&self, name: &OsStr, mode: Mode) -> Result<File, Errno> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        rustix::fs::openat(&self.directory, name, flags, mode).map(File::from)
    }

    /// The change has been made by now, so a failure here must not report that it was not.
    fn sync_directory(&self) {
        let directory = place::open_in(&self.directory, ".".as_ref(), OFlags::RDONLY);
        if let Err(problem) = directory.and_then(|directory| Ok(directory.sync_all()?)) {
            tracing::warn!("the change to {} may not survive a power cut: {problem}", self.name.display());
        }
    }
}

/// New content under a temporary name, which is removed on drop.
struct Staged<'a> {
    directory: &'a OwnedFd,
    name: String,
    keep: bool,
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if !self.keep {
            let _gone_if_renamed = rustix::fs::unlinkat(self.directory, &self.name, AtFlags::empty());
        }
    }
}

fn overwrite(file: &mut File, content: &[impl AsRef<[u8]>]) -> io::Result<()> {
    file.rewind()?;
    content.iter().try_for_each(|part| file.write_all(part.as_ref()))?;
    let length = file.stream_position()?;
    file.set_len(length)?;
    file.sync_all()
}

/// The owner goes first, as changing it clears set-id bits and capabilities.
fn copy_metadata(from: &File, to: &File) -> Result<(), Errno> {
    let old = rustix::fs::fstat(from)?;
    let new = rustix::fs::fstat(to)?;
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid) {
        rustix::fs::fchown(to, Some(Uid::from_raw(old.st_uid)), Some(Gid::from_raw(old.st_gid)))?;
    }
    // The new file may have some already, such as its directory's default ACL.
    let wanted = attributes(from)?;
    let inherited = attributes(to)?;
    for name in inherited.keys().filter(|name| !wanted.contains_key(*name)) {
        rustix::fs::fremovexattr(to, &name[..])?;
    }
    for (name, value) in wanted.iter().filter(|(name, value)| inherited.get(*name) != Some(value)) {
        rustix::fs::fsetxattr(to, &name[..], value, XattrFlags::empty())?;
    }
    rustix::fs::fchmod(to, Mode::from_raw_mode(old.st_mode))
}

/// A file's extended attributes, which include its ACL.
fn attributes(file: &File) -> Result<BTreeMap<Vec<u8>, Vec<u8>>, Errno> {
    // Linux allows no longer list or value.
    let mut buffer = vec![0; 1 << 16];
    let length = match rustix::fs::flistxattr(file, &mut buffer[..]) {
        Err(Errno::NOTSUP) => 0,
        listed => listed?,
    };
    let names = buffer[..length].to_vec();
    let with_value = |name: &[u8]| {
        let length = rustix::fs::fgetxattr(file, name, &mut buffer[..])?;
        Ok((name.to_vec(), buffer[..length].to_vec()))
    };
    names.split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(with_value).collect()
}
