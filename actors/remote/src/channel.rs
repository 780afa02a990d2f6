//! One HTTP/2 stream as a pair of byte streams, and the messages that they carry.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use h2::{Ping, PingPong, RecvStream, SendStream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tokio_util::io::StreamReader;

/// How much may be under way on one channel. Its writer then waits for its reader, and nobody else does.
pub(crate) const WINDOW: u32 = 256 << 10;
/// The most that HTTP/2 allows for all channels together, so that stalled ones take nothing from the others.
pub(crate) const LINK_WINDOW: u32 = i32::MAX.unsigned_abs();
/// The largest message: twice the most that a collected program may print.
const MAX_MESSAGE: usize = 128 << 20;

pub(crate) type Reader = StreamReader<BoxStream<'static, io::Result<Bytes>>, Bytes>;

pub(crate) struct Channel {
    pub(crate) writer: Writer,
    pub(crate) reader: Reader,
}

/// Reads a stream, and lets its writer go on as far as it has read.
pub(crate) fn reader(mut incoming: RecvStream) -> Reader {
    let next = move |task: &mut Context<'_>| {
        let chunk = ready!(incoming.poll_data(task));
        let taken = |chunk: Bytes| incoming.flow_control().release_capacity(chunk.len()).map(|()| chunk);
        Poll::Ready(chunk.map(|chunk| chunk.and_then(taken).map_err(io::Error::other)))
    };
    StreamReader::new(stream::poll_fn(next).fuse().boxed())
}

/// Dropping it ends the stream, like closing a pipe.
pub(crate) struct Writer(pub(crate) SendStream<Bytes>);

impl Writer {
    pub(crate) fn end(&mut self) {
        // It fails only if the stream has ended already.
        let _ = self.0.send_data(Bytes::new(), true);
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.end();
    }
}

impl AsyncWrite for Writer {
    fn poll_write(mut self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        self.0.reserve_capacity(bytes.len().min(WINDOW as usize));
        while self.0.capacity() == 0 {
            ready!(self.0.poll_capacity(task)).ok_or(io::ErrorKind::BrokenPipe)?.map_err(io::Error::other)?;
        }
        let part = &bytes[..self.0.capacity().min(bytes.len())];
        self.0.send_data(Bytes::copy_from_slice(part), false).map_err(io::Error::other)?;
        Poll::Ready(Ok(part.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.end();
        Poll::Ready(Ok(()))
    }
}

fn within_limit(length: usize) -> io::Result<u32> {
    let too_large =
        || io::Error::other(format!("{length} bytes are more than the {} MiB of one message", MAX_MESSAGE >> 20));
    u32::try_from(length).ok().filter(|_| length <= MAX_MESSAGE).ok_or_else(too_large)
}

/// A message as JSON. It fails for one that is too large, or holds a path that is not UTF-8.
pub(crate) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    within_limit(json.len()).map(|_| json)
}

/// Sends bytes, after their number.
pub(crate) async fn send_bytes(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    writer.write_all(&within_limit(bytes.len())?.to_be_bytes()).await?;
    writer.write_all(bytes).await?;
    writer.flush().await
}

pub(crate) async fn receive_bytes(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = within_limit(reader.read_u32().await? as usize)?;
    let mut bytes = vec![0; length as usize];
    reader.read_exact(&mut bytes).await?;
    Ok(bytes)
}

pub(crate) async fn send(writer: &mut (impl AsyncWrite + Unpin), message: impl Serialize) -> io::Result<()> {
    send_bytes(writer, &encode(&message)?).await
}

/// Dropping the future may leave `reader` in the middle of a message.
pub(crate) async fn receive<T: DeserializeOwned>(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    Ok(serde_json::from_slice(&receive_bytes(reader).await?)?)
}

/// Sends `Ok(outcome)`, or else `Err` with the reason why it cannot be sent.
pub(crate) async fn answer(writer: &mut Writer, outcome: impl Serialize) -> io::Result<()> {
    let json = encode(&Ok::<_, ()>(outcome)).or_else(|error| encode(&Err::<(), _>(error.to_string())))?;
    send_bytes(writer, &json).await
}

/// Completes when the other end has ended its half, or the link is lost.
pub(crate) async fn hang_up(reader: &mut Reader) {
    let _ = tokio::io::copy_buf(reader, &mut tokio::io::sink()).await;
}

/// Completes when the other end has not answered for `ping_timeout`. A cut cable closes no pipe.
pub(crate) async fn silence(pings: Option<PingPong>, ping_timeout: Duration) {
    if let Some(mut pings) = pings {
        loop {
            sleep(ping_timeout / 4).await;
            match timeout(ping_timeout, pings.ping(Ping::opaque())).await {
                Ok(Ok(_)) => {}
                Ok(Err(_)) => break,
                Err(_) => return,
            }
        }
    }
    // The connection has failed, and tells why itself.
    std::future::pending().await
}
