//! The local provider of [`Machine`]. It is no row of a profile, since every runtime has it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use tokio::io::{AsyncReadExt, AsyncWrite};
use troupe_messages::host::Host;
use troupe_messages::machine::{Disk, Machine, Member};

/// The machine that this process runs on.
pub fn local(host: Arc<Host>) -> Machine {
    Machine::new(host, Arc::new(LocalDisk), true)
}

/// This machine's disk.
struct LocalDisk;

#[async_trait]
impl Disk for LocalDisk {
    async fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        tokio::fs::canonicalize(path).await
    }

    async fn exists(&self, path: &Path) -> io::Result<bool> {
        tokio::fs::try_exists(path).await
    }

    async fn read(&self, path: &Path, limit: u64) -> io::Result<String> {
        let about = tokio::fs::metadata(path).await?;
        if !about.is_file() || about.len() >= limit {
            return Err(io::Error::other(format!("it is not a file of fewer than {limit} bytes")));
        }
        let mut text = String::new();
        tokio::fs::File::open(path).await?.take(limit).read_to_string(&mut text).await?;
        Ok(text)
    }

    async fn list(&self, path: &Path) -> io::Result<Vec<Member>> {
        let member = |entry: std::fs::DirEntry| {
            let about = entry.path().metadata().ok()?;
            Some(Member::new(entry.file_name(), about.is_dir(), about.modified().ok()?.max(SystemTime::UNIX_EPOCH)))
        };
        let path = path.to_owned();
        tokio::task::spawn_blocking(move || Ok(path.read_dir()?.flatten().filter_map(member).collect())).await?
    }

    async fn make_directory(&self, path: &Path, mode: u32) -> io::Result<()> {
        tokio::fs::DirBuilder::new().recursive(true).mode(mode).create(path).await
    }

    async fn create(&self, path: &Path) -> io::Result<Box<dyn AsyncWrite + Send + Unpin>> {
        Ok(Box::new(tokio::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path).await?))
    }

    async fn remove(&self, path: &Path) -> io::Result<()> {
        let is_directory = tokio::fs::symlink_metadata(path).await?.is_dir();
        if is_directory { tokio::fs::remove_dir(path).await } else { tokio::fs::remove_file(path).await }
    }

    async fn remove_all(&self, path: &Path) -> io::Result<()> {
        tokio::fs::remove_dir_all(path).await
    }
}
