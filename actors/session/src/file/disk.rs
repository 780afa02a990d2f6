//! Blocking file operations that name their path when they fail, and wait when descriptors run out.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

const DESCRIPTOR_DEADLINE: Duration = Duration::from_secs(300);

pub(crate) trait Context<T> {
    /// Says what could not be done to which path.
    fn at(self, verb: &str, path: &Path) -> io::Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn at(self, verb: &str, path: &Path) -> Self {
        self.map_err(|error| io::Error::new(error.kind(), format!("cannot {verb} {}: {error}", path.display())))
    }
}

/// Repeats `open` while the process or the system has no descriptor to spare.
fn await_descriptor<T>(mut open: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut since = None;
    loop {
        match open() {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
                let waited = since.get_or_insert_with(Instant::now).elapsed();
                if waited > DESCRIPTOR_DEADLINE {
                    return Err(error);
                }
                std::thread::sleep(waited.clamp(Duration::from_millis(1), Duration::from_millis(50)));
            }
            outcome => return outcome,
        }
    }
}

/// Opens `path`. A file that this creates is private.
pub(crate) fn open(path: &Path, options: &mut OpenOptions) -> io::Result<File> {
    await_descriptor(|| options.mode(0o600).open(path)).at("open", path)
}

/// The first `limit` bytes of a file.
pub(crate) fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = open(path, File::options().read(true))?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(file.metadata()?.len().min(limit).try_into().unwrap_or(0))?;
    file.take(limit).read_to_end(&mut bytes).at("read", path)?;
    Ok(bytes)
}

/// The names in a folder; none if it is not there.
pub(crate) fn names(folder: &Path) -> io::Result<Vec<String>> {
    match await_descriptor(|| fs::read_dir(folder)) {
        Ok(entries) => entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect(),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(Vec::new()),
        Err(error) => Err(error).at("list", folder),
    }
}

pub(crate) fn make_folders(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).at("create", folder)
}

/// Makes a file's content, or a folder's entries, durable.
pub(crate) fn sync(path: &Path) -> io::Result<()> {
    match open(path, File::options().read(true))?.sync_all() {
        // Some file systems cannot sync a folder.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        outcome => outcome.at("sync", path),
    }
}

/// Starts writing a file out without waiting. It is only a hint: the sync that follows reports any error.
#[expect(unsafe_code, reason = "a system call that neither std nor rustix offers")]
pub(crate) fn start_sync(file: &File) {
    // SAFETY: the descriptor is open, and no memory is passed.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Gives `path` this content, durably, and so that a crash leaves either the old or the new.
pub(crate) fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("tmp");
    let mut file = open(&draft, File::options().write(true).create(true).truncate(true))?;
    if let Err(error) = file.write_all(bytes).and_then(|()| file.sync_data()).and_then(|()| fs::rename(&draft, path)) {
        let _ = fs::remove_file(&draft);
        return Err(error).at("write", path);
    }
    drop(file);
    path.parent().map_or(Ok(()), sync)
}

/// Gives a file a second name; or a copy, where the file system has no hard links.
pub(crate) fn share(from: &Path, to: &Path) -> io::Result<()> {
    share_by(from, to, |from, to| fs::hard_link(from, to))
}

fn share_by(from: &Path, to: &Path, link: impl FnOnce(&Path, &Path) -> io::Result<()>) -> io::Result<()> {
    if link(from, to).is_err() {
        let mut copy = open(to, File::options().write(true).create_new(true))?;
        io::copy(&mut open(from, File::options().read(true))?, &mut copy).at("write", to)?;
    }
    sync(to)
}

pub(crate) fn remove_folder(folder: &Path) -> io::Result<()> {
    await_descriptor(|| fs::remove_dir_all(folder)).at("remove", folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_hard_links_a_file_is_copied_and_never_over_another() {
        let folder = tempfile::tempdir().unwrap();
        let [from, to] = ["from", "to"].map(|name| folder.path().join(name));
        let unsupported = |_: &Path, _: &Path| Err(ErrorKind::Unsupported.into());
        fs::write(&from, "prefix").unwrap();
        share_by(&from, &to, unsupported).unwrap();
        assert_eq!(fs::read(&to).unwrap(), b"prefix");
        assert_eq!(share_by(&from, &to, unsupported).unwrap_err().kind(), ErrorKind::AlreadyExists);
    }

    #[test]
    fn running_out_of_descriptors_is_waited_out() {
        let mut outcomes = vec![Ok("open"), Err(libc::ENFILE), Err(libc::EMFILE)];
        assert_eq!(await_descriptor(|| outcomes.pop().unwrap().map_err(io::Error::from_raw_os_error)).unwrap(), "open");
    }
}
