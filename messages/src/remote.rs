//! Tools that run on another host. The paths of sessions, workspaces and limits are then that
//! host's, so whoever checks or prepares such a path asks [`disk`], and not its own machine.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use derive_new::new;
use tokio::io::{AsyncReadExt, AsyncWrite};
use troupe_kernel::{Ctx, Entry, Error};

use crate::host::Host;
pub use crate::machine::{Disk, Member, UNREACHABLE};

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
