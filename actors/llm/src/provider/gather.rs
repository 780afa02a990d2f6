//! Joins the pieces of a response body that have already arrived.
//!
//! hyper hands over one HTTP chunk at a time, even when one read brought fifty. Passed on singly,
//! each would cost an append, a broadcast and a write of its own. Nothing is ever waited for here.

use std::future::poll_fn;
use std::task::Poll;

use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use tokio::sync::mpsc;

const LARGEST_RUN: usize = 16 << 10;

/// The same bytes in fewer pieces. Dropping the result drops `body`.
pub(super) fn gather<B, E>(
    body: impl Stream<Item = Result<B, E>> + Send + 'static,
) -> BoxStream<'static, Result<Vec<u8>, E>>
where
    B: AsRef<[u8]> + Send + 'static,
    E: Send + 'static,
{
    let (send, mut runs) = mpsc::channel(1);
    let mut body = body.boxed().fuse();
    // A task beside the connection's own, so that the two take turns without involving the arbiter.
    tokio::spawn(async move {
        let mut run = Vec::new();
        loop {
            let next = match run.len() {
                0 => tokio::select! {
                    next = body.next() => Some(next),
                    () = send.closed() => return,
                },
                1..LARGEST_RUN => {
                    requeue().await;
                    body.next().now_or_never()
                }
                _ => None,
            };
            if let Some(Some(Ok(bytes))) = &next {
                run.extend_from_slice(bytes.as_ref());
                continue;
            }
            if !run.is_empty() && send.send(Ok(std::mem::take(&mut run))).await.is_err() {
                return;
            }
            match next {
                Some(Some(Err(error))) => return drop(send.send(Err(error)).await),
                Some(_) => return,
                None => {}
            }
        }
    });
    futures::stream::poll_fn(move |task| runs.poll_recv(task)).boxed()
}

/// Goes to the back of the run queue. Unlike `yield_now`, it does not wait for the next poll of all sockets.
async fn requeue() {
    let mut requeued = false;
    poll_fn(|task| {
        if std::mem::replace(&mut requeued, true) {
            return Poll::Ready(());
        }
        task.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

#[cfg(test)]
mod tests {
    use futures::stream::{iter, pending};

    use super::*;

    #[tokio::test]
    async fn what_has_arrived_comes_as_one_piece_without_waiting_for_more() {
        let mut open = gather(iter([Ok::<_, ()>("a"), Ok("b")]).chain(pending()));
        assert_eq!(open.next().await, Some(Ok(b"ab".to_vec())));

        let broken = gather(iter([Ok("a"), Err("reset"), Ok("b")]));
        assert_eq!(broken.collect::<Vec<_>>().await, [Ok(b"a".to_vec()), Err("reset")]);
    }
}
