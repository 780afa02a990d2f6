//! The remote host's files: `fs` for tools, and its disk for the harness.

use std::io;
use std::path::{Path, PathBuf};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use async_trait::async_trait;
use futures::future::{BoxFuture, FutureExt};
use serde::de::DeserializeOwned;
use tokio::io::AsyncWrite;
use troupe_messages::fs::{Access, Change, Changed, Expect, Found, Fs, Listed, Matches, Page, Walk, Window};
use troupe_messages::machine::{Disk, Member};
use troupe_messages::tools::ToolError;

use super::link::{Connection, Link, tool_error};
use crate::channel::{Channel, Writer};
use crate::protocol::{DiskCall, Failure, FsCall, Request};

impl Link {
    async fn fs<T: DeserializeOwned>(&self, access: &Access, call: FsCall) -> Result<T, ToolError> {
        Ok(self.begin(access, call).await?.0)
    }

    /// A cancel is passed on and the answer still awaited, since only the server knows whether it came in time.
    async fn begin<T: DeserializeOwned>(
        &self,
        access: &Access,
        call: FsCall,
    ) -> Result<(T, Arc<Connection>, Channel), ToolError> {
        let connection = access.cancel.run_until_cancelled(self.connection()).await;
        let connection =
            connection.ok_or_else(|| ToolError::new("ABORTED", "tool call aborted"))?.map_err(tool_error)?;
        let request = Request::Fs { cwd: access.cwd.clone(), confinement: access.confinement.clone(), call };
        let mut channel = connection.open(request).await.map_err(tool_error)?;
        let answer = {
            let mut answer = pin!(connection.answer::<Result<T, ToolError>>(&mut channel.reader));
            if let Some(answer) = access.cancel.run_until_cancelled(&mut answer).await {
                answer
            } else {
                channel.writer.end();
                answer.await
            }
        };
        Ok((answer.map_err(tool_error)??, connection, channel))
    }

    async fn disk<T: DeserializeOwned>(&self, call: DiskCall, path: &Path) -> io::Result<T> {
        Ok(self.ask::<Result<T, Failure>>(Request::Disk(call, path.to_owned())).await??)
    }
}

#[async_trait]
impl Fs for Link {
    async fn resolve(&self, access: &Access, path: &Path) -> Result<PathBuf, ToolError> {
        self.fs(access, FsCall::Resolve(path.to_owned())).await
    }

    async fn existing(&self, paths: Vec<PathBuf>) -> Result<Vec<PathBuf>, ToolError> {
        self.ask(Request::Existing(paths)).await.map_err(tool_error)?
    }

    async fn read(&self, access: &Access, path: &Path, window: Window) -> Result<Page, ToolError> {
        self.fs(access, FsCall::Read(path.to_owned(), window)).await
    }

    async fn bytes(&self, access: &Access, path: &Path, limit: usize) -> Result<Vec<u8>, ToolError> {
        let ((), connection, mut channel) = self.begin(access, FsCall::Bytes(path.to_owned(), limit)).await?;
        connection.bytes(&mut channel.reader).await.map_err(tool_error)
    }

    async fn change(&self, access: &Access, path: &Path, change: Change, expect: Expect) -> Result<Changed, ToolError> {
        self.fs(access, FsCall::Change(path.to_owned(), change, expect)).await
    }

    async fn list(&self, access: &Access, walk: Walk) -> Result<Found<Listed>, ToolError> {
        self.fs(access, FsCall::List(walk)).await
    }

    async fn grep(
        &self,
        access: &Access,
        walk: Walk,
        pattern: &str,
        max_line_bytes: usize,
    ) -> Result<Found<Matches>, ToolError> {
        self.fs(access, FsCall::Grep(walk, pattern.to_owned(), max_line_bytes)).await
    }
}

#[async_trait]
impl Disk for Link {
    async fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        self.disk(DiskCall::Canonicalize, path).await
    }

    async fn exists(&self, path: &Path) -> io::Result<bool> {
        self.disk(DiskCall::Exists, path).await
    }

    async fn read(&self, path: &Path, limit: u64) -> io::Result<String> {
        self.disk(DiskCall::Read(limit), path).await
    }

    async fn list(&self, path: &Path) -> io::Result<Vec<Member>> {
        self.disk(DiskCall::List, path).await
    }

    async fn make_directory(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.disk(DiskCall::MakeDirectory(mode), path).await
    }

    async fn create(&self, path: &Path) -> io::Result<Box<dyn AsyncWrite + Send + Unpin>> {
        let connection = self.connection().await?;
        let (created, Channel { writer, mut reader }) =
            connection.ask::<Result<(), Failure>>(Request::Disk(DiskCall::Create, path.to_owned())).await?;
        created?;
        let stored = async move { Ok(connection.answer::<Result<(), Failure>>(&mut reader).await??) };
        Ok(Box::new(Upload { writer, stored: Some(stored.boxed()) }))
    }

    async fn remove(&self, path: &Path) -> io::Result<()> {
        self.disk(DiskCall::Remove, path).await
    }

    async fn remove_all(&self, path: &Path) -> io::Result<()> {
        self.disk(DiskCall::RemoveAll, path).await
    }
}

/// A remote file that is being written. Only shutting it down waits for the server.
struct Upload {
    writer: Writer,
    stored: Option<BoxFuture<'static, io::Result<()>>>,
}

impl AsyncWrite for Upload {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(task, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer.end();
        let stored = ready!(self.stored.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.poll_unpin(task));
        self.stored = None;
        Poll::Ready(stored)
    }
}
