//! The end of what a program has printed, to quote when it fails.

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::watch;

const KEPT_BYTES: usize = 2048;

/// The last lines of a stream, such as a server's standard error.
#[derive(Clone)]
pub struct Tail(watch::Receiver<Vec<u8>>);

impl Tail {
    /// Gives the tail, and the work that reads `stream` to its end. Run that, or the program's pipe fills up.
    pub fn of(mut stream: impl AsyncRead + Unpin) -> (Self, impl Future<Output = ()>) {
        let (publish, tail) = watch::channel(Vec::new());
        let reading = async move {
            let mut kept = Vec::new();
            while let Ok(1..) = (&mut stream).take(KEPT_BYTES as u64).read_buf(&mut kept).await {
                kept.drain(..kept.len().saturating_sub(KEPT_BYTES));
                publish.send_replace(kept.clone());
            }
        };
        (Self(tail), reading)
    }

    /// What has been read so far.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.borrow()).trim().to_owned()
    }

    /// Waits until the reading has ended. A process that the program left behind may hold the pipe, so bound this.
    pub async fn closed(&self) {
        let _ = self.0.clone().wait_for(|_| false).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_end_is_kept() {
        let printed = format!("{}the end\n", "x".repeat(10_000));
        let (tail, reading) = Tail::of(printed.as_bytes());
        tokio::join!(reading, tail.closed());
        assert_eq!(tail.text(), printed[printed.len() - KEPT_BYTES..].trim());
    }
}
