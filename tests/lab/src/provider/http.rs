//! Just enough HTTP/1.1 to misbehave on purpose, which a web framework will not do.

use std::io;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

pub(super) struct Received {
    pub(super) path: String,
    pub(super) headers: Vec<(String, String)>,
    pub(super) body: Vec<u8>,
}

pub(super) struct Connection(BufReader<TcpStream>);

impl Connection {
    pub(super) fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        // Small, because ten thousand may be open. Bodies are read around the buffer.
        Ok(Self(BufReader::with_capacity(1024, socket)))
    }

    pub(super) async fn receive(&mut self) -> io::Result<Received> {
        let path = self.line().await?.split(' ').nth(1).unwrap_or_default().to_owned();
        let mut headers = Vec::new();
        while let Some((name, value)) = self.line().await?.split_once(':') {
            headers.push((name.to_ascii_lowercase(), value.trim().to_owned()));
        }
        let header = |name: &str| headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str());
        let mut body = Vec::new();
        if header("transfer-encoding") == Some("chunked") {
            loop {
                let size = usize::from_str_radix(&self.line().await?, 16).map_err(io::Error::other)?;
                self.read_more(&mut body, size).await?;
                self.line().await?;
                if size == 0 {
                    break;
                }
            }
        } else if let Some(length) = header("content-length") {
            self.read_more(&mut body, length.parse().map_err(io::Error::other)?).await?;
        }
        Ok(Received { path, headers, body })
    }

    pub(super) async fn refuse(&mut self, status: u16, headers: &[(String, String)], body: &str) -> io::Result<()> {
        let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let length = body.len();
        let head = format!("HTTP/1.1 {status} Refused\r\ncontent-type: application/json\r\ncontent-length: {length}");
        self.send(&[&head, "\r\n", &headers, "\r\n", body]).await
    }

    /// Sends `parts` in one write.
    pub(super) async fn send(&mut self, parts: &[&str]) -> io::Result<()> {
        self.0.write_all(parts.concat().as_bytes()).await
    }

    /// Returns when the client closes its end. It sends nothing while it awaits a response.
    pub(super) async fn hung_up(&mut self) {
        let _ = self.0.fill_buf().await;
    }

    /// Makes the drop of this connection a reset.
    pub(super) fn arm_reset(&self) -> io::Result<()> {
        self.0.get_ref().set_zero_linger()
    }

    async fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        if self.0.read_line(&mut line).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        line.truncate(line.trim_end().len());
        Ok(line)
    }

    async fn read_more(&mut self, body: &mut Vec<u8>, size: usize) -> io::Result<()> {
        let start = body.len();
        body.resize(start + size, 0);
        self.0.read_exact(&mut body[start..]).await.map(drop)
    }
}

pub(super) const STREAM_HEAD: &str =
    "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n";
pub(super) const STREAM_END: &str = "0\r\n\r\n";

pub(super) fn chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}
