//! Tools that run on another host. The paths of sessions, workspaces and limits are then that
//! host's, so whoever checks or prepares such a path asks [`disk`], and not its own machine.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use derive_new::new;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWrite};
use troupe_kernel::{Ctx, Entry, Error};

use crate::host::Host;

/// The kind of error with which a [`Disk`] says that its host could not be asked.
pub const UNREACHABLE: io::ErrorKind = io::ErrorKind::HostUnreachable;

/// Registered by a provider of `fs` and `subprocess` that works on another host.
#[derive(new)]
#[non_exhaustive]
pub struct Remote {
    /// troupe's home and the default workspace there. Its environment holds `HOME` and nothing else.
    pub host: Arc<Host>,
    /// A private directory there, which the provider removes when it unloads.
    pub temp: PathBuf,
    /// That host's disk.
    pub disk: Arc<dyn Disk>,
}

impl Entry for Remote {
    fn name(&self) -> &str {
        "remote"
    }
}

impl Remote {
    /// The other host, if tools run on one. It waits for a provider that is restarting.
    pub async fn find(ctx: &Ctx) -> Option<Arc<Self>> {
        ctx.await_entries::<Self>().await.iter().next().cloned()
    }

    /// The same, without waiting.
    pub fn current(ctx: &Ctx) -> Option<Arc<Self>> {
        ctx.entries::<Self>().iter().next().cloned()
    }
}

/// The host on which tools run: the other one, or else this one.
pub fn host(ctx: &Ctx) -> Result<Arc<Host>, Error> {
    Remote::current(ctx).map_or_else(|| ctx.service(), |remote| Ok(remote.host.clone()))
}

/// The disk of the host on which tools run.
pub async fn disk(ctx: &Ctx) -> Arc<dyn Disk> {
    Remote::find(ctx).await.map_or_else(|| Arc::new(LocalDisk) as _, |remote| remote.disk.clone())
}

/// What a directory holds under one name, with links followed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, new)]
#[non_exhaustive]
pub struct Member {
    /// Its name in the directory.
    pub name: OsString,
    /// Whether it is a directory itself.
    pub is_directory: bool,
    /// When it last changed, but no earlier than 1970.
    pub modified: SystemTime,
}

/// A disk as the harness itself uses it, outside any sandbox. What a model asks for goes through
/// [`Fs`](crate::fs::Fs).
#[async_trait]
pub trait Disk: Send + Sync {
    /// The absolute path of something that exists, with links resolved.
    async fn canonicalize(&self, path: &Path) -> io::Result<PathBuf>;

    /// Whether anything is at `path`, with links followed.
    async fn exists(&self, path: &Path) -> io::Result<bool>;

    /// A regular file of text that has fewer than `limit` bytes.
    async fn read(&self, path: &Path, limit: u64) -> io::Result<String>;

    /// What a directory holds, in no order.
    async fn list(&self, path: &Path) -> io::Result<Vec<Member>>;

    /// Makes a directory and those above it, with the permissions `mode`, unless they exist.
    async fn make_directory(&self, path: &Path, mode: u32) -> io::Result<()>;

    /// Makes or empties a private file. All that was written is in it once the writer has been shut down.
    async fn create(&self, path: &Path) -> io::Result<Box<dyn AsyncWrite + Send + Unpin>>;

    /// Removes a file or an empty directory.
    async fn remove(&self, path: &Path) -> io::Result<()>;

    /// Removes a directory and all that it holds.
    async fn remove_all(&self, path: &Path) -> io::Result<()>;
}

/// This machine's disk.
#[derive(Debug, Clone, Copy)]
pub struct LocalDisk;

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
        match tokio::fs::symlink_metadata(path).await?.is_dir() {
            true => tokio::fs::remove_dir(path).await,
            false => tokio::fs::remove_file(path).await,
        }
    }

    async fn remove_all(&self, path: &Path) -> io::Result<()> {
        tokio::fs::remove_dir_all(path).await
    }
}
