//! Serving this host's files.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio_util::sync::CancellationToken;
use troupe_messages::fs::{Access, Fs};
use troupe_messages::machine::Disk;
use troupe_messages::policy::Confinement;

use crate::channel::{Channel, Writer, answer, hang_up, send_bytes};
use crate::protocol::{DiskCall, Failure, FsCall};

/// A call that is cancelled is still answered, since a change may have been made all the same.
pub(super) async fn fs(
    fs: &dyn Fs,
    cwd: PathBuf,
    confinement: Confinement,
    call: FsCall,
    Channel { writer, reader }: &mut Channel,
) -> io::Result<()> {
    let access = Access::new(cwd, confinement, CancellationToken::new());
    let cancelling = async {
        hang_up(reader).await;
        access.cancel.cancel();
        std::future::pending().await
    };
    tokio::select! {
        answered = run(fs, &access, call, writer) => answered,
        never = cancelling => never,
    }
}

async fn run(fs: &dyn Fs, access: &Access, call: FsCall, writer: &mut Writer) -> io::Result<()> {
    // One odd name or date must not fail a whole search.
    let as_text = |path: &mut PathBuf| *path = path.to_string_lossy().into_owned().into();
    match call {
        FsCall::Resolve(path) => answer(writer, fs.resolve(access, &path).await).await,
        FsCall::Read(path, window) => answer(writer, fs.read(access, &path, window).await).await,
        FsCall::Change(path, change, expect) => answer(writer, fs.change(access, &path, change, expect).await).await,
        FsCall::Bytes(path, limit) => {
            let bytes = fs.bytes(access, &path, limit).await;
            answer(writer, bytes.as_ref().map(drop)).await?;
            send_bytes(writer, &bytes.unwrap_or_default()).await
        }
        FsCall::List(walk) => {
            let mut found = fs.list(access, walk).await;
            for entry in found.iter_mut().flat_map(|found| &mut found.items) {
                as_text(&mut entry.path);
                entry.modified = entry.modified.max(SystemTime::UNIX_EPOCH);
            }
            answer(writer, found).await
        }
        FsCall::Grep(walk, pattern, max_line_bytes) => {
            let mut found = fs.grep(access, walk, &pattern, max_line_bytes).await;
            found.iter_mut().flat_map(|found| &mut found.items).for_each(|matches| as_text(&mut matches.path));
            answer(writer, found).await
        }
    }
}

pub(super) async fn disk(
    disk: &dyn Disk,
    call: DiskCall,
    path: &Path,
    Channel { writer, reader }: &mut Channel,
) -> io::Result<()> {
    match call {
        DiskCall::Canonicalize => tell(writer, disk.canonicalize(path).await).await,
        DiskCall::Exists => tell(writer, disk.exists(path).await).await,
        DiskCall::Read(limit) => tell(writer, disk.read(path, limit).await).await,
        DiskCall::List => tell(writer, disk.list(path).await).await,
        DiskCall::MakeDirectory(mode) => tell(writer, disk.make_directory(path, mode).await).await,
        DiskCall::Remove => tell(writer, disk.remove(path).await).await,
        DiskCall::RemoveAll => tell(writer, disk.remove_all(path).await).await,
        DiskCall::Create => {
            let stored = async {
                let mut file = disk.create(path).await?;
                tell(writer, Ok(())).await?;
                tokio::io::copy_buf(reader, &mut file).await?;
                file.shutdown().await
            };
            let stored = stored.await;
            tell(writer, stored).await
        }
    }
}

async fn tell(writer: &mut Writer, outcome: io::Result<impl Serialize>) -> io::Result<()> {
    answer(writer, outcome.map_err(Failure::from)).await
}
